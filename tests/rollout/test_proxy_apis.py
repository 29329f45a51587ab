"""Agents that use Anthropic's Messages and OpenAI's Responses, through the official clients."""

import asyncio
import json

import anthropic
import httpx
import openai
import pytest
from anthropic.types import Message
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.envs.grading import call, trained
from tests.rollout.test_proxy import HELLO, TASKS, play

SCHEMA = {"type": "object", "properties": {"a": {}}}


class Messages:
    """A conversation in one API, kept as that API's own documentation keeps it."""

    error = anthropic.BadRequestError
    tools = ({"name": "add", "input_schema": SCHEMA},)

    def __init__(self, episode, stream=False):
        http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        self.client = anthropic.AsyncAnthropic(
            base_url=episode.base_url, api_key=episode.api_key, http_client=http
        )
        self.stream = stream

    async def ask(self, history, system=anthropic.omit, **extra):
        request = {"model": "etude", "max_tokens": 99, "messages": history, "system": system}
        if not self.stream:
            reply = await self.client.messages.create(**request, extra_body=extra)
            return Message.model_validate(reply.to_dict())
        async with self.client.messages.stream(**request, extra_body=extra) as events:
            return await events.get_final_message()

    async def count(self, history, **request):
        count = self.client.messages.count_tokens
        return (await count(model="etude", messages=history, **request)).input_tokens

    def echo(self, reply):
        return [{"role": "assistant", "content": reply.content}]

    def parts(self, reply):
        return [getattr(b, "input" if b.type == "tool_use" else b.type) for b in reply.content]

    def results(self, reply):
        ids = [block.id for block in reply.content if block.type == "tool_use"]
        blocks = [{"type": "tool_result", "tool_use_id": id, "content": "ok"} for id in ids]
        return [{"role": "user", "content": blocks}]

    def is_cut(self, reply):
        return reply.stop_reason == "max_tokens"


class Responses:
    error = openai.BadRequestError
    tools = ({"type": "function", "name": "add", "parameters": SCHEMA, "strict": False},)
    events = TypeAdapter(ResponseStreamEvent)

    def __init__(self, episode, stream=False):
        self.client, self.stream = episode.client(), stream

    async def ask(self, history, system=openai.omit, **extra):
        request = {"model": "etude", "input": history, "instructions": system, "extra_body": extra}
        if not self.stream:
            return Response.model_validate(
                (await self.client.responses.create(**request)).to_dict()
            )
        state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
        events = [
            event async for event in await self.client.responses.create(**request, stream=True)
        ]
        for number, event in enumerate(events):
            assert self.events.validate_python(event.to_dict()).sequence_number == number
            state.handle_event(event)
        reply = events[-1].response
        assert [e.item for e in events if e.type == "response.output_item.done"] == reply.output
        deltas = [e.delta for e in events if e.type == "response.output_text.delta"]
        assert "".join(deltas) == reply.output_text
        return reply

    async def count(self, history, **request):
        count = self.client.responses.input_tokens.count
        return (await count(model="etude", input=history, **request)).input_tokens

    def echo(self, reply):
        return reply.output

    def parts(self, reply):
        return [
            json.loads(item.arguments) if item.type == "function_call" else item.content[0].text
            for item in reply.output
        ]

    def results(self, reply):
        ids = [item.call_id for item in reply.output if item.type == "function_call"]
        return [{"type": "function_call_output", "call_id": id, "output": "ok"} for id in ids]

    def is_cut(self, reply):
        return reply.status == "incomplete"


each_api = pytest.mark.parametrize("api", [Messages, Responses])


def user(text):
    return [{"role": "user", "content": text}]


def test_echoed_replies_keep_their_tokens_and_sub_agents_and_summaries_branch(tiny, tmp_path):
    async def agent(task, episode):
        api = [Messages, Responses][int(task.prompt[-1]) % 2]
        whole, streamed = api(episode), api(episode, stream=True)
        first = await whole.ask(task.messages)
        await asyncio.gather(*(whole.ask(user(f"Part {i}"), system="Help.") for i in range(2)))
        history = [*task.messages, *whole.echo(first), *user("Go on")]
        second = await streamed.ask(history)
        history += [*whole.echo(second), *user("Go on")]
        counted, third = await whole.count(history), await whole.ask(history)
        assert counted == third.usage.input_tokens
        episode.metrics |= {"context": counted, "cut": whole.is_cut(third)}
        return len(whole.parts(await whole.ask(user("In short: a task")))[0])

    rollout = {"max_tokens": 12, "tasks_per_step": 4, "max_turns": 6}
    episodes = list(trained(tiny, tmp_path, agent, TASKS, rollout).episodes(1))
    assert len(episodes) == 8
    for episode in episodes:  # a random model's bytes do not survive being decoded
        assert [turn["thread"] for turn in episode["turns"]] == [0, 1, 2, 0, 0, 3]
        first, _, _, second, third, _ = episode["turns"]
        for turn in (first, second):
            before = episode["branches"][turn["branch"]][: turn["end"] - 1]
            assert episode["branches"][third["branch"]][: len(before)] == before
        assert episode["metrics"]["context"] == third["start"]
        assert episode["metrics"]["cut"] == (third["finish"] == "length")


@each_api
@pytest.mark.parametrize("stream", [False, True])
def test_thinking_text_and_calls_come_back_as_the_same_message(api, stream):
    async def agent(task, episode):
        chat = api(episode, stream)
        first = await chat.ask(HELLO, "Be brief.", tools=chat.tools)
        assert chat.parts(first) == ["Hm", "So:", {"a": 1}, {"a": "é"}]
        later = [*chat.echo(first), *chat.results(first)]
        empty = await chat.ask([*HELLO, *later], "Be brief.", tools=chat.tools)
        later += [*chat.echo(empty), *HELLO]
        await chat.ask([*HELLO, *later], "Be brief.", tools=chat.tools)
        await chat.ask([*user("Reworded"), *later], "Be brief.", tools=chat.tools)
        return 1

    written = "<think>Hm</think>So:" + call("add", a=1) + call("add", a="é")
    episode = play(agent, [written, "", "Done", "Again"])
    assert (episode.error, [turn.thread for turn in episode.turns]) == (None, [0, 0, 0, 1])
    assert episode.conversations["agent#1"][2:-1] == episode.messages[2:-1]
    system, _, reply, result, *_ = episode.messages
    assert (system["content"], reply["reasoning_content"]) == ("Be brief.", "Hm")
    assert (result["name"], result["tool_call_id"]) == ("add", reply["tool_calls"][0]["id"])
    assert episode.tools[0]["function"]["parameters"] == SCHEMA


def test_messages_name_why_they_stopped_and_hide_thinking_that_is_disabled():
    async def agent(task, episode):
        chat = Messages(episode, stream=True)
        cut = await chat.ask(HELLO, stop_sequences=["7", "Seen:"], thinking={"type": "disabled"})
        assert (cut.stop_reason, cut.stop_sequence) == ("stop_sequence", "Seen:")
        choice = {"type": "auto", "disable_parallel_tool_use": True}
        one = await chat.ask(HELLO, tools=chat.tools, tool_choice=choice)
        assert (one.stop_reason, (await chat.ask(HELLO)).stop_reason) == ("tool_use", "end_turn")
        return float((chat.parts(cut), chat.parts(one)) == (["Act\n"], [{"a": 1}]))

    episode = play(agent, ["<think>Hm</think>Act\nSeen: 7", call("add", a=1) * 2, "Done"])
    assert (episode.error, episode.reward) == (None, 1)


def test_a_deferred_tool_is_shown_once_a_result_refers_to_it():
    async def agent(task, episode):
        chat = Messages(episode)
        tools = [*chat.tools, {"name": "late", "input_schema": SCHEMA, "defer_loading": True}]
        system = [{"type": "text", "text": "x-anthropic-billing-header: cch=1;"}]
        first = await chat.ask(HELLO, system, tools=tools)
        assert len(episode.record.tools) == 1
        (results,) = chat.results(first)
        results["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "late"}]
        await chat.ask([*HELLO, *chat.echo(first), results], tools=tools)
        return len(episode.record.tools)

    episode = play(agent, [call("add"), "Done"])
    assert (episode.error, episode.reward, episode.messages[0]["role"]) == (None, 2, "user")


def test_responses_continue_by_id_with_namespaces_and_packed_thoughts():
    async def agent(task, episode):
        chat = Responses(episode)
        tools = [{"type": "namespace", "name": "sums", "description": "", "tools": chat.tools}]
        first = await chat.ask("Hello", tools=tools, include=["reasoning.encrypted_content"])
        thought, made = first.output
        assert (made.namespace, made.name) == ("sums", "add")
        await chat.ask(chat.results(first), tools=tools, previous_response_id=first.id)
        bare = {"type": "reasoning", "summary": [], "encrypted_content": thought.encrypted_content}
        await chat.ask([*user("Reworded"), bare, made, *chat.results(first)], tools=tools)
        return 1

    episode = play(agent, ["<think>Hm</think>" + call("sums__add", a=1), "Done", "Again"])
    assert (episode.error, [turn.thread for turn in episode.turns]) == (None, [0, 0, 1])
    assert episode.conversations["agent#1"][1] == episode.messages[1]


@each_api
@pytest.mark.parametrize("limit", ["max_turns", "context_length_exceeded"])
def test_a_limit_is_a_bad_request_that_truncates_the_episode(api, limit):
    async def agent(task, episode):
        chat = api(episode, stream=True)
        await chat.ask(HELLO)
        episode.add_reward(0.5)
        with pytest.raises(api.error, match=limit) as caught:
            await chat.ask(HELLO)
        phrases = "exceed context limit", "This model's maximum context length is"
        assert any(phrase in caught.value.response.text for phrase in phrases)  # LiteLLM's
        assert caught.value.type == "invalid_request_error"
        raise caught.value

    episode = play(agent, ["one"], max_turns=1 if limit == "max_turns" else 9)
    assert (episode.reward, episode.truncated, episode.error) == (0.5, True, None)


REFUSED = [
    (Messages, "tool_choice", {"type": "any"}),
    (Messages, "tools", [{"type": "web_search_20250305", "name": "web_search"}]),
    (Messages, "tools", [{"input_schema": SCHEMA}]),
    (Messages, "output_config", {"format": {"type": "json_schema", "schema": {"type": "x"}}}),
    (Messages, "thinking", {"type": "enabled", "budget_tokens": -1}),
    (Messages, "context_management", {"edits": [{"type": "compact_20260112"}]}),
    (Messages, "container", "c"),
    (Messages, "stop_sequences", [""]),
    (Messages, "messages", [*HELLO, {"role": "assistant", "content": "It is"}]),
    (Messages, "messages", user([{"type": "image", "source": {"url": __file__}}])),
    (Responses, "tool_choice", "required"),
    (Responses, "tools", [{"type": "web_search"}]),
    (Responses, "tools", [{"type": "namespace", "name": "n", "tools": ["function"]}]),
    (Responses, "text", {"format": {"type": "json_schema"}}),
    (Responses, "include", ["message.output_text.logprobs"]),
    (Responses, "background", True),
    (Responses, "truncation", "auto"),
    (Responses, "previous_response_id", "resp_1"),
    (Responses, "input", [{"type": "item_reference", "id": "msg_1"}]),
    (Responses, "input", []),
]


def test_what_cannot_be_honoured_is_refused_by_name_and_leaves_the_episode_unscored():
    async def agent(task, episode):
        chats = {api: api(episode) for api in (Messages, Responses)}
        for api, name, value in REFUSED:
            with pytest.raises(api.error) as caught:
                await chats[api].ask(HELLO, **{name: value})
            named.append(caught.value.response.json()["error"]["param"].partition(".")[0])
        return 0

    named = []
    assert "refused (tool_choice: " in play(agent).error
    assert named == [name for _, name, _ in REFUSED]


def test_a_key_comes_in_either_header_and_a_count_needs_a_tokenizer():
    async def agent(task, episode):
        chat = Messages(episode)
        with pytest.raises(anthropic.APIStatusError, match="no tokenizer"):
            await chat.count(HELLO)
        chat.client = chat.client.with_options(api_key="wrong")
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            await chat.ask(HELLO)
        headers = {"x-api-key": "another", "authorization": f"Bearer {episode.api_key}"}
        async with httpx.AsyncClient(trust_env=False, headers=headers) as client:
            url = f"{episode.base_url}/messages?beta=true"
            return (await client.post(url, json={"messages": HELLO})).status_code

    assert play(agent).reward == 200
