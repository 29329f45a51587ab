"""Serves an environment over OpenEnv's protocol. A connection plays one episode at a time.

All handlers and episodes run on one event loop.
"""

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
from etude.core.episode import Episode
from etude.core.errors import Outage, locate
from etude.core.policy import ChatPolicy
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.data.cells import find, is_blank
from etude.data.draft import Draft, EnvColumns, join_usual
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
    """A mistake in a client's message. The connection stays open."""

    def __init__(self, message: str, code: str = wire.INVALID) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class EnvServer:
    """The HTTP routes and the WebSocket of one environment."""

    name: str
    version: str
    ctx: RolloutContext
    local_policies: Mapping[str, ChatPolicy]
    """The policies that answer here, by role. The client answers for any other."""
    asks: Sequence[str]
    splits: Mapping[str, Sequence[Task]]
    token: str | None
    max_episodes: int
    idle_seconds: float
    reads: Sequence[str] = ()
    """The columns that the environment reads by itself."""
    open_episodes: int = field(default=0, init=False)

    def app(self) -> Starlette:
        anything = Route("/{path:path}", self._http, methods=["GET", "POST"])
        return Starlette(routes=[WebSocketRoute("/ws", self._socket), anything])

    def _admits(self, connection: HTTPConnection) -> bool:
        if self.token is None:  # then no web page may reach it, by any name
            return "origin" not in connection.headers and is_loopback(connection.url.hostname or "")
        token = connection.headers.get("authorization", "").removeprefix("Bearer ")
        return secrets.compare_digest(token.encode(), self.token.encode())

    async def _http(self, request: Request) -> Response:
        path, body = request.path_params["path"], b""
        if path != "health" and not self._admits(request):
            return _json({"detail": "Send the server's token: Authorization: Bearer TOKEN"}, 401)
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return _json({"detail": f"A body is at most {MAX_BODY_BYTES} bytes."}, 413)
        try:
            found = self._static_routes().get(path)
            if not found:
                _, query = wire.unpack(b'{"data":%s}' % (body or b"{}"))
                found = self._task_api(path, query)
        except (_BadMessage, ValueError, TypeError) as error:
            return _json({"detail": str(error)}, 422)
        return _json(found) if found else _json({"detail": "Episodes are played at /ws."}, 404)

    def _static_routes(self) -> dict[str, Any]:
        cls = self.ctx.env_class
        extension = {
            "roles": list(cls.roles),
            "asks": [role for role in self.asks if role not in self.local_policies],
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
                "action": ACTION | {wire.EXTENSION: extension},
                "observation": OBSERVATION,
                "state": {"type": "object"},
            },
            "list_environments": ["env"],
            "env/splits": [
                {"name": "train", "type": "train"},
                {"name": "eval", "type": "validation"},
            ],
        }

    def _task_api(self, path: str, query: Mapping[str, Any]) -> Any:
        """OpenEnv's task routes. They give each task's prompt, and never its answer."""
        if path not in ("env/tasks", "env/task_range", "env/num_tasks", "env/task"):
            return None
        split = query.get("split")
        tasks = self._split(split)

        def row(index: int) -> dict[str, Any]:
            task = self._indexed(split, index)
            text = "\n\n".join(message["content"] for message in task.messages) or None
            return {"id": task.id, "prompt": text, wire.EXTENSION: {"split": split, "index": index}}

        if path == "env/num_tasks":
            return {"num_tasks": len(tasks)}
        if path == "env/task":
            return {"task": row(query.get("index"))}  # type: ignore[arg-type]
        return {"tasks": list(map(row, range(len(tasks))[query.get("start") : query.get("stop")]))}

    async def _socket(self, socket: WebSocket) -> None:
        if not self._admits(socket):
            return await socket.close()
        await socket.accept()
        with suppress(WebSocketDisconnect, OSError):
            limit = self.max_episodes
            if self.open_episodes >= limit:
                full = {"message": f"It holds at most {limit} episodes.", "max_sessions": limit}
                await socket.send_text(wire.pack("error", full | {"code": wire.FULL}))
                return await socket.close()
            self.open_episodes += 1
            try:
                await _ConnectionHandler(self, socket).serve()
            finally:
                self.open_episodes -= 1
        return None

    def begin(self, reset: Mapping[str, Any]) -> ServerSession:
        if reset.get("version", self.version) != self.version:
            raise _BadMessage(
                "its environment or its tasks have changed since the run began", wire.FAILED
            )
        try:
            task = self._task(reset)
            group = list(map(Episode.from_record, reset["group"])) if "group" in reset else None
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise _BadMessage(f"The reset cannot be read ({error}).") from error
        seed = derive_seed(str(reset.get("episode_id")), str(reset.get("seed")))
        ctx = replace(self.ctx, evaluates=True) if group and reset.get("evaluates") else self.ctx
        return ServerSession(ctx, self.local_policies, task, seed, group)

    def _task(self, reset: Mapping[str, Any]) -> Task:
        if "task" in reset:
            task = wire.read_task(reset["task"])
            if "row" not in reset["task"] and isinstance(task.prompt, str):  # it is a bare row
                draft = Draft(task.row, Path(), EnvColumns(frozenset(self.reads)), "prompt")
                task = replace(task, prompt=join_usual(draft, task.prompt, may_repeat=True))
            for name in self.ctx.env_class.requires:
                is_field = name in ("prompt", "answer")
                if is_blank(getattr(task, name) if is_field else find(task.row, [name])):
                    raise _BadMessage(f"task {task.id} has no {name}")
            return task
        split = reset.get("split", "train")
        count = len(self._split(split))
        if not count:
            raise _BadMessage(f"There are no {split} tasks here. Send one: reset(task={{...}}).")
        seed = reset.get("seed")
        drawn = random.randrange(count) if seed is None else int(seed) % count
        return self._indexed(split, reset.get("index", drawn))

    def _split(self, name: Any) -> Sequence[Task]:
        if name not in self.splits:
            raise _BadMessage(f"split is one of {', '.join(self.splits)}.")
        return self.splits[name]

    def _indexed(self, split: Any, index: Any) -> Task:
        tasks = self._split(split)
        if type(index) is not int or not 0 <= index < len(tasks):
            raise _BadMessage(f"index is from 0 to {len(tasks) - 1}.")
        return tasks[index]


class _ConnectionHandler:
    """Answers one WebSocket's messages."""

    def __init__(self, server: EnvServer, socket: WebSocket) -> None:
        self._server, self._socket = server, socket
        self._session: ServerSession | None = None
        self._episode_id: Any = None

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
                answer = await self._answer(event.get("text") or event.get("bytes") or "")
                if answer is None:
                    return await self._socket.close()
                await self._socket.send_text(answer)
        finally:
            await self._end()

    async def _answer(self, text: str | bytes) -> str | None:
        """The reply to one message, or None to close the connection."""
        try:
            kind, data = wire.unpack(text)
        except ValueError as error:
            return wire.pack("error", {"message": f"Invalid JSON: {error}", "code": "INVALID_JSON"})
        try:
            if kind == "close":
                return None
            if kind == "state":
                steps = self._session.steps if self._session else 0
                return wire.pack("state", {"episode_id": self._episode_id, "step_count": steps})
            return wire.pack("observation", await self._advance(kind, data))
        except _BadMessage as error:
            return wire.pack("error", {"message": str(error), "code": error.code})
        except Exception as error:
            fields = {"message": locate(error), "code": wire.FAILED}
            return wire.pack("error", fields | {"outage": isinstance(error, Outage)})

    async def _advance(self, kind: Any, data: Mapping[str, Any]) -> dict[str, Any]:
        if kind == "reset":
            await self._end()
            self._session = self._server.begin(data)
            self._episode_id = str(data.get("episode_id") or secrets.token_hex(8))
        elif kind != "step":
            raise _BadMessage(f"Unknown message type: {kind!s:.60}", "UNKNOWN_TYPE")
        elif self._session is None or not self._session.awaits_action:
            raise _BadMessage("No episode is under way. Send a reset.", "SESSION_ERROR")
        elif not isinstance(data.get("message"), str):
            raise _BadMessage('An action is {"message": "the reply"}.')
        else:
            self._session.act(data)
        return await self._session.observe()

    async def _end(self) -> None:
        session, self._session = self._session, None
        if session is not None:
            await session.close()


def _json(value: Any, status: int = 200) -> Response:
    return Response(to_json(value), status, media_type="application/json")
