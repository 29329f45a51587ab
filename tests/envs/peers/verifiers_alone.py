"""verifiers with no Etude: the rewards of the second task, for each script on stdin."""

import asyncio
import json
import os
import sys

import verifiers.v1 as vf
from aiohttp import web


async def main(scripts):
    async def answer(request):
        body, delta = await request.json(), {"role": "assistant", **next(replies)}
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in delta else "stop"}
        head = {"id": "1", "created": 0, "model": "m"}
        if not body.get("stream"):
            return web.json_response(
                head | {"object": "chat.completion", "choices": [choice | {"message": delta}]}
            )
        chunk = head | {"object": "chat.completion.chunk", "choices": [choice | {"delta": delta}]}
        return web.Response(
            text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
        )

    app = web.Application()
    app.router.add_post("/v1/chat/completions", answer)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    os.environ["UNUSED_API_KEY"] = "-"
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
    context = vf.ModelContext("m", vf.EvalClientConfig(base_url=url, api_key_var="UNUSED_API_KEY"))
    agent = {"runtime": {"type": "subprocess"}, "harness": {"id": "null"}}
    env = vf.load_environment(
        vf.resolve_env_config({"taskset": {"id": "tally-tasks", "tools": True}, "agent": agent})
    )
    async with env.serving():
        for script in scripts:
            replies = iter(script)
            episode = await env.run_episode(list(env.taskset)[1], context)
            assert episode.ok, episode.traces[0].errors
            print(episode.traces[0].reward)


asyncio.run(main(json.load(sys.stdin)))
