import asyncio
import sys
from pathlib import Path

import mcp
import psutil
import pytest

import etude
from tests.envs.grading import call, graded, results, trained
from tests.servers import free_port, running

SERVER = str(Path(__file__).with_name("mcp_counter.py"))
COMMAND = {"command": ["python", SERVER]}
ROW = {"prompt": "Count.", "answer": "5"}


def play(tmp_path, server, *scripts):
    return graded(tmp_path, "qa", [ROW | {"replies": s} for s in scripts], mcp={"counter": server})


def test_results_are_the_librarys_own_and_each_episode_has_its_own_server(tmp_path):
    async def directly():
        async with mcp.Client(
            mcp.StdioServerParameters(command=sys.executable, args=[SERVER])
        ) as client:
            return [(await client.call_tool("add", {"amount": n})).content[0].text for n in (2, 3)]

    script = [
        call("add", amount=2),
        call("add", amount=3),
        call("pid"),
        call("add", amount="x"),
        call("picture"),
        "5",
    ]
    expected = asyncio.run(directly())
    for episode in play(tmp_path, COMMAND, script, script):
        *totals, pid, mistake, _ = results(episode)
        assert totals == expected == ["2", "5"] and episode.reward == 1
        assert mistake.startswith("Error: ") and len(episode.images) == 1
        assert not psutil.pid_exists(int(pid))


def test_a_shared_server_and_a_choice_of_tools(tmp_path):
    episodes = play(
        tmp_path,
        COMMAND | {"shared": True, "tools": ["pid"]},
        *[[call("pid"), call("crash"), "5"]] * 3,
    )
    ((pid, refusal),) = {tuple(results(episode)) for episode in episodes}
    assert "there is no tool 'crash'" in refusal and not psutil.pid_exists(int(pid))


def test_a_server_that_dies_costs_its_episode_only(tmp_path):
    dead, other = play(tmp_path, COMMAND, [call("crash"), "5"], [call("add", amount=1), "5"])
    assert "MCP server counter failed" in dead.error and (dead.reward, other.reward) == (None, 1)


def test_a_server_over_http_trains(tiny, tmp_path):
    url = f"http://127.0.0.1:{(port := free_port())}/mcp"
    with running(sys.executable, SERVER, port, ready=url.removesuffix("mcp")):
        assert results(*play(tmp_path, {"url": url}, [call("add", amount=2), "5"])) == ["2"]
        run = trained(
            tiny,
            tmp_path,
            {"name": "qa", "mcp": {"counter": {"url": url, "tools": ["add"]}}},
            [ROW],
        )
    assert [tool["function"]["name"] for tool in run.episodes(1)[0]["tools"]] == ["add"]


@pytest.mark.parametrize(
    ("server", "message"),
    [
        ({"command": ["absent-program"]}, "FileNotFoundError"),
        ({"command": ["python", "-c", "import absent"]}, "No module named 'absent'"),
        (COMMAND | {"tools": ["ad"]}, "Did you mean 'add'"),
        ({"url": f"http://127.0.0.1:{free_port()}/mcp"}, "ConnectError"),
    ],
    ids=["program", "import", "tool", "down"],
)
def test_a_server_that_cannot_start_is_one_message(tmp_path, server, message):
    with pytest.raises(etude.InputError, match=f"{message}.*Check env.mcp.counter"):
        play(tmp_path, server, ["5"])


LOW_LEVEL = """
import asyncio
from mcp import types
from mcp.server import Server, stdio

async def list_tools(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="invert", input_schema={"type": "object"})])

async def call_tool(context, params):
    text = str(1 / params.arguments["n"])
    return types.CallToolResult(content=[types.TextContent(type="text", text=text)])

async def main():
    server = Server("low", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio.stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

asyncio.run(main())
"""


def test_an_exception_in_a_handler_is_the_models_tool_error(tmp_path):
    server = {"command": ["python", "-c", LOW_LEVEL]}
    (episode,) = play(tmp_path, server, [call("invert", n=0), call("invert", n=2), "5"])
    mistake, half = results(episode)
    assert mistake.startswith("Error: ") and (half, episode.reward) == ("0.5", 1)
    assert episode.turns[0].tool_errors == 1
