"""An evaluation that gives each task's episodes as they finish, so that they can be stored."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future

from etude.core.episode import Group
from etude.core.seeds import derive_seed
from etude.rollout.groups import Ticket
from etude.training.evaluation import Evaluation

LOOKAHEAD = 4
"""Times `rollout.concurrency`, the episodes that may be played while an earlier task is slow."""


class StreamedEvaluation(Evaluation):
    def stream(self, tick: Callable[[], None], start: int) -> Iterator[Group]:
        """The groups of `play`, from the task at `start` on, in order."""
        at_once = max(self.recipe.rollout.concurrency // self.samples, 1)
        if self.recipe.deterministic:
            for first in range(start, len(self._tasks), at_once):
                yield from self.play(tick, first, first + at_once)
            return
        seed = derive_seed(self.recipe.seed, "eval")
        playing: deque[Future[list[Group]]] = deque()
        for i, (stage, task) in enumerate(self._tasks[start:], start):
            ticket = Ticket(stage, task, self.samples, derive_seed(seed, i), {}, lambda *_: tick())
            playing.append(self.player.submit(self.player.seats.play([ticket])))
            if len(playing) >= LOOKAHEAD * at_once:
                yield from self.player.wait(playing.popleft())
        while playing:
            yield from self.player.wait(playing.popleft())
