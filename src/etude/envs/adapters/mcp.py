"""The wrapper that adds MCP servers' tools to any environment's own."""

import asyncio
import base64
import inspect
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from etude.chat.tools import BadCall
from etude.core.env import Env
from etude.core.errors import EtudeError, InputError, Outage, describe, suggest
from etude.core.images import Image
from etude.core.policy import Tool
from etude.core.task import Task
from etude.envs.config import McpServer
from etude.rollout.resources import HeldResource
from etude.system.http import is_loopback, secret
from etude.system.process import with_reaper
from etude.system.threads import cores, run_apart
from etude.system.user_code import need

START_SECONDS = 120.0
ANSWER_SECONDS = 10.0
HTTP_FAILURE = "Server returned an error response"
"""What the MCP client raises for an HTTP error with no message of the server's in it."""


class McpConnection:
    """An open connection to an MCP server, with its tools."""

    def __init__(self, name: str, client: Any, listed: Sequence[Any]) -> None:
        self._name, self._client = name, client
        self.alive = True
        self.tools = [
            Tool(t.name, t.description, t.input_schema, partial(self._call, t.name)) for t in listed
        ]

    async def _call(self, tool: str, arguments: dict[str, Any]) -> list[str | Image] | str:
        try:
            result = await self._client.call_tool(tool, arguments)
        except Exception as error:
            if await self._came_from_tool(error):
                raise BadCall(str(error)) from None
            self.alive = False  # it is not the model's fault, so its episode is unscored
            raise Outage(f"the MCP server {self._name} failed ({describe(error)})") from error
        parts = [_content_of(block) for block in result.content]
        text = "\n".join(part for part in parts if isinstance(part, str))
        if result.is_error:
            raise BadCall(text)
        if any(isinstance(part, Image) for part in parts):
            return parts
        return text if parts else result.structured_content or ""

    async def _came_from_tool(self, error: Exception) -> bool:
        """Whether an error came from a tool's handler, on a server that still answers.

        Its code does not tell, since servers and transports use the same ones.
        """
        mcp = need("mcp.shared.exceptions", "mcp")
        in_transport = mcp.ConnectionClosedError | mcp.RequestTimeoutError
        if not isinstance(error, mcp.MCPError) or isinstance(error, in_transport):
            return False
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await self._client.list_tools(cache_mode="bypass")
        except Exception:
            return False
        return str(error) != HTTP_FAILURE


def with_servers(cls: type[Env], servers: Mapping[str, McpServer]) -> type[Env]:
    """Subclass an environment, so that it also offers the servers' tools."""
    need("mcp", "mcp")
    if cls.play is not Env.play:
        raise InputError("env.mcp has no effect here: this environment chooses its own tools.")

    class WithServers(cls):  # type: ignore[valid-type,misc]
        _connections: Sequence[HeldResource[McpConnection]] = ()

        def validate(self, tasks: Sequence[Task]) -> None:
            super().validate(tasks)
            run_apart(_check_servers(servers))

        def tools(self) -> Awaitable[Any]:
            return self._add_server_tools(super().tools())

        def close(self) -> Awaitable[None]:
            try:
                closing = super().close()
            except Exception as error:
                closing = error
            return self._disconnect(closing)

        async def _add_server_tools(self, offered: Any) -> Any:
            offered = await offered if inspect.isawaitable(offered) else offered
            tools: list[Any] = []
            starts = await self.shared(McpServer, lambda: nullcontext(asyncio.Semaphore(cores())))
            for name, server in servers.items():
                opener = partial(_connect, name, server, starts)
                with self.waiting():
                    if server.shared:
                        found = await self.shared((name, repr(server)), opener, lambda c: c.alive)
                    else:
                        self._connections = [*self._connections, HeldResource(opener())]
                        found = await self._connections[-1].value()
                tools += found.tools
            if isinstance(offered, Mapping):
                return {role: [*offered.get(role, ()), *tools] for role in self.roles}
            return [*offered, *tools]

        async def _disconnect(self, closing: Any) -> None:
            await asyncio.gather(*(connection.close() for connection in self._connections))
            if isinstance(closing, Exception):
                raise closing
            if inspect.isawaitable(closing):
                await closing

    return WithServers


async def _check_servers(servers: Mapping[str, McpServer]) -> None:
    for name, server in servers.items():
        try:
            async with _connect(name, server, asyncio.Semaphore()):
                pass
        except EtudeError as error:
            raise InputError(f"{error}. Check env.mcp.{name}.") from error


@asynccontextmanager
async def _connect(
    name: str, server: McpServer, starts: asyncio.Semaphore
) -> AsyncIterator[McpConnection]:
    """Start or reach a server, and list its tools. `starts` limits how many start at once."""
    stack = AsyncExitStack()
    with tempfile.TemporaryFile("w+", errors="replace") as stderr:
        try:
            async with starts, asyncio.timeout(START_SECONDS):
                client = need("mcp", "mcp").Client(await _transport(server, stderr, stack))
                await stack.enter_async_context(client)
                page = await client.list_tools()
                listed = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    listed += page.tools
            known = [tool.name for tool in listed]
            if missing := set(server.tools or ()) - set(known):
                tool = min(missing)
                raise InputError(f"it has no tool {tool!r}. {suggest(tool, known)}".rstrip("."))
        except BaseException as error:
            await stack.aclose()
            if not isinstance(error, Exception):
                raise
            stderr.seek(0)
            last_line = stderr.read().strip().rpartition("\n")[2]
            cause = "" if isinstance(error, InputError) else last_line
            raise EtudeError(
                f"The MCP server {name} did not start ({cause[:300] or _cause(error)})"
            ) from error
        try:
            yield McpConnection(
                name, client, [t for t in listed if t.name in (server.tools or known)]
            )
        finally:
            await stack.aclose()


async def _transport(server: McpServer, stderr: Any, stack: AsyncExitStack) -> Any:
    if server.url:
        token = secret(server.token_env, "token_env")
        http = need("httpx2", "mcp").AsyncClient(
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=None,
            trust_env=not is_loopback(urlsplit(server.url).hostname or ""),
        )
        await stack.enter_async_context(http)
        streams = need("mcp.client.streamable_http", "mcp").streamable_http_client
        return streams(server.url, http_client=http)
    stdio = need("mcp.client.stdio", "mcp")
    program, *arguments = server.command
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    program = program if os.sep in program else shutil.which(program, path=path) or program
    reaper, *arguments = with_reaper([program, *arguments])
    parameters = stdio.StdioServerParameters(
        command=reaper,
        args=arguments,
        env={name: secret(name, "pass_env") for name in server.pass_env},
        cwd=server.cwd,
    )
    return stdio.stdio_client(parameters, errlog=stderr)


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).rstrip(".") if isinstance(error, InputError) else describe(error)


def _content_of(block: Any) -> str | Image:
    if block.type == "image":
        return Image(base64.b64decode(block.data))
    text = getattr(getattr(block, "resource", block), "text", None)
    if isinstance(text, str):
        return text
    return f"[{block.type} {getattr(block, 'uri', '')}".strip() + "]"
