import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from etude.data.cells import nested
from etude.envs.code_replies import statements


class Litter:
    """Collecting it lets another thread run."""

    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.005)


@pytest.mark.parametrize(
    ("parse", "text"),
    [(statements, "x = [1, 2]\n" * 500), (nested, repr([["a"]] * 500))],
    ids=[0, 1],
)
def test_threads_may_parse_while_garbage_is_collected(parse, text):
    def at(depth):
        if depth:
            return at(depth - 1)
        Litter()
        return len(parse(text))

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(at, range(32))) == {500}
    assert gc.isenabled()
