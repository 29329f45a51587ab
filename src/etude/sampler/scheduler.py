"""Continuous batching: which requests run in the next step. The oldest go first."""

from collections import deque

from etude.sampler.request import RunningRequest
from etude.sampler.runners import Runner


class Scheduler:
    """Any thread may append to `inbox`. The rest belongs to the thread that steps the engine."""

    def __init__(self, runner: Runner, max_batch: int) -> None:
        self.inbox: deque[list[RunningRequest]] = deque()
        self.running: list[RunningRequest] = []
        self._runner, self._max_batch = runner, max_batch
        self._waiting: deque[RunningRequest] = deque()
        self._full = False  # nothing is admitted until a request ends

    def schedule(self) -> None:
        """Make room for the running requests, preempting the youngest. Then admit more."""
        while self.inbox:
            for new in self.inbox.popleft():
                if new.request.priority:
                    self._waiting.appendleft(new)
                else:
                    self._waiting.append(new)
        queue = deque(one for one in self.running if not self._retire(one))
        self.running = []
        while queue:
            if self._runner.allocate(queue[0]):
                self.running.append(queue.popleft())
            else:
                self._preempt(queue.pop())
        while self._waiting and len(self.running) < self._max_batch:
            if self._full and self.running:
                break
            oldest = self._waiting.popleft()
            if oldest.future.done():  # given up, or finished just before an update
                continue
            if self._runner.allocate(oldest):
                self.running.append(oldest)
            else:
                self._preempt(oldest)

    def requeue(self) -> None:
        """The runner has forgotten every request, so all wait to be admitted again."""
        self._waiting.extendleft(reversed(self.running))
        self.running, self._full = [], False

    def _retire(self, running: RunningRequest) -> bool:
        if not running.future.done():
            return False
        self._runner.release(running)
        self._full = False
        return True

    def _preempt(self, running: RunningRequest) -> None:
        self._runner.release(running)
        self._waiting.appendleft(running)
        self._full = True
