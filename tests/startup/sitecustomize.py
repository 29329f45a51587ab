"""For the processes that tests start, which spend a third of a short life collecting torch."""

import atexit
import gc

gc.set_threshold(10_000)
atexit.register(gc.freeze)
