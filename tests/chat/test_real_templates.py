"""Every model's chat template that the trl package ships, against transformers' own rendering."""

import asyncio
import pickle
import re
from dataclasses import replace
from functools import cache
from typing import Literal

import pydantic
import pytest

import etude
from etude.chat.prefill import teacher_force
from etude.chat.template import ChatTemplate
from etude.chat.tools import Toolbox
from etude.core.engines import Sample
from etude.core.policy import Reply, ToolCall
from etude.rollout.context import RolloutContext
from etude.rollout.episode import play_episode
from etude.rollout.policies.model import ModelPolicy
from tests.tiny import REAL_TEMPLATES, make_tokenizer, real_template

CONTROL = (
    r'<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\|"\|>|<(?:start|end)_of_\w+>|</assistant>|</s>|\[/?[A-Z_]{4,}\]'
)
NO_TOOLS = re.compile(
    r"cohere|deepseek(_r1|v3)|gemma3?$|idefics|lfm2(_v3)?$|llama3(_1_v2)?$|llava|mistral(_v\d)?$"
    r"|olmo3_think|phi|qwen2(_base|_5_vl)?$|smol|tinyllama|minicpm5"
)
"""These templates cannot write both a tool's schema and a call of it. MiniCPM5's can, in a format
that has no parser."""
USER = {"role": "user", "content": "Hi"}

ONE_OF_EACH_KIND = {"deepseek_r1_distill", "deepseekv4_1_flash", "gemma3", "gemma4_v10", "glm4_7"}
ONE_OF_EACH_KIND |= {"gptoss", "inkling", "lfm2_2_5_v3", "llama3_1", "mistral_medium_3_5", "qwen3"}
ONE_OF_EACH_KIND |= {"muse_glimmer", "olmo3_instruct", "qwen3_5_nothink", "qwen3_coder", "smolvlm"}

every_template = pytest.mark.parametrize("name", REAL_TEMPLATES, scope="module")
every_kind = pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n in ONE_OF_EACH_KIND else pytest.mark.slow)
        for n in REAL_TEMPLATES
    ],
    scope="module",
)
"""`make test-slow` runs these with the other templates."""
pytestmark = pytest.mark.xdist_group("real_templates")


@cache
def tokenizer_of(name):
    source = real_template(name)
    special = set(re.findall(CONTROL, source)) - ({"[INST]"} if name == "llava_next" else set())
    return make_tokenizer(source, sorted(special), "<eos>", "<bos>")


@cache
def template_of(name):
    """As a rollout worker gets it."""
    return pickle.loads(pickle.dumps(ChatTemplate(tokenizer_of(name))))


def stock(name, messages, tools=None, source=None):
    """The prompt as transformers writes it, with the model's own template or another."""
    if name.startswith(("idefics", "llava")) or name == "smolvlm":  # they read only parts
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    return tokenizer_of(name).apply_chat_template(
        messages, tools or None, chat_template=source, add_generation_prompt=True, tokenize=False
    )


def look_up(word: str, exact: bool = True) -> str:
    """Look a word up.

    Args:
        word: The word.
        exact: Whether its case matters.
    """
    return f"{word!r} {exact!r}"


class Parrot:
    """A sampler that says each reply as the template writes it, with "cat" in three tokens."""

    def __init__(self, template, replies, tools, change=str):
        self.template, self.replies, self.tools, self.change = (
            template,
            iter(replies),
            tools,
            change,
        )

    async def sample(self, requests):
        tokenizer, reply = self.template.tokenizer, next(self.replies)
        if not self.template.traits.thinking_key and self.template.reply_format.tool_parser:
            reply = replace(reply, thinking="")
        *body, stop = teacher_force(self.template, [USER], reply.message(0), self.tools)[1]
        spelt = {tokenizer.encode("cat")[0]: [tokenizer.encode(letter)[0] for letter in "cat"]}
        body = tokenizer.encode(self.change(tokenizer.decode(body)))
        tokens = [*(piece for token in body for piece in spelt.get(token, [token])), stop]
        return [Sample(tokens, [0.0] * len(tokens), [0] * len(tokens), "stop")]


def play(name, replies, functions=(), change=str, **policy):
    class Env(etude.Env):
        steps = 0

        def tools(self):
            return functions

        def step(self, action):
            self.steps += 1
            return etude.Step("More", done=self.steps == sum(not r.calls for r in replies))

    template = template_of(name)
    sampler = Parrot(template, replies, Toolbox(functions).schemas, change)
    model = ModelPolicy(template, sampler, 99_999, **policy)
    ctx = RolloutContext(Env, Env, lambda role: ("default", model))
    episode = asyncio.run(play_episode(ctx, etude.Task(prompt="Hi"), 0))
    assert episode.error is None and len(episode.turns) == len(replies)
    return episode


def prompts(name, episode):
    """Each turn's prompt as text and as ids, and the conversation before it."""
    for turn in episode.turns:
        ids = episode.branches[turn.branch][: turn.start]
        yield tokenizer_of(name).decode(ids), ids, episode.messages[: turn.message]


def call(word, **more):
    return Reply("", calls=[ToolCall("look_up", {"word": word, **more})])


def sloppily(text):
    """As a model might write it, and no template would."""
    return text.replace('": ', '":').replace("</think>\n\n", "</think>") + "\n"


@every_template
@pytest.mark.parametrize("change", [str, sloppily])
def test_each_prompt_of_a_conversation_is_the_templates_own(name, change):
    replies = [Reply("cat", "Hm"), Reply("a cat"), Reply("cats", "Well"), Reply("End")]
    for text, _, before in prompts(name, play(name, replies, change=change)):
        assert text == stock(name, before)


@every_template
@pytest.mark.parametrize("change", [str, sloppily])
def test_each_prompt_of_a_tool_episode_is_the_templates_own(name, change):
    assert (template_of(name).reply_format.tool_parser is None) == bool(NO_TOOLS.match(name))
    thoughtful = replace(call("cat", exact=False), thinking="Hm")
    replies = [thoughtful, call("7"), Reply("a cat", "So"), call("dog"), Reply("End")]
    episode = play(name, replies, [look_up], change)
    results = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert results == ["'cat' False", "'7' True", "'dog' True"]
    source = template_of(name).jinja if NO_TOOLS.match(name) else None
    for text, _, before in prompts(name, episode):
        assert text == stock(name, before, episode.tools, source)
        assert "Whether its case matters." in text


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5", "gptoss", "gemma4", "smollm2"])
def test_training_keeps_the_sampled_ids_and_evaluation_has_a_servers(name):
    replies = [replace(call(word), thinking="Hm") for word in ("cat", "a cat")] + [Reply("End")]
    if name == "smollm2":
        replies = [replace(reply, thinking="") for reply in replies]
    assert len(play(name, replies, [look_up]).branches) == 1
    episode = play(name, replies, [look_up], keeps_sampled_ids=False)
    for text, ids, _ in prompts(name, episode):
        assert ids == tokenizer_of(name).encode(text, add_special_tokens=False)


@every_kind
def test_an_argument_reaches_its_tool_whole(name):
    words = [
        "grep '</tool_call>' log; echo </parameter> </arg_value> </atem:parameter> </function>",
        '<job><parameter name="n">4</parameter></job> <parameter=x>',
        '  def f(x={"a": [1]}):\n      return ")]"  # é, b=2',
        "False",
    ]
    if name in ("lfm2_2_5", "lfm2_2_5_v2", "lfm2_2_5_vl", "lfm2_2_5_vl_v2"):  # they escape nothing
        words = [re.sub("['\"]", "", word) for word in words]
    episode = play(name, [*map(call, words), Reply("End")], [look_up])
    results = [message["content"] for message in episode.messages if message["role"] == "tool"]
    assert results == [f"{word!r} True" for word in words]


@every_kind
def test_an_unreadable_call_stays_in_the_prompt_as_it_was_written(name):
    def broken(text):
        return re.sub(r'"\}+|</[^<>]*(parameter|arg_value)>|\'\)|"\)|<\|"\|>\}', "", text)

    episode = play(name, [call("zebra"), Reply("End")], [look_up], broken)
    assert episode.turns[0].tool_errors == 1
    (_, _, _), (text, _, before) = prompts(name, episode)
    assert "zebra" in text and "Error: " in text
    assert text == stock(name, before, episode.tools, template_of(name).jinja)


@every_kind
def test_every_instruction_reaches_the_model_here_and_behind_a_server(name):
    template = template_of(name)
    for roles in ["du", "sdu", "ssu", "suasu", "uadu", "sus", "uu"]:
        known = {role[0]: role for role in ("system", "developer", "user", "assistant")}
        messages = [{"role": known[r], "content": f"Text{i}."} for i, r in enumerate(roles)]
        text = template.render(messages)
        assert all(message["content"] in text for message in messages), roles
        assert text == stock(name, messages, source=template.jinja)


class Point(pydantic.BaseModel):
    latitude: float = pydantic.Field(description="North of the equator.", le=89.5)
    datum: Literal["WGS84", "OSGB36"] | None = None


class Leg(pydantic.BaseModel):
    stops: list[Point]
    onward: "Leg | None" = None


def route(start: Point, legs: list[Leg], lanes: Literal[11, 22] = 11) -> str:
    """Plan a route."""


@every_kind
def test_the_model_is_shown_all_of_a_schema(name):
    template, tools = template_of(name), Toolbox([route]).schemas
    text = template.render([USER], tools)
    for word in ("latitude", "North of the equator.", "89.5", "OSGB36", "stops", "onward", "22"):
        assert word in text
    assert text == stock(name, [USER], tools, template.jinja)


@every_kind
def test_a_reply_for_sft_reads_back_whole_or_is_refused_by_name(name):
    template, tools = template_of(name), Toolbox([look_up]).schemas
    two = Reply("", "Both", [*call("Hull").calls, *call("Ferry").calls])
    for reply in (Reply("Yes", "Think"), two, replace(call("Hull"), text="Looking")):
        cannot = ("gptoss", "llama3_1", "llama3_2") if reply is two else ()
        if reply.text == "Looking":
            cannot = ("llama3_1", "llama3_2", "muse_glimmer", "muse_glimmer_v2")
            cannot += ("mistral_7b_v0_3", "mistral_nemo")
        if name in cannot:
            with pytest.raises(etude.InputError, match="message 2"):
                teacher_force(template, [USER], reply.message(0), tools)
            continue
        prompt, tokens = teacher_force(template, [USER], reply.message(0), tools)
        assert tokens[-1] in template.stop_ids
        read = template.read(template.tokenizer.decode(tokens[:-1]), prompt, tools)
        assert list(read.calls) == list(reply.calls)
        assert (read.thinking + read.text).strip() == reply.thinking + reply.text
