"""Runs a verifiers task set, in the virtual environment that has it. It cannot import Etude.

JSON lines cross on the socket that is its stdin. The set's own harness plays each episode, and a
relay here sends each of its requests on to the base URL of that episode and role.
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
from statistics import fmean
from types import SimpleNamespace
from typing import Any

KEY_NAME = "ETUDE_RELAY_API_KEY"  # verifiers keeps names with API_KEY from its programs
INFINITE_TASKS = 1024
LINE_BYTES = 1 << 28


def load(job: dict[str, Any]) -> Any:
    """Left to itself, verifiers runs each agent with a shell, in its maker's cloud."""
    import verifiers.v1 as vf

    options = job["options"]
    options["taskset"] = {**options.get("taskset", {}), "id": job["id"]}
    config = vf.resolve_env_config(json.loads(json.dumps(options)))
    for role, harness in config.agent_harnesses().items():
        agent, own = getattr(config, role), options.setdefault(role, {})
        if agent.runtime.type == "prime":
            own.setdefault("runtime", {"type": "subprocess"})
        if agent.harness is None and harness.id == "bash":
            own["harness"] = {"id": "null"}
        if job.get("max_turns"):  # so that it scores what it has, and is not cut off
            own["max_turns"] = min(agent.max_turns or job["max_turns"], job["max_turns"])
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
    def __init__(self, env: Any, http: Any) -> None:
        self.env, self.http, self.url = env, http, ""
        self.routes: dict[str, dict[str, str]] = {}

    async def relay(self, request: Any) -> Any:
        from aiohttp import web

        route = self.routes.get(request.headers.get("X-Session-ID", ""))
        if (
            route is None
            or request.headers.get("Authorization") != f"Bearer {os.environ[KEY_NAME]}"
        ):
            return web.json_response({"error": {"message": "no such episode"}}, status=401)
        headers = {
            k: v for k, v in request.headers.items() if k.lower().startswith("x-stainless-retry")
        }
        headers["Authorization"] = f"Bearer {route['api_key']}"
        url = route["base_url"] + request.path.removeprefix("/v1")
        async with self.http.post(url, data=await request.read(), headers=headers) as answer:
            body = await answer.read()
            return web.Response(body=body, status=answer.status, content_type=answer.content_type)

    async def play(self, order: dict[str, Any]) -> dict[str, Any]:
        import verifiers.v1 as vf

        kind, traces = type(self.env.taskset).task_type(), []
        task = kind(kind.data_type().model_validate(order["data"]), self.env.config.taskset.task)

        def route(trace: Any) -> None:
            traces.append(trace.id)
            self.routes[trace.id] = order["roles"][trace.agent.name]

        client = vf.EvalClientConfig(base_url=self.url, api_key_var=KEY_NAME)
        try:
            context = vf.ModelContext(model=order["model"], client=client)
            episode = await self.env.run_episode(task, context, on_trace=route)
        finally:
            for name in traces:
                del self.routes[name]
        if not episode.ok:
            errors = [*episode.errors, *(e for trace in episode.traces for e in trace.errors)]
            return {"error": f"{errors[-1].type}: {errors[-1].message}" if errors else "it failed"}
        by_role = episode.by_agent
        metrics: dict[str, Any] = {}
        for trace in episode.traces:
            metrics |= {k: r.score for k, r in trace.rewards.items() if r} | trace.metrics
        return {
            "rewards": {role: fmean(t.reward for t in own) for role, own in by_role.items()},
            "metrics": metrics,
            "truncated": any(t.is_truncated for t in episode.traces if t.agent.trainable),
        }


async def serve(job: dict[str, Any], orders: asyncio.StreamReader, say: Any) -> None:
    import aiohttp
    from aiohttp import web

    async def answer(order: dict[str, Any]) -> None:
        try:
            result = await player.play(order)
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}"}
        finally:
            del running[order["number"]]
        say({"number": order["number"], **result})

    os.environ[KEY_NAME] = secrets.token_urlsafe()
    env = load(job)
    running: dict[int, asyncio.Task[None]] = {}
    http = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout()
    )
    async with http, env.serving():
        player = TaskSetRunner(env, http)
        app = web.Application(client_max_size=LINE_BYTES)
        app.router.add_post("/{path:.*}", player.relay)
        await (runner := web.AppRunner(app)).setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        player.url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        say({"ready": True})
        while line := await orders.readline():
            order = json.loads(line)
            if "data" in order:
                running[order["number"]] = asyncio.create_task(answer(order))
            elif order["number"] in running:
                running[order["number"]].cancel()
        signal.alarm(8)  # the parent has gone, so nothing else would end a teardown that hangs
        for task in (left := list(running.values())):
            task.cancel()
        await asyncio.gather(*left, return_exceptions=True)


async def main() -> None:
    connection = socket.socket(fileno=os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    orders, answers = await asyncio.open_connection(sock=connection, limit=LINE_BYTES)

    def say(message: dict[str, Any]) -> None:
        answers.write(json.dumps(message).encode() + b"\n")

    job = json.loads(await orders.readline())
    try:
        say(await describe(job)) if sys.argv[1] == "describe" else await serve(job, orders, say)
    except Exception as error:
        say({"error": f"{type(error).__name__}: {error}"})
    answers.close()
    with contextlib.suppress(ConnectionError):
        await answers.wait_closed()  # for the last answer to be sent whole


if __name__ == "__main__":
    asyncio.run(main())
