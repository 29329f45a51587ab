"""Agents that use the real `openai` package."""

import asyncio
import json
from pathlib import Path

import httpx
import openai
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

import etude
from etude.envs.function import agent_env
from etude.rollout import proxy
from etude.rollout.config import RolloutConfig
from etude.rollout.context import RolloutContext
from etude.rollout.event_loop import EventLoopThread
from etude.rollout.groups import play_groups
from etude.rollout.policies.scripted import TextPolicy
from tests.envs.grading import call, graded, trained
from tests.rollout.openai_fields import CHAT, CHAT_REFUSED, parameters_of

EXAMPLES = Path(__file__).parents[2] / "examples"
HELLO = [{"role": "user", "content": "Hello"}]
ADD = {
    "type": "function",
    "function": {"name": "add", "parameters": {"type": "object", "properties": {"a": {}}}},
}
TASKS = [{"prompt": f"Task {i}"} for i in range(4)]


def play(agent, replies=("one", "two", "three", "four"), delay=0, size=1, **config):
    left = iter(replies)

    async def speak(messages, tools):
        reply = next(left, None)
        await asyncio.sleep(delay)
        return reply

    env = agent_env(agent)
    ctx = RolloutContext(env, env, lambda role: (role, TextPolicy(speak)), RolloutConfig(**config))
    with EventLoopThread(60) as background:
        background.closers.append(ctx.resources.close)
        (group,) = background.wait(background.submit(play_groups(ctx, [etude.Task()], size, 0)))
    return group[0] if size == 1 else group


async def ask(episode, messages=HELLO, **settings):
    create = episode.client().chat.completions.create
    return (await create(**{"model": "etude", "messages": messages, **settings})).choices[0].message


def then(messages, message, text="Go on"):
    return [*messages, message.model_dump(), {"role": "user", "content": text}]


def test_a_later_turn_begins_with_the_very_tokens_of_the_earlier_one(tiny, tmp_path):
    async def agent(task, episode):
        first = await ask(episode, task.messages)
        return len((await ask(episode, then(task.messages, first))).content)

    run = trained(tiny, tmp_path, agent, TASKS, {"max_tokens": 12})
    for episode in run.episodes(1):  # a random model's bytes do not survive being decoded
        (tokens,), (first, second) = episode["branches"], episode["turns"]
        assert 0 < first["start"] < first["end"] < second["start"] < second["end"] == len(tokens)
        assert [m["role"] for m in episode["messages"]] == ["user", "assistant"] * 2


def test_summaries_and_sub_agents_make_branches_that_are_all_trained(tiny, tmp_path):
    async def agent(task, episode):
        first = await ask(episode, task.messages)
        helpers = [[{"role": "user", "content": f"Part {i}"}] for i in range(2)]
        await asyncio.gather(*(ask(episode, helper) for helper in helpers))
        await ask(episode, then(task.messages, first))
        return len((await ask(episode, [{"role": "user", "content": "In short: a task"}])).content)

    run = trained(tiny, tmp_path, agent, TASKS, {"max_tokens": 12})
    for episode in run.episodes(1):
        first, *_, resumed, _ = turns = episode["turns"]
        assert [turn["thread"] for turn in turns] == [0, 1, 2, 0, 3]
        assert list(episode["conversations"]) == ["agent", "agent#1", "agent#2", "agent#3"]
        before = episode["branches"][first["branch"]][: first["end"] - 1]
        assert episode["branches"][resumed["branch"]][: len(before)] == before
    assert run.metrics[0]["tokens_computed"] < run.metrics[0]["tokens_flat"]


def test_a_simulated_user_is_logged_and_never_trained(tiny, tmp_path):
    async def agent(task, episode):
        user = episode.role("user")
        assert (user.base_url, user.api_key) != (episode.base_url, episode.api_key)
        wish = await ask(user, [{"role": "user", "content": "Play a customer."}])
        return len((await ask(episode, [{"role": "user", "content": wish.content}])).content)

    for episode in trained(tiny, tmp_path, agent, TASKS).episodes(1):
        user, agent = episode["turns"]
        assert (user["role"], user["end"], user["logprobs"]) == ("user", 0, [])
        assert episode["conversations"]["user"][-1]["content"] == user["text"]
        assert len(episode["branches"]) == 1 and agent["logprobs"]


def test_a_judge_is_sampled_as_it_asks(tiny, tmp_path, caplog):
    async def agent(task, episode):
        await ask(episode)
        await ask(episode.role("judge"), temperature=0, max_completion_tokens=30)
        return 0

    stops = [chr(code) for code in range(32, 127)]
    run = trained(tiny, tmp_path, agent, TASKS, {"max_tokens": 2, "stop": stops})
    (verdict,) = {episode["turns"][1]["text"] for episode in run.episodes(1)}
    assert len(verdict) > 15 and "The agent asks for" not in caplog.text


def test_a_judges_setting_that_is_out_of_range_is_refused_by_name():
    async def agent(task, episode):
        await ask(episode.role("judge"), top_p=0)

    assert "refused (top_p: " in play(agent).error


def test_the_recipes_settings_win_with_one_notice(tiny, tmp_path, caplog):
    async def agent(task, episode):
        await ask(episode, model="gpt-4o", temperature=0, top_p=0, max_tokens=1)
        return 0

    run = trained(tiny, tmp_path, agent, TASKS, {"max_tokens": 8})
    assert len({e["turns"][0]["text"] for e in run.episodes(1)}) == 4
    assert run.metrics[0]["reply_tokens"] > 4
    assert caplog.text.count("The agent asks for") == 1 and "temperature=0" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
def test_tool_calls_and_thinking(stream):
    async def agent(task, episode):
        completions, request = (
            episode.client().chat.completions,
            {"messages": HELLO, "tools": [ADD]},
        )
        if stream:
            chunks = await completions.create(
                model="etude", stream=True, stream_options={"include_usage": True}, **request
            )
            state = ChatCompletionStreamState()
            async for chunk in chunks:
                state.handle_chunk(chunk)
            response = state.get_final_completion()
        else:
            response = await completions.create(model="etude", **request)
        message = response.choices[0].message
        assert response.choices[0].finish_reason == "tool_calls" and response.usage
        assert message.reasoning_content == "Hm"
        assert [json.loads(c.function.arguments) for c in message.tool_calls] == [
            {"a": 1},
            {"a": "é"},
        ]
        results = [
            {"role": "tool", "tool_call_id": c.id, "content": "ok"} for c in message.tool_calls
        ]
        echo = {"role": "assistant", "tool_calls": [c.model_dump() for c in message.tool_calls]}
        return float((await ask(episode, [*HELLO, echo, *results], tools=[ADD])).content == "Done")

    episode = play(agent, ["<think>Hm</think>" + call("add", a=1) + call("add", a="é"), "Done"])
    assert (episode.error, episode.reward) == (None, 1)
    assert [(turn.tool_calls, turn.thread) for turn in episode.turns] == [(2, 0), (0, 0)]
    assert episode.messages[2]["name"] == "add" and episode.tools[0]["function"]["name"] == "add"


def test_a_call_that_cannot_be_read_arrives_as_text_and_a_stop_string_is_cut():
    async def agent(task, episode):
        broken, cut = await ask(episode, tools=[ADD]), await ask(episode, stop="Observation:")
        return float((broken.content, broken.tool_calls, cut.content) == (written, None, "Act\n"))

    written = '<tool_call>{"name": "add", "arguments": {"a": 1</tool_call>'
    episode = play(agent, [written, "Act\nObservation: 7"])
    assert episode.reward == 1 and episode.turns[0].tool_errors == 1


def test_a_retried_call_is_recorded_once_and_a_repeated_one_twice():
    async def impatient(task, episode):
        client = episode.client().with_options(timeout=0.3, max_retries=9)
        response = await client.chat.completions.create(model="etude", messages=HELLO)
        return float(response.choices[0].message.content == "one")

    async def voting(task, episode):
        return len(
            {message.content for message in await asyncio.gather(ask(episode), ask(episode))}
        )

    retried = play(impatient, delay=1)
    assert (retried.reward, len(retried.turns)) == (1, 1)
    assert (play(voting).reward, len(play(voting).turns)) == (2, 2)


def test_a_reply_that_the_agent_never_got_is_not_trained():
    async def agent(task, episode):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ask(episode), 0.3)
        await ask(episode, [{"role": "user", "content": "Something else"}])
        return 1

    assert [turn.text for turn in play(agent, delay=0.8).turns] == ["two"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 2),
        ("logprobs", True),
        ("logit_bias", {"1": 5}),
        ("tool_choice", "required"),
        ("response_format", {"type": "grammar"}),
        ("reasoning_effort", "low"),
        ("messages", [*HELLO, {"role": "assistant", "content": "It is"}]),
        (
            "messages",
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": __file__}}]}],
        ),
        ("tools", [{"type": "web_search"}]),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name_even_if_the_agent_hides_it(name, value):
    async def agent(task, episode):
        await ask(episode)
        with pytest.raises(openai.BadRequestError) as refused:
            await ask(episode, **{name: value})
        assert refused.value.param == name
        return 0

    episode = play(agent)
    assert episode.reward is None and f"refused ({name}: " in episode.error


def test_an_api_that_is_not_served_is_refused_by_name():
    async def agent(task, episode):
        assert [model.id async for model in episode.client().models.list()] == [episode.model]
        await episode.client().embeddings.create(model="etude", input="Hello")

    assert "/v1/embeddings is not served" in play(agent).error


def test_a_key_opens_only_its_own_episode_and_only_while_it_runs():
    seen = []

    async def agent(task, episode):
        seen.append((episode.base_url, episode.api_key))
        await ask(episode)
        if len(seen) == 2 and episode.base_url == seen[1][0]:
            await asyncio.sleep(0.5)
            async with httpx.AsyncClient(trust_env=False) as client:
                for url, key in [(episode.base_url, seen[0][1]), seen[0]]:
                    headers = {"Authorization": f"Bearer {key}"}
                    assert (await client.get(f"{url}/models", headers=headers)).status_code == 401
            return 2
        return 1

    assert sorted(episode.reward for episode in play(agent, size=2)) == [1, 2]


def test_an_agent_that_runs_into_a_limit_is_truncated_and_keeps_what_it_earned():
    async def agent(task, episode):
        while True:
            await ask(episode)
            episode.add_reward(0.25)

    episode = play(agent, max_turns=2)
    assert (episode.reward, episode.truncated, episode.error) == (0.5, True, None)
    assert [turn.reward for turn in episode.turns] == [0.25, 0.25]
    assert play(agent, replies=()).skipped


def test_only_the_policys_own_limit_is_forgiven():
    async def judged(task, episode):
        await ask(episode)
        return len([await ask(episode.role("judge")) for _ in range(3)])

    async def buggy(task, episode):
        await ask(episode)
        with pytest.raises(openai.BadRequestError):
            await ask(episode)
        return {}["score"]

    assert (play(judged, max_turns=1).reward, play(judged, max_turns=1).truncated) == (3, False)
    assert play(judged, replies=["one", "two"]).reward is None  # the judge's context is full
    assert "KeyError" in play(buggy, max_turns=1).error


def test_a_plain_def_may_run_an_event_loop_of_its_own():
    def agent(task, episode):
        return len([asyncio.run(ask(episode)) for _ in range(2)])

    assert [episode.reward for episode in play(agent, size=2)] == [2, 2]


def test_an_agent_that_asks_its_episode_nothing_or_fails_is_unscored():
    async def failing(task, episode):
        json.loads((await ask(episode)).content)

    assert "asked its episode for no reply" in play(lambda task, episode: 1).error
    assert "JSONDecodeError" in play(failing).error


def test_the_deadline_is_for_the_time_between_replies():
    async def agent(task, episode):
        for _ in range(3):
            await episode.reply("Hello")
            await asyncio.sleep(0.3)
        return 1

    async def stuck(task, episode):
        await episode.reply("Hello")
        await asyncio.sleep(60)

    assert play(agent, delay=0.3, timeout=0.8).reward == 1
    assert "rollout.timeout" in play(stuck, timeout=0.3).error


def test_a_blocking_client_works_in_a_plain_def_and_is_named_in_an_async_one(monkeypatch):
    def plain(task, episode):
        http = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(
            base_url=episode.base_url, api_key=episode.api_key, http_client=http
        ) as client:
            return len(client.chat.completions.create(model="x", messages=HELLO).choices)

    async def blocking(task, episode):
        return plain(task, episode)

    assert play(plain).reward == 1
    monkeypatch.setattr(proxy, "BLOCKED_SECONDS", 0.2)
    assert "blocking client" in play(blocking).error


def test_several_roles_earn_their_own_rewards():
    async def debate(task, episode):
        async with episode.client():  # closing it must not cut off the next
            await ask(episode)
        await ask(episode.role("con"))
        return {"pro": 1, "con": -1}

    debate.roles = ("pro", "con")
    assert play(debate).rewards == {"pro": 1, "con": -1}


def test_the_openai_example_earns_what_the_built_in_calculator_does(tmp_path):
    scripts = [
        ["<calc>6*7</calc>", "<answer>42</answer>"],
        ["<answer>41</answer>"],
        ["<calc>1+1</calc>"] * 2,
    ]
    rows = [{"prompt": "6 by 7?", "answer": 42, "replies": replies} for replies in scripts]
    example, built_in = (
        graded(tmp_path, name, rows) for name in (f"{EXAMPLES}/openai_agent.py:agent", "calculator")
    )
    assert [e.reward for e in example] == [e.reward for e in built_in] == [1, 0, 0]
    assert example[0].messages == built_in[0].messages


def test_the_agents_sdk_example(tiny, tmp_path):
    name = f"{EXAMPLES}/agents_sdk.py:agent"
    row = {"prompt": "Name the capital of Japan.", "answer": "Tokyo"}
    scripts = [
        [call("look_up", country="Japan"), "Tokyo."],
        [call("absent")],
        [call("look_up")] * 4,
    ]
    episodes = graded(tmp_path, name, [row | {"replies": replies} for replies in scripts])
    assert [episode.reward for episode in episodes] == [1, 0, 0]
    assert episodes[0].messages[3]["content"] == "Tokyo" and len(episodes[0].conversations) == 1
    trained(tiny, tmp_path, name, [row])


def test_every_parameter_of_the_openai_package_is_taken_unless_it_would_change_the_reply():
    async def agent(task, episode):
        return float((await ask(episode, **CHAT)).content == "one")

    assert CHAT.keys() | CHAT_REFUSED == parameters_of(openai.types.chat.completion_create_params)
    assert play(agent).reward == 1


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_is_sent_back_under_either_name(name):
    async def agent(task, episode):
        message = await ask(episode)
        echo = {"role": "assistant", "content": message.content, name: message.reasoning_content}
        await ask(episode, [{"role": "user", "content": "Reworded"}, echo, *HELLO])

    episode = play(agent, ["<think>Hm</think>one", "two"])
    expected = {"role": "assistant", "content": "one", "reasoning_content": "Hm"}
    assert episode.conversations["agent#1"][1] == expected
