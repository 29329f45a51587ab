"""Inside a job's process: hands episodes to the client that holds the job's lease.

The service relays each client's WebSocket to a socket here. Everything runs on the rollout loop.
"""

import asyncio
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.core.env import Env
from etude.core.episode import Episode
from etude.core.errors import WorkerDied
from etude.core.task import Task
from etude.envs.workload import Workload
from etude.rollout.context import RolloutContext
from etude.rollout.remote import EpisodeRequest, PolicyServer
from etude.service import wire
from etude.service.schemas import ClientEnv
from etude.system.rpc import RpcChannel, Stream, carry


def stand_in(description: ClientEnv) -> type[Env]:
    """Returns a class that declares what the client's environment does, and is never played."""

    def on_the_client(*_: Any, **__: Any) -> Any:
        raise NotImplementedError

    class OnTheClient(Env):
        roles = tuple(description.roles)
        asks = description.asks
        version = description.version
        reset = step = on_the_client
        if description.scores_groups:
            score_group = on_the_client

    return OnTheClient


class TaskIndex:
    """Finds a task's position in its part. The client has the tasks, and is sent only that."""

    def __init__(self, workload: Workload) -> None:
        self._by_id: dict[tuple[str | None, int | str], list[tuple[int, Task]]] = defaultdict(list)
        for part in workload.parts:
            for position, task in enumerate([*part.train, *part.eval]):
                self._by_id[part.name, task.id].append((position, task))

    def position(self, part: str | None, task: Task) -> int:
        matches = self._by_id[part, task.id]
        if len(matches) == 1:
            return matches[0][0]
        # Training and evaluation tasks may share ids. JSON, unlike ==, finds a row with a NaN.
        encoded = wire.dumps(task)
        return next(position for position, other in matches if wire.dumps(other) == encoded)


class Lease:
    def __init__(self, socket: Path, workload: Workload) -> None:
        self._socket = socket
        self._tasks = TaskIndex(workload)
        self._policy_server = PolicyServer()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._channel: RpcChannel | None = None

    async def run(
        self, ctx: RolloutContext, task: Task, seed: int, group: list[Episode] | None = None
    ) -> list[Episode]:
        """Plays an episode, or scores a group, on the client.

        One that is cut off begins again with the next client. The service sets the deadline.
        """
        if self._loop is not asyncio.get_running_loop():
            self._loop = asyncio.get_running_loop()
            self._channel = None
            self._connected = asyncio.Event()
            self._server = await asyncio.start_unix_server(self._serve, self._socket)
        while True:
            await self._connected.wait()
            with suppress(WorkerDied):
                return await self._policy_server.send(self._call_client, ctx, task, seed, group)
            await asyncio.sleep(0.05)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(reader, writer)
        self._channel = channel = RpcChannel({**self._policy_server.handlers, "reply": self._reply})
        self._connected.set()
        with suppress(Exception, asyncio.CancelledError):  # The client may connect again.
            await carry(channel, stream, stream.send, wire.dumps, wire.loads)
        stream.close()
        if self._channel is channel:
            self._connected.clear()

    async def _call_client(self, name: str, request: EpisodeRequest) -> list[Episode]:
        assert self._channel
        fields = vars(request) | {"task": self._tasks.position(request.part, request.task)}
        del fields["cast"]  # a client asks for each reply by its role
        return wire.read_episodes(await self._channel.call(name, fields))

    async def _reply(
        self,
        number: int,
        role: str,
        tools: Any,
        after: int | None,
        messages: Sequence[Any],
        sampling: Any,
        seed: int,
    ) -> Any:
        """Checks what the client sent, which is not trusted, before the policy sees it."""
        wire.check_messages(messages)
        sampling = wire.SAMPLING_PARAMS.validate_python(sampling)
        reply = self._policy_server.handlers["reply"]
        return await reply(number, role, tools, after, messages, sampling, seed)
