"""Runs a verifiers task set, in the virtual environment that has it. It cannot import Etude.

Its stdin is a socket. The job comes as a JSON line and is answered by one. After that, `serve`
speaks the frames of `etude.system.rpc`, with one handler: `play`.

The task set's own harness plays each episode, and a relay here forwards each of its requests to the
base URL of that episode and role.
"""

import asyncio
import contextlib
import importlib.metadata
import json
import os
import secrets
import signal
import socket
import sys
from asyncio import StreamReader, StreamWriter
from statistics import fmean
from types import SimpleNamespace
from typing import Any

KEY_NAME = "ETUDE_RELAY_API_KEY"  # verifiers keeps names with API_KEY from its programs
INFINITE_TASKS = 1024
MAX_MESSAGE_BYTES = 1 << 28
LENGTH_BYTES = 8


def load(job: dict[str, Any]) -> Any:
    """Load the job's environment.

    By default verifiers runs each agent with a shell in its maker's cloud, which is turned off
    here.
    """
    import verifiers.v1 as vf

    options = job["options"]
    options["taskset"] = {**options.get("taskset", {}), "id": job["id"]}
    config = vf.resolve_env_config(json.loads(json.dumps(options)))
    for role, harness in config.agent_harnesses().items():
        agent, role_options = getattr(config, role), options.setdefault(role, {})
        if agent.runtime.type == "prime":
            role_options.setdefault("runtime", {"type": "subprocess"})
        if agent.harness is None and harness.id == "bash":
            role_options["harness"] = {"id": "null"}
        if job.get("max_turns"):  # so that it scores what it has, and is not cut off
            role_options["max_turns"] = min(agent.max_turns or job["max_turns"], job["max_turns"])
    return vf.load_environment(vf.resolve_env_config(options))


async def describe(job: dict[str, Any]) -> dict[str, Any]:
    import verifiers.v1 as vf

    env = load(job)
    agents = vf.Agents(env.config, lambda name, spec: SimpleNamespace(name=name, trainable=True))
    await env.setup(agents)
    harnesses = env.config.agent_harnesses()
    limit = job["tasks"] or (None if env.taskset.bounded else INFINITE_TASKS)
    module = type(env.taskset).__module__.partition(".")[0]
    packages = {"verifiers", *importlib.metadata.packages_distributions().get(module, ())}
    packages |= {found.name for found in importlib.metadata.distributions(name=module)}
    return {
        "roles": [role for role in harnesses if getattr(agents, role).trainable],
        "frozen": [role for role in harnesses if not getattr(agents, role).trainable],
        "unisolated": [
            harness.id
            for role, harness in harnesses.items()
            if vf.load_harness(harness).EXECUTES_CODE
            and getattr(env.config, role).runtime.type == "subprocess"
        ],
        "version": ", ".join(f"{p} {importlib.metadata.version(p)}" for p in sorted(packages)),
        "tasks": [_row(task) for task in (env.taskset.take(limit) if limit else env.taskset)],
    }


def _row(task: Any) -> dict[str, Any]:
    data = task.data.model_dump(mode="json")
    row = {"id": task.data.id or task.data.idx, "prompt": task.data.prompt_text or None}
    return row | {"answer": data.get("answer"), "data": data}


class TaskSetRunner:
    """Plays episodes, and relays their requests to Etude's proxy."""

    def __init__(self, env: Any, http: Any) -> None:
        self.env, self.http, self.url = env, http, ""
        self.routes: dict[str, dict[str, Any]] = {}
        """By trace id: the role's base URL and key, and the status of its last response."""

    async def relay(self, request: Any) -> Any:
        from aiohttp import web

        route = self.routes.get(request.headers.get("X-Session-ID", ""))
        is_authorized = request.headers.get("Authorization") == f"Bearer {os.environ[KEY_NAME]}"
        if route is None or not is_authorized:
            return web.json_response({"error": {"message": "no such episode"}}, status=401)
        headers = {
            k: v for k, v in request.headers.items() if k.lower().startswith("x-stainless-retry")
        }
        headers["Authorization"] = f"Bearer {route['api_key']}"
        url = route["base_url"] + request.path.removeprefix("/v1")
        async with self.http.post(url, data=await request.read(), headers=headers) as answer:
            body = await answer.read()
            route["status"] = answer.status
            return web.Response(body=body, status=answer.status, content_type=answer.content_type)

    async def play(self, data: Any, roles: dict[str, Any], model: str) -> dict[str, Any]:
        import verifiers.v1 as vf

        kind = type(self.env.taskset).task_type()
        task = kind(kind.data_type().model_validate(data), self.env.config.taskset.task)
        traces = []

        def route(trace: Any) -> None:
            traces.append(trace.id)
            self.routes[trace.id] = dict(roles[trace.agent.name])

        client = vf.EvalClientConfig(base_url=self.url, api_key_var=KEY_NAME)
        try:
            context = vf.ModelContext(model=model, client=client)
            episode = await self.env.run_episode(task, context, on_trace=route)
        finally:
            statuses = [self.routes.pop(trace).get("status", 200) for trace in traces]
        if not episode.ok:
            errors = [*episode.errors, *(e for trace in episode.traces for e in trace.errors)]
            cause = f"{errors[-1].type}: {errors[-1].message}" if errors else "it failed"
            return {"error": cause, "status": max(statuses, default=None)}
        by_role = episode.by_agent
        metrics: dict[str, Any] = {}
        for trace in episode.traces:
            metrics |= {k: r.score for k, r in trace.rewards.items() if r} | trace.metrics
        return {
            "rewards": {role: fmean(t.reward for t in ts) for role, ts in by_role.items()},
            "metrics": metrics,
            "truncated": any(t.is_truncated for t in episode.traces if t.agent.trainable),
        }


async def serve(job: dict[str, Any], reader: StreamReader, writer: StreamWriter) -> None:
    import aiohttp
    from aiohttp import web

    os.environ[KEY_NAME] = secrets.token_urlsafe()
    env = load(job)
    http = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )
    async with http, env.serving():
        runner = TaskSetRunner(env, http)
        app = web.Application(client_max_size=MAX_MESSAGE_BYTES)
        app.router.add_post("/{path:.*}", runner.relay)
        server = web.AppRunner(app)
        await server.setup()
        await web.TCPSite(server, "127.0.0.1", 0).start()
        runner.url = f"http://127.0.0.1:{server.addresses[0][1]}/v1"
        _write_line(writer, {"ready": True})
        await answer_calls(runner.play, reader, writer)


async def answer_calls(handler: Any, reader: StreamReader, writer: StreamWriter) -> None:
    """Answer RPC calls until the input ends, and then cancel those that still run."""
    running: dict[int, asyncio.Task[None]] = {}

    async def answer(call_id: int, _name: str, arguments: list[Any]) -> None:
        try:
            result = await handler(*arguments)
        except Exception as error:
            result = _failure(error)
        finally:
            del running[call_id]
        frame = json.dumps([["result", call_id, result]]).encode()
        writer.write(len(frame).to_bytes(LENGTH_BYTES) + frame)

    with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            size = int.from_bytes(await reader.readexactly(LENGTH_BYTES))
            for kind, call_id, *call in json.loads(await reader.readexactly(size)):
                if kind == "call":
                    running[call_id] = asyncio.create_task(answer(call_id, *call))
                elif call_id in running:
                    running[call_id].cancel()
    signal.alarm(8)  # the parent has gone, so nothing else would end a teardown that hangs
    tasks = list(running.values())
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _failure(error: Exception) -> dict[str, Any]:
    is_missing = isinstance(error, ModuleNotFoundError)
    return {"error": f"{type(error).__name__}: {error}", "module_missing": is_missing}


def _write_line(writer: StreamWriter, message: dict[str, Any]) -> None:
    writer.write(json.dumps(message).encode() + b"\n")


async def main() -> None:
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    reader, writer = await asyncio.open_connection(sock=connection, limit=MAX_MESSAGE_BYTES)
    job = json.loads(await reader.readline())
    try:
        if sys.argv[1] == "describe":
            _write_line(writer, await describe(job))
        else:
            await serve(job, reader, writer)
    except Exception as error:
        _write_line(writer, _failure(error))
    writer.close()
    with contextlib.suppress(ConnectionError):
        await writer.wait_closed()  # for the last answer to be sent whole


if __name__ == "__main__":
    asyncio.run(main())
