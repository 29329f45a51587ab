"""Playing a job's episodes on this machine, over a connection that it makes itself."""

import asyncio
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.frames import CloseCode

from etude.core.engines import SamplingParams
from etude.core.episode import Episode
from etude.core.errors import InputError, RunError
from etude.core.policy import Reply
from etude.envs.private import task_files
from etude.envs.workload import Workload
from etude.rollout.config import RolloutConfig
from etude.rollout.remote import EpisodeRequest
from etude.sandbox.pool import Sandboxes
from etude.service import wire
from etude.service.client.connection import ServiceConnection
from etude.service.schemas import REPLACED
from etude.system.rpc import RpcChannel, carry
from etude.training.config import Recipe
from etude.workers.worker import RolloutWorker

REFUSALS = 20
SAMPLING = TypeAdapter(SamplingParams)
ANSWER = TypeAdapter(tuple[Reply, int])


class EnvClient:
    def __init__(
        self, connection: ServiceConnection, id: str, recipe: Recipe, workload: Workload
    ) -> None:
        self._connection, self._id, self._recipe = connection, id, recipe
        sandboxes = Sandboxes(task_files(recipe.env.each()), **dict(recipe.sandbox))
        parts = {part.name: part for part in workload.parts}
        self._worker = RolloutWorker(parts, recipe.roles, sandboxes, recipe.deterministic)
        self._tasks = {part.name: [*part.train, *part.eval] for part in workload.parts}

    async def attend(self) -> None:
        """Until it is cancelled, through any loss of the connection or restart of the job."""
        own, refusals = self._connection, 0
        while True:
            try:
                async with connect(
                    f"ws{own.url.removeprefix('http')}/api/jobs/{self._id}/lease",
                    additional_headers=own.headers,
                    proxy=None if own.is_local else True,
                    max_size=wire.MAX_MESSAGE_BYTES,
                    close_timeout=1,
                ) as socket:
                    refusals = 0
                    with suppress(WebSocketException):
                        await carry(self._link(), socket, socket.send, wire.dumps, wire.loads)
                if socket.close_code == REPLACED:
                    raise RunError(f"Another client has attached to the job {self._id}.")
                closes = socket.protocol.close_sent, socket.protocol.close_rcvd
                if any(close and close.code == CloseCode.MESSAGE_TOO_BIG for close in closes):
                    raise RunError(
                        "An episode or a group is over the limit of "
                        f"{wire.MAX_MESSAGE_BYTES >> 20} MiB. Use smaller images, or --upload."
                    )
            except (OSError, WebSocketException) as error:
                # A 5xx may be a proxy's, while the service is down.
                refusals += isinstance(error, InvalidStatus) and error.response.status_code < 500
                if refusals > REFUSALS:
                    raise RunError(
                        f"{own.url} refuses the job's WebSocket ({error}). Any proxy between must "
                        "let those through."
                    ) from error
            await asyncio.sleep(0.5)

    async def close(self) -> None:
        await self._worker.close()

    def _link(self) -> RpcChannel:
        async def call(name: str, *arguments: Any) -> Any:
            answer = await link.call(name, *arguments)
            return ANSWER.validate_python(answer) if name == "reply" else answer

        async def play(sent: dict[str, Any]) -> list[Episode]:
            if unknown := sent["config"].keys() - RolloutConfig.model_fields.keys():
                raise InputError(f"The job sets rollout.{min(unknown)}. Upgrade Etude here.")
            typed = {
                "task": self._tasks[sent["part"]][sent["task"]].copy(),
                "config": RolloutConfig(**sent["config"]),
                "sampling": SAMPLING.validate_python(sent["sampling"]),
                "group": sent["group"] and wire.read_episodes(sent["group"]),
            }
            return await self._worker.play(call, EpisodeRequest(**sent | typed))

        link = RpcChannel({"play": play})
        return link
