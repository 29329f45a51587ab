"""Serving an environment over OpenEnv's protocol: one connection, one episode at a time."""

import asyncio
import random
import secrets
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.websockets import WebSocket, WebSocketDisconnect

from etude.core.env import Env
from etude.core.errors import Outage, locate
from etude.core.policy import ChatPolicy
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.data.draft import Draft, EnvColumns
from etude.data.names import find, is_blank
from etude.data.parts import join_usual
from etude.envs.remote import wire
from etude.envs.remote.session import ServerSession
from etude.rollout.context import RolloutContext
from etude.system.files import to_json
from etude.system.http import is_loopback

MAX_BODY_BYTES = 4096
ACTION = {
    "title": "EtudeAction",
    "type": "object",
    "properties": {"message": {"type": "string", "description": "The reply, as it was written."}},
    "required": ["message"],
}
OBSERVATION = {
    "title": "EtudeObservation",
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "What was said since the last reply."},
        "role": {"type": "string", "description": "Who is to reply."},
        "messages": {"type": "array", "description": "That role's whole conversation."},
        "tools": {"type": "array", "description": "The schemas of its tools."},
    },
}


class _BadMessage(Exception):
    """The client's. Its connection stays open."""

    def __init__(self, message: str, code: str = wire.INVALID) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class EnvServer:
    name: str
    version: str
    ctx: RolloutContext
    own: Mapping[str, ChatPolicy]
    """The policies that answer here, by role. The client answers for any other."""
    asks: Sequence[str]
    splits: Mapping[str, Sequence[Task]]
    token: str | None
    max_episodes: int
    idle_seconds: float
    reads: Sequence[str] = ()
    """The columns that the environment reads by itself."""
    open: int = field(default=0, init=False)

    def app(self) -> Starlette:
        anything = Route("/{path:path}", self._http, methods=["GET", "POST"])
        return Starlette(routes=[WebSocketRoute("/ws", self._socket), anything])

    def _admits(self, connection: HTTPConnection) -> bool:
        if self.token is None:  # then no web page may reach it, by any name
            return "origin" not in connection.headers and is_loopback(connection.url.hostname or "")
        given = connection.headers.get("authorization", "").removeprefix("Bearer ")
        return secrets.compare_digest(given.encode(), self.token.encode())

    async def _http(self, request: Request) -> Response:
        path, body = request.path_params["path"], b""
        if path != "health" and not self._admits(request):
            return _json({"detail": "Send the server's token: Authorization: Bearer TOKEN"}, 401)
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BODY_BYTES:
                return _json({"detail": f"A body is at most {MAX_BODY_BYTES} bytes."}, 413)
        try:
            found = self._facts().get(path) or self._task_api(
                path, wire.unpack(b'{"data":%s}' % (body or b"{}"))[1]
            )
        except (_BadMessage, ValueError, TypeError) as error:
            return _json({"detail": str(error)}, 422)
        return _json(found) if found else _json({"detail": "Episodes are played at /ws."}, 404)

    def _facts(self) -> dict[str, Any]:
        cls = self.ctx.env_class
        ours = {
            "roles": list(cls.roles),
            "asks": [role for role in self.asks if role not in self.own],
            "column_names": cls.column_names,
            "reads": self.reads,
            "scores_groups": cls.score_group is not Env.score_group,
            "version": self.version,
            "idle_seconds": self.idle_seconds,
        }
        return {
            "health": {"status": "healthy"},
            "metadata": {
                "name": self.name,
                "description": "An Etude environment.",
                "version": self.version,
            },
            "schema": {
                "action": ACTION | {wire.OURS: ours},
                "observation": OBSERVATION,
                "state": {"type": "object"},
            },
            "list_environments": ["env"],
            "env/splits": [
                {"name": "train", "type": "train"},
                {"name": "eval", "type": "validation"},
            ],
        }

    def _task_api(self, path: str, asked: Mapping[str, Any]) -> Any:
        """Answers stay on the server."""
        if path not in ("env/tasks", "env/task_range", "env/num_tasks", "env/task"):
            return None
        split = asked.get("split")
        tasks = self._split(split)

        def row(index: int) -> dict[str, Any]:
            task = self._indexed(split, index)
            text = "\n\n".join(message["content"] for message in task.messages) or None
            return {"id": task.id, "prompt": text, wire.OURS: {"split": split, "index": index}}

        if path == "env/num_tasks":
            return {"num_tasks": len(tasks)}
        if path == "env/task":
            return {"task": row(asked.get("index"))}  # type: ignore[arg-type]
        return {"tasks": list(map(row, range(len(tasks))[asked.get("start") : asked.get("stop")]))}

    async def _socket(self, socket: WebSocket) -> None:
        if not self._admits(socket):
            return await socket.close()
        await socket.accept()
        with suppress(WebSocketDisconnect, OSError):
            if self.open >= (most := self.max_episodes):
                full = {"message": f"It holds at most {most} episodes.", "max_sessions": most}
                await socket.send_text(wire.pack("error", full | {"code": wire.FULL}))
                return await socket.close()
            self.open += 1
            try:
                await _ConnectionHandler(self, socket).serve()
            finally:
                self.open -= 1
        return None

    def begin(self, reset: Mapping[str, Any]) -> ServerSession:
        if reset.get("version", self.version) != self.version:
            raise _BadMessage(
                "its environment or its tasks have changed since the run began", wire.FAILED
            )
        try:
            task = self._task(reset)
            group = list(map(wire.read_episode, reset["group"])) if "group" in reset else None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise _BadMessage(f"The reset cannot be read ({error}).") from error
        seed = derive_seed(str(reset.get("episode_id")), str(reset.get("seed")))
        return ServerSession(self.ctx, self.own, task, seed, group)

    def _task(self, reset: Mapping[str, Any]) -> Task:
        if "task" in reset:
            task = wire.read_task(reset["task"])
            if "row" not in reset["task"] and isinstance(task.prompt, str):  # it is a bare row
                draft = Draft(task.row, Path(), EnvColumns(frozenset(self.reads)), "prompt")
                task = replace(task, prompt=join_usual(draft, task.prompt, may_repeat=True))
            for name in self.ctx.env_class.requires:
                if is_blank(
                    getattr(task, name) if name in ("prompt", "answer") else find(task.row, [name])
                ):
                    raise _BadMessage(f"task {task.id} has no {name}")
            return task
        split = reset.get("split", "train")
        if not (count := len(self._split(split))):
            raise _BadMessage(f"There are no {split} tasks here. Send one: reset(task={{...}}).")
        seed = reset.get("seed")
        return self._indexed(
            split,
            reset.get("index", random.randrange(count) if seed is None else int(seed) % count),
        )

    def _split(self, name: Any) -> Sequence[Task]:
        if name not in self.splits:
            raise _BadMessage(f"split is one of {', '.join(self.splits)}.")
        return self.splits[name]

    def _indexed(self, split: Any, index: Any) -> Task:
        if type(index) is not int or not 0 <= index < len(tasks := self._split(split)):
            raise _BadMessage(f"index is from 0 to {len(self._split(split)) - 1}.")
        return tasks[index]


class _ConnectionHandler:
    def __init__(self, server: EnvServer, socket: WebSocket) -> None:
        self._server, self._socket = server, socket
        self._game: ServerSession | None = None
        self._name: Any = None

    async def serve(self) -> None:
        seconds = self._server.idle_seconds
        try:
            while True:
                try:
                    event = await asyncio.wait_for(self._socket.receive(), seconds)
                except TimeoutError:
                    return await self._socket.close(
                        1001, f"the episode expired after {seconds:g} s"
                    )
                if event["type"] == "websocket.disconnect":
                    return None
                if (
                    answer := await self._answer(event.get("text") or event.get("bytes") or "")
                ) is None:
                    return await self._socket.close()
                await self._socket.send_text(answer)
        finally:
            await self._end()

    async def _answer(self, text: str | bytes) -> str | None:
        try:
            kind, data = wire.unpack(text)
        except ValueError as error:
            return wire.pack("error", {"message": f"Invalid JSON: {error}", "code": "INVALID_JSON"})
        try:
            if kind == "state":
                return wire.pack(
                    "state",
                    {"episode_id": self._name, "step_count": self._game.steps if self._game else 0},
                )
            return (
                None if kind == "close" else wire.pack("observation", await self._move(kind, data))
            )
        except _BadMessage as error:
            return wire.pack("error", {"message": str(error), "code": error.code})
        except Exception as error:
            fields = {"message": locate(error), "code": wire.FAILED}
            return wire.pack("error", fields | {"outage": isinstance(error, Outage)})

    async def _move(self, kind: Any, data: Mapping[str, Any]) -> dict[str, Any]:
        if kind == "reset":
            await self._end()
            self._game, self._name = (
                self._server.begin(data),
                str(data.get("episode_id") or secrets.token_hex(8)),
            )
        elif kind != "step":
            raise _BadMessage(f"Unknown message type: {kind!s:.60}", "UNKNOWN_TYPE")
        elif self._game is None or not self._game.waits:
            raise _BadMessage("No episode is under way. Send a reset.", "SESSION_ERROR")
        elif not isinstance(data.get("message"), str):
            raise _BadMessage('An action is {"message": "the reply"}.')
        else:
            self._game.act(data)
        return await self._game.observe()

    async def _end(self) -> None:
        game, self._game = self._game, None
        if game is not None:
            await game.close()


def _json(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")
