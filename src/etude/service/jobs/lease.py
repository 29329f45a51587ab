"""Inside a job: episodes that its client plays. The service relays each connection to here."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from etude.core.engines import SamplingParams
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

EPISODES, SAMPLING = TypeAdapter(list[Episode]), TypeAdapter(SamplingParams)


def stand_in(described: ClientEnv) -> type[Env]:
    """It has the declarations of the client's environment, and is never played."""

    def elsewhere(*_: Any) -> Any:
        raise NotImplementedError

    own = {"roles": tuple(described.roles), "asks": described.asks, "version": described.version}
    methods = ["step", "reset", *["score_group"] * described.scores_groups]
    return type("OnTheClient", (Env,), own | dict.fromkeys(methods, elsewhere))


class Lease:
    def __init__(self, socket: Path, workload: Workload) -> None:
        self._socket, self._policy_server = socket, PolicyServer()
        tasks = (enumerate([*part.train, *part.eval]) for part in workload.parts)
        self._places = {id(task): place for own in tasks for place, task in own}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._link: RpcChannel | None = None

    async def run(
        self, ctx: RolloutContext, task: Task, seed: int, group: list[Episode] | None = None
    ) -> list[Episode]:
        """One that is cut off begins again with the next client. The service sets the deadline."""
        if self._loop is not asyncio.get_running_loop():
            self._loop, self._link, self._linked = asyncio.get_running_loop(), None, asyncio.Event()
            self._server = await asyncio.start_unix_server(self._serve, self._socket)
        while True:
            await self._linked.wait()
            with suppress(WorkerDied):
                return await self._policy_server.send(self._play, ctx, task, seed, group)
            await asyncio.sleep(0.05)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        stream = Stream(reader, writer)
        self._link = link = RpcChannel({**self._policy_server.handlers, "reply": self._reply})
        self._linked.set()
        with suppress(Exception, asyncio.CancelledError):  # the client comes again, or it does not
            await carry(link, stream, stream.send, wire.dumps, wire.loads)
        stream.close()
        if self._link is link:
            self._linked.clear()

    async def _play(self, name: str, order: EpisodeRequest) -> list[Episode]:
        assert self._link
        sent = vars(order) | {"task": self._places[id(order.task)]}
        episodes = EPISODES.validate_python(await self._link.call(name, sent))
        for messages in (own for episode in episodes for own in episode.conversations.values()):
            wire.check_messages(messages)
        return episodes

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
        wire.check_messages(messages)
        asked = number, role, tools, after, messages, SAMPLING.validate_python(sampling), seed
        return await self._policy_server.handlers["reply"](*asked)
