"""Plays a job's episodes on this machine, over a WebSocket that it opens to the service."""

import asyncio
from contextlib import suppress
from typing import Any

from pydantic import TypeAdapter
from websockets.asyncio.client import connect
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.frames import CloseCode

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
from etude.service.schemas import LEASE_TAKEN
from etude.system.rpc import RpcChannel, carry
from etude.training.config import Recipe
from etude.workers.worker import RolloutWorker

MAX_REFUSALS = 20
REPLY_RESULT = TypeAdapter(tuple[Reply, int])


class EnvClient:
    """Holds a job's lease. Its coroutines run on the rollout event loop."""

    def __init__(
        self, connection: ServiceConnection, id: str, recipe: Recipe, workload: Workload
    ) -> None:
        self._connection = connection
        self._id = id
        sandboxes = Sandboxes(task_files(recipe.env.each()), **dict(recipe.sandbox))
        parts = {part.name: part for part in workload.parts}
        self._worker = RolloutWorker(parts, recipe.roles, sandboxes, recipe.deterministic)
        self._tasks = {part.name: [*part.train, *part.eval] for part in workload.parts}

    async def run(self) -> None:
        """Plays until it is cancelled, through any loss of the connection or restart of the job."""
        refusals = 0
        while True:
            try:
                await self._play_while_connected()
                refusals = 0
            except (OSError, WebSocketException) as error:
                # A 5xx may be a proxy's, while the service is down.
                if isinstance(error, InvalidStatus) and error.response.status_code < 500:
                    refusals += 1
                if refusals > MAX_REFUSALS:
                    raise RunError(
                        f"{self._connection.url} refuses the job's WebSocket ({error}). Any proxy "
                        "between must let those through."
                    ) from error
            await asyncio.sleep(0.5)

    async def close(self) -> None:
        await self._worker.close()

    async def _play_while_connected(self) -> None:
        service = self._connection
        async with connect(
            f"ws{service.url.removeprefix('http')}/api/jobs/{self._id}/lease",
            additional_headers=service.headers,
            proxy=None if service.is_local else True,
            max_size=wire.MAX_MESSAGE_BYTES,
            close_timeout=1,
        ) as socket:
            with suppress(WebSocketException):
                await carry(self._new_channel(), socket, socket.send, wire.dumps, wire.loads)
        if socket.close_code == LEASE_TAKEN:
            raise RunError(f"Another client has attached to the job {self._id}.")
        closes = socket.protocol.close_sent, socket.protocol.close_rcvd
        if any(close and close.code == CloseCode.MESSAGE_TOO_BIG for close in closes):
            raise RunError(
                "An episode or a group is over the limit of "
                f"{wire.MAX_MESSAGE_BYTES >> 20} MiB. Use smaller images, or --upload."
            )

    def _new_channel(self) -> RpcChannel:
        """The channel carries JSON, so what arrives on it is given its types back here."""

        async def call(name: str, *arguments: Any) -> Any:
            result = await channel.call(name, *arguments)
            return REPLY_RESULT.validate_python(result) if name == "reply" else result

        async def play(fields: dict[str, Any]) -> list[Episode]:
            if unknown := fields["config"].keys() - RolloutConfig.model_fields.keys():
                raise InputError(f"The job sets rollout.{min(unknown)}. Upgrade Etude here.")
            typed = {
                "task": self._tasks[fields["part"]][fields["task"]].copy(),
                "config": RolloutConfig(**fields["config"]),
                "sampling": wire.SAMPLING_PARAMS.validate_python(fields["sampling"]),
                "group": fields["group"] and wire.read_episodes(fields["group"]),
            }
            return await self._worker.play(call, EpisodeRequest(**fields | typed))

        channel = RpcChannel({"play": play})
        return channel
