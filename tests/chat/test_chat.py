"""Real chat templates, with a sampler that says what it is told to."""

import asyncio
import enum
import pickle
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from transformers import AutoProcessor, CodeLlamaTokenizer, LlamaTokenizer

import etude
from etude.chat.template import ChatTemplate
from etude.chat.tokenizer import SafeTokenizer
from etude.chat.tools import Toolbox
from etude.core.engines import Sample, SamplingParams
from etude.core.policy import ContextFull, Reply, ToolCall, as_prefill
from etude.model.vision import Vision
from etude.rollout.policies.model import ModelPolicy
from tests.tiny import CHATML, make_tokenizer, real_template


def look_up(word: str, count: int = 1) -> str:
    """Look a word up.

    Args:
        word: The word.
        count: How many senses.
    """


TOOLS = Toolbox([look_up]).schemas
CALL = ToolCall("look_up", {"word": "cat", "count": 2})
JSON = '{"word":"cat",  "count":2}'  # not as any template would write it
HERMES = '<tool_call>\n{"name": "look_up", "arguments": ' + JSON + "}\n</tool_call>"
USER = {"role": "user", "content": "Hi"}


@dataclass
class Family:
    special: str
    """The tokenizer's EOS first."""
    call: str
    plain: str
    native: str | None
    bos: str | None = None


QWEN = Family(
    "<|endoftext|> <|im_start|> <|im_end|>", HERMES + "<|im_end|>", "cat<|im_end|>", "hermes"
)
LLAMA = "<|end_of_text|> <|start_header_id|> <|end_header_id|> <|eot_id|> <|eom_id|>"
GEMMA = Family(
    "<eos> <start_of_turn> <end_of_turn>",
    HERMES + "<end_of_turn>",
    "cat<end_of_turn>",
    None,
    "<bos>",
)
FAMILIES = {
    "qwen3": QWEN,
    "qwen2_5": QWEN,
    "smollm2": Family(QWEN.special, QWEN.call, QWEN.plain, None),
    "qwen3_coder": Family(
        QWEN.special,
        "<tool_call>\n<function=look_up>\n<parameter=word>\ncat\n</parameter>\n"
        "<parameter=count>\n2\n</parameter>\n</function>\n</tool_call><|im_end|>",
        QWEN.plain,
        "qwen-xml",
    ),
    "llama3": Family(LLAMA, HERMES + "<|eot_id|>", "cat<|eot_id|>", None, "<|begin_of_text|>"),
    "llama3_1": Family(
        LLAMA,
        '{"name": "look_up", "parameters": ' + JSON + "}<|eot_id|>",
        "cat<|eot_id|>",
        "llama",
        "<|begin_of_text|>",
    ),
    "gemma": GEMMA,
    "gemma3": GEMMA,
    "glm4moe": Family(
        "<|endoftext|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        "\n<think>Hm</think>\n<tool_call>look_up\n<arg_key>word</arg_key>\n<arg_value>cat</arg_value>"
        "\n<arg_key>count</arg_key>\n<arg_value>2</arg_value>\n</tool_call><|observation|>",
        "\n<think></think>\ncat<|user|>",
        "glm",
    ),
    "gptoss": Family(
        "<|endoftext|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|> <|return|>",
        "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>commentary "
        "to=functions.look_up <|constrain|>json<|message|>" + JSON + "<|call|>",
        "<|channel|>final<|message|>cat<|return|>",
        "harmony",
    ),
    "mistral_medium_3_5": Family(
        "</s> [INST] [/INST] [TOOL_CALLS] [ARGS] [TOOL_RESULTS] [/TOOL_RESULTS]",
        "[TOOL_CALLS]look_up[ARGS]" + JSON + "</s>",
        "cat</s>",
        "mistral",
        "<s>",
    ),
}


class Talk:
    def __init__(self, name, tools=(), tokenizer=None, max_context=9999, **kwargs):
        if tokenizer is None:
            eos, *special = FAMILIES[name].special.split()
            tokenizer = make_tokenizer(real_template(name), special, eos, FAMILIES[name].bos)
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, **kwargs)
        self.chat = ModelPolicy(self.template, self, max_context).chat(tools)
        self.messages = []

    async def sample(self, requests):
        self.sampling = requests[0].sampling
        finish = "stop" if self.tokens[-1] in self.sampling.stop_ids else "length"
        return [Sample(self.tokens, [0.0] * len(self.tokens), [0] * len(self.tokens), finish)]

    def turn(self, messages, written, extra=()):
        """`written` is sampled with "cat" in three pieces, though the tokenizer makes it one."""
        self.messages += messages
        encode = self.template.tokenizer.encode
        spelt = {encode("cat")[0]: [*encode("c"), *encode("a"), *encode("t")]}
        self.tokens = [*extra, *(t for token in encode(written) for t in spelt.get(token, [token]))]
        reply = asyncio.run(self.chat.reply(as_prefill(self.messages), SamplingParams(), 0))
        if self.messages[-1]["role"] == "assistant":
            self.messages.pop()
        self.messages.append(reply.message(len(self.messages)))
        return reply

    def result(self, text):
        call = self.messages[-1]["tool_calls"][0]
        return {"role": "tool", "name": "look_up", "tool_call_id": call["id"], "content": text}

    def stock(self, messages, **kwargs):
        return self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **kwargs
        )


def whole(reply):
    return [*reply.context, *reply.sample.tokens]


@pytest.mark.parametrize("name", FAMILIES)
def test_a_plain_conversation_is_the_templates_own_around_the_sampled_ids(name):
    talk = Talk(name)
    first = talk.turn([USER], FAMILIES[name].plain)
    assert (first.text, first.truncated) == ("cat", False)
    assert first.context == talk.tokenizer.encode(talk.stock([USER]), add_special_tokens=False)
    if bos := FAMILIES[name].bos:
        assert first.context.count(talk.tokenizer.convert_tokens_to_ids(bos)) == 1
    second = talk.turn([{"role": "user", "content": "More"}], FAMILIES[name].plain)
    # gpt-oss ends an earlier turn with another token.
    sampled = whole(first)[:-1] if name == "gptoss" else whole(first)
    assert second.context[: len(sampled)] == sampled
    assert talk.tokenizer.decode(second.context).replace(" ", "") == talk.stock(
        talk.messages[:-1]
    ).replace(" ", "")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_in_the_models_own_spacing_is_read_and_then_shown_as_a_server_would(name):
    talk = Talk(name, TOOLS)
    assert (
        talk.template.reply_format.tool_parser and talk.template.reply_format.tool_parser.name
    ) == FAMILIES[name].native
    first = talk.turn([{"role": "system", "content": "Be brief."}, USER], FAMILIES[name].call)
    assert list(first.calls) == [CALL] and not first.truncated
    assert "How many senses." in talk.tokenizer.decode(first.context)
    second = talk.turn([talk.result("a pet")], FAMILIES[name].plain)
    assert (second.text, list(second.calls)) == ("cat", [])
    served = talk.stock(talk.messages[:-1], tools=TOOLS, chat_template=talk.template.jinja)
    assert talk.tokenizer.decode(second.context) == served and "a pet" in served


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("qwen3", "<think>\nsecret\n</think>\n\ncat<|im_end|>"),
        ("glm4moe", "\n<think>secret</think>\ncat<|user|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>secret<|end|><|start|>assistant<|channel|>final<|message|>cat<|return|>",
        ),
    ],
)
def test_a_template_that_drops_old_thinking_gets_a_fresh_context(name, written):
    talk = Talk(name)
    first = talk.turn([USER], written)
    assert (first.thinking, first.text) == ("secret", "cat")
    second = talk.turn([USER], written)
    shown = [USER, {"role": "assistant", "content": "cat"}, USER]
    assert talk.tokenizer.decode(second.context) == talk.stock(shown)


@pytest.mark.parametrize("name", ["qwen3", "qwen2_5"])
def test_only_calls_outside_thinking_run_and_the_thinking_is_kept_for_them(name):
    talk = Talk(name, TOOLS)
    first = talk.turn([USER], f"<think>Maybe {HERMES}</think>\n{HERMES}\n{HERMES}<|im_end|>")
    assert list(first.calls) == [CALL, CALL]
    second = talk.turn([talk.result("a"), talk.result("b")], QWEN.plain)
    assert f"Maybe {HERMES}" in talk.tokenizer.decode(second.context)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_empty_reply_does_not_break_the_next_turn(name):
    talk = Talk(name)
    first = talk.turn([USER], FAMILIES[name].plain.replace("cat", ""))
    assert first.text == ""
    assert talk.turn([USER], "cat").context[: len(first.context)] == first.context


def test_gpt_oss_may_speak_between_its_thought_and_its_call():
    talk, start = Talk("gptoss", TOOLS), "<|start|>assistant"
    preamble = f"{start}<|channel|>commentary<|message|>Looking.<|end|>{start}"
    first = talk.turn([USER], FAMILIES["gptoss"].call.replace(start, preamble))
    assert (first.text, list(first.calls)) == ("Looking.", [CALL])
    assert "Hm\nLooking." in talk.tokenizer.decode(talk.turn([talk.result("a")], "cat").context)


def test_sentencepiece_adds_no_space_where_text_is_encoded_in_pieces():
    pieces = ["<unk>", "<s>", "</s>", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = SafeTokenizer(
        LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    )
    tokens = tokenizer.encode(tokenizer.escape("a <s>b</s>")) + tokenizer.encode(
        "\nc", continues=True
    )
    assert tokenizer.decode(tokens) == "a <s>b</s>\nc" and not {1, 2} & set(tokens)


def test_a_template_that_loses_the_prompt_or_ignores_a_setting_is_refused():
    with pytest.raises(etude.InputError, match="does not survive"):
        ChatTemplate(make_tokenizer("{% for m in messages %}{{ m.text }}{% endfor %}"))
    with pytest.raises(etude.InputError, match="enable_thinkng is not used"):
        Talk("qwen3", kwargs={"enable_thinkng": False})


def test_template_arguments_reach_the_template():
    talk = Talk("qwen3", kwargs={"enable_thinking": False})
    reply = talk.turn([USER], QWEN.plain)
    assert talk.tokenizer.decode(reply.context).endswith("</think>\n\n") and reply.text == "cat"


def test_a_reply_that_was_cut_off_is_closed_by_the_template():
    talk = Talk("qwen2_5")
    first = talk.turn([USER], "cat")
    assert first.truncated
    second = talk.turn([USER], "cat")
    assert talk.tokenizer.decode(second.context[len(whole(first)) :]).startswith(
        "<|im_end|>\n<|im_start|>user"
    )


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "gptoss", "llama3_1"])
def test_control_tokens_in_a_tools_result_stay_text(name):
    def controls(result):
        talk = Talk(name, TOOLS)
        talk.turn([USER], FAMILIES[name].call)
        context = talk.turn([talk.result(result)], FAMILIES[name].plain).context
        assert result in talk.tokenizer.decode(context)
        return [token for token in context if token in talk.tokenizer.added_tokens_decoder]

    assert controls(FAMILIES[name].special) == controls("harmless")


@pytest.mark.parametrize("bos", ["<s>", None])
def test_a_base_model_continues_the_text_after_at_most_one_bos(bos):
    talk = Talk(None, TOOLS[:0], make_tokenizer(None, (), "</s>", bos))
    first = talk.turn([{"role": "user", "content": "Q: 1+1\nA:"}], " cat</s>")
    assert first.context == talk.tokenizer.encode("Q: 1+1\nA:")
    second = talk.turn([USER], "cat</s>")
    assert second.context == whole(first)[:-1] + talk.template.tokenizer.encode("\n\nHi")


def test_a_base_model_can_use_tools():
    talk = Talk(None, TOOLS, make_tokenizer(None, (), "</s>"))
    written = '<tool_call>{"name": "look_up", "arguments": {"word": "cat"}}</tool_call></s>'
    first = talk.turn([USER], written)
    second = talk.turn([talk.result("a pet")], "cat</s>")
    added = talk.template.tokenizer.encode("\n\n<tool_response>a pet</tool_response>")
    assert second.context == whole(first)[:-1] + added


def test_the_models_own_stop_ids_count_and_a_spare_id_has_no_text():
    talk = Talk("smollm2", stop_ids=[106])
    assert talk.turn([USER], "cat<|im_end|>", extra=[9999]).text == "cat"
    assert 106 in talk.sampling.stop_ids


def test_a_reply_gets_only_the_room_that_is_left():
    length = len(Talk("qwen3").turn([USER], "cat").context)
    talk = Talk("qwen3", max_context=length + 5)
    talk.turn([USER], "cat")
    assert talk.sampling.max_tokens == 5
    with pytest.raises(ContextFull):
        talk.turn([USER], "cat")


def test_a_tokenizers_own_response_template_is_used_for_an_unknown_format():
    template = (
        "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{% for m in messages %}"
        "<|im_start|>{{ m.role }}\n{% if m.thinking %}<mull>{{ m.thinking }}</mull>{% endif %}"
        "{{ m.content }}{% for c in m.tool_calls or [] %}"
        "<run>{{ c.function | tojson }}</run>{% endfor %}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer = make_tokenizer(template)
    calls = {"open": "<run>", "close": "</run>", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    tokenizer.response_template = {
        "start_anchor": "<|im_start|>assistant\n",
        "fields": {
            "tool_calls": calls,
            "thinking": {"open": "<mull>", "close": "</mull>", "content": "text"},
            "content": {"content": "text"},
        },
    }
    talk = Talk(None, TOOLS, tokenizer)
    written = '<run>{"name": "look_up", "arguments": ' + JSON + "}</run><|im_end|>"
    assert list(talk.turn([USER], written).calls) == [CALL]
    second = talk.turn([talk.result("x")], "<run>{</run><|im_end|>")
    assert second.calls[0].error and "How many senses." in tokenizer.decode(second.context)
    thoughtful = talk.turn([USER], f"<mull>Or {written.partition('<|')[0]}?</mull> No<|im_end|>")
    assert (thoughtful.text, list(thoughtful.calls)) == ("No", []) and "Or" in thoughtful.thinking


@pytest.mark.parametrize(
    ("name", "special", "reply", "expected"),
    [
        (
            "deepseek_r1_distill",
            "<｜end▁of▁sentence｜>",
            {"reasoning_content": "Hm"},
            "Hm\n</think>\n\nR<｜end▁of▁sentence｜>",
        ),
        ("glm4_7", FAMILIES["glm4moe"].special, {}, "</think>R<|user|>"),
        (
            "glm4moe",
            FAMILIES["glm4moe"].special,
            {"tool_calls": Reply("", calls=[CALL]).message(0)["tool_calls"]},
            "</tool_call><|observation|>",
        ),
    ],
)
def test_a_teacher_forced_reply_follows_the_real_prompt(name, special, reply, expected):
    eos, *others = special.split()
    template = ChatTemplate(make_tokenizer(real_template(name), others, eos))
    chat = ModelPolicy(template, None, 9999).chat(TOOLS)
    context, tokens = chat.teacher_force([USER], {"role": "assistant", "content": "R", **reply})
    assert context == template.tokenizer.encode(template.render([USER], TOOLS))
    assert template.tokenizer.decode(tokens).endswith(expected)


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def chatml(content):
    return ChatTemplate(make_tokenizer(CHATML.replace("{{ m.content }}", content)))


@pytest.mark.parametrize(
    ("content", "messages", "named"),
    [
        (
            "{{ m.content if loop.revindex < 3 }}",
            [message("user", "8"), message("assistant", "8"), message("user", "8")],
            r"content of message 1 \(user: '8'\)",
        ),
        (
            "{{ m.content[:40] }}",
            [USER, message("assistant", "Yes"), message("user", "Read all of it. " * 3 + "Finis")],
            "content of message 3",
        ),
        (
            "{{ raise_exception('no') if loop.index > 2 else m.content }}",
            [USER, message("assistant", "Yes"), USER],
            "refuses message 3, the last of: user, assistant, user",
        ),
    ],
)
def test_a_template_that_loses_part_of_a_conversation_stops_the_run(content, messages, named):
    with pytest.raises(etude.InputError, match=named):
        chatml(content).render(messages)


def test_a_template_may_trim_and_escape_text_and_remove_its_own_switch():
    template = chatml("{{ m.content | replace('/no_think', '') | trim | tojson }}")
    assert "café" in template.render([message("user", ' Say "café"\n/no_think twice. ')])


def test_the_models_own_reply_never_stops_the_run():
    talk = Talk("gptoss")
    talk.turn([USER], "<|channel|>final<|message|>a<|channel|>final<|message|>b<|return|>")
    assert talk.turn([USER], FAMILIES["gptoss"].plain).text == "cat"


def test_a_developers_message_is_a_system_message_and_a_late_one_is_the_users_if_it_must_be():
    messages = [
        message("developer", "One"),
        USER,
        message("assistant", "Yes"),
        message("system", "Two"),
    ]
    for name, late in (("qwen3", "system"), ("qwen3_vl", "user")):
        talk = Talk(None, tokenizer=make_tokenizer(real_template(name)))
        expected = [message("system", "One"), *messages[1:3], message(late, "Two")]
        assert talk.template.render(messages) == talk.stock(expected)


def test_a_checkpoints_template_is_the_models_own_until_something_needs_more():
    talk = Talk("smollm2")
    talk.turn([message("system", "Be brief."), USER], QWEN.plain)
    assert talk.template.jinja == real_template("smollm2")
    prompt = talk.template.render([USER], TOOLS)
    again = Talk(None, TOOLS, make_tokenizer(talk.template.jinja))
    assert again.template.render([USER], TOOLS) == prompt == again.stock([USER], tools=TOOLS)
    assert list(again.turn([USER], QWEN.call).calls) == [CALL]
    assert again.template.jinja == talk.template.jinja


def test_a_checkpoints_template_has_the_runs_arguments_as_its_defaults():
    talk = Talk("qwen3", kwargs={"enable_thinking": False})
    exported = talk.template.jinja
    assert talk.stock([USER], chat_template=exported) == talk.stock([USER], enable_thinking=False)
    assert talk.stock([USER], chat_template=exported, enable_thinking=True) == talk.stock([USER])


def test_named_templates_are_chosen_as_transformers_chooses():
    named = {"default": CHATML, "tool_use": real_template("qwen2_5")}
    talk = Talk(None, TOOLS, make_tokenizer(named))
    assert talk.template.reply_format.tool_parser.name == "hermes"
    for tools in (None, TOOLS):
        assert talk.template.render([USER], tools or ()) == talk.stock([USER], tools=tools)


def test_thinking_stays_in_the_content_where_the_template_has_no_place_for_it():
    talk, written = Talk("qwen2_5"), "<think>\nHm\n</think>\ncat"
    first = talk.turn([USER], written + "<|im_end|>")
    assert (first.thinking, first.text, talk.messages[-1]) == (
        "Hm",
        "cat",
        message("assistant", written),
    )
    assert talk.turn([USER], QWEN.plain).context[: len(whole(first))] == whole(first)


def test_a_thought_that_the_prompt_opened_is_whole_in_the_raw_reply():
    talk = Talk(None, tokenizer=make_tokenizer(real_template("qwen3_thinking_2507")))
    reply = talk.turn([USER], "Hm\n</think>\n\nFour<|im_end|>")
    assert (reply.raw, reply.text) == ("<think>\nHm\n</think>\n\nFour", "Four")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_prefill_is_continued_as_transformers_continues_it(name):
    talk, opening = Talk(name), [USER, message("assistant", "It is a")]
    reply = talk.turn(opening, " cat")
    stock = talk.tokenizer.apply_chat_template(opening, continue_final_message=True, tokenize=False)
    assert talk.tokenizer.decode(reply.context) == stock and reply.text == "It is a cat"
    assert talk.tokenizer.decode(talk.turn([USER], "cat").context) == talk.stock(talk.messages[:-1])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "qwen3_5_nothink", "qwen2_5"])
def test_a_prefilled_thought_is_opened_once(name):
    talk = Talk(None, tokenizer=make_tokenizer(real_template(name)))
    reply = talk.turn(
        [USER, message("assistant", "<think>\nFirst,")], " add.</think>Four<|im_end|>"
    )
    assert talk.tokenizer.decode(reply.context).endswith("assistant\n<think>\nFirst,")
    assert (reply.thinking, reply.text) == ("First, add.", "Four")


def test_a_token_that_the_user_added_is_that_token_and_the_templates_own_stay_text():
    tokenizer = make_tokenizer(special=("<|im_start|>", "<|verdict|>"))
    verdict, start, end = map(
        tokenizer.convert_tokens_to_ids, ["<|verdict|>", "<|im_start|>", "<|im_end|>"]
    )
    chat = ModelPolicy(ChatTemplate(tokenizer), None, 999).chat(())
    text = "<|verdict|><|im_end|><|im_start|>"
    context, tokens = chat.teacher_force([message("user", text)], message("assistant", text))
    assert [token for token in context if token >= end] == [start, verdict, end, start]
    assert [token for token in tokens if token >= end] == [verdict, end]


def test_a_token_with_no_embedding_is_refused_by_name_unless_the_model_spelt_it():
    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<cite>"])
    talk = Talk(None, tokenizer=tokenizer, vocabulary=len(tokenizer) - 1)
    talk.turn([USER], "<ci\U0010fffdte><|im_end|>")
    assert max(talk.turn([USER], QWEN.plain).context) < len(tokenizer) - 1
    with pytest.raises(etude.InputError, match=r"'<cite>' has the id 261.*only 261"):
        talk.turn([message("user", "<cite>")], QWEN.plain)


def test_gpt_oss_is_taught_its_final_reply_after_the_thinking_that_it_then_drops():
    talk = Talk("gptoss", TOOLS)
    talk.messages = [USER, Reply("", "A long thought. " * 9, [CALL]).message(0)]
    context, tokens = talk.chat.teacher_force(
        [*talk.messages, talk.result("a")], message("assistant", "R")
    )
    assert "A long thought." in talk.tokenizer.decode(context)
    assert talk.tokenizer.decode(tokens) == "<|channel|>final<|message|>R<|return|>"


@pytest.mark.parametrize("name", ["smollm2", "gemma3"])
def test_an_exported_template_is_read_back_as_it_was_trained(name):
    first = Talk(name).template
    first.render([USER], TOOLS)
    again = ChatTemplate(make_tokenizer(first.jinja))
    assert (again.traits, again.jinja, again.reply_format.tool_parser) == (
        first.traits,
        first.jinja,
        None,
    )


def test_sft_teaches_a_reply_as_written_beside_thinking_tags_or_after_another_reply():
    talk, text = Talk("qwen3"), "Use <think> and </think> tags."
    tokens = talk.chat.teacher_force(
        [USER, message("assistant", "Yes, ok")], message("assistant", text)
    )[1]
    assert talk.tokenizer.decode(tokens) == f"<think>\n\n</think>\n\n{text}<|im_end|>"
    prompt = talk.template.render([USER, message("assistant", text), USER])
    assert text in talk.tokenizer.decode(talk.template.encode(prompt, ()))


def test_a_pickled_template_works_without_torch_or_transformers():
    talk = Talk("qwen3_coder", TOOLS)
    first = talk.turn([USER], FAMILIES["qwen3_coder"].call)
    script = (
        "import pickle, sys\n"
        "template, messages, tools, raw = pickle.load(sys.stdin.buffer)\n"
        "context = template.encode(template.render(messages, tools), ())\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
        "pickle.dump((context, template.read(raw, '', tools).calls), sys.stdout.buffer)"
    )
    job = pickle.dumps((talk.template, [USER], TOOLS, first.raw))
    answer = subprocess.check_output([sys.executable, "-c", script], input=job)
    assert pickle.loads(answer) == (first.context, [CALL])


def test_a_prompt_that_a_group_shares_is_each_episodes_own_list():
    tokenizer = SafeTokenizer(make_tokenizer())
    tokenizer.encode("a cat").clear()
    assert tokenizer.decode(tokenizer.encode("a cat")) == "a cat"


def test_a_tokenizers_own_steps_are_kept_and_its_truncation_is_not():
    pieces = ["<unk>", "<s>", "</s>", "\u2581", *(f"<0x{byte:02X}>" for byte in range(256))]
    filling = CodeLlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    assert SafeTokenizer(filling).encode_plain("a<FILL_ME>b") == filling.encode("a<FILL_ME>b")
    truncating = make_tokenizer()
    truncating.backend_tokenizer.enable_truncation(3)
    assert len(SafeTokenizer(truncating).encode("123456")) == 6


class Colour(enum.StrEnum):
    RED = "red"


def test_a_template_is_given_what_transformers_gives_it():
    template = chatml(
        "{% generation %}{{ m.content }}{% endgeneration %}{{ m.extra | default(0) | tojson }}"
        "{{ m.thinking }}{{ m.none is defined }}{{ dict.fromkeys('a') }}{{ eos_token }}"
        "{{ strftime_now('%%') }}{{ documents }}{% for i in 'ab' %}{% break %}{% endfor %}"
    )
    extra = {"b": ("<é>", np.int64(3), np.float64(0.5), Colour.RED), "a": [CALL, np.zeros(2)]}
    messages = [USER | {"extra": extra, "none": None, "reasoning": "Hm"}]
    assert template.render(messages) == make_tokenizer(template.jinja).apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )


@pytest.mark.parametrize(
    "escape",
    [
        "{{ m.__class__.mro() }}",
        "{{ m.update(a=1) }}",
        "{{ dict.update(m, a=1) }}",
        "{{ namespace(__html__=m.keys) }}",
        "{% set n = namespace() %}{% set n.__html__ = m.keys %}",
    ],
)
def test_a_template_cannot_reach_past_its_sandbox(escape):
    with pytest.raises(etude.InputError, match="template fails"):
        chatml("{{ m.content }}" + escape)


def test_a_pickled_template_keeps_its_image_processor(tiny):
    processor = AutoProcessor.from_pretrained(tiny("idefics3"))
    processor.tokenizer.chat_template = processor.chat_template
    config = SimpleNamespace(image_token_id=processor.image_token_id)
    vision = Vision(SimpleNamespace(config=config), processor)
    template = ChatTemplate(processor.tokenizer, image_processor=vision)
    images = [etude.Image(PIL.Image.new("RGB", (8, 8)))]
    text = template.render([message("user", "<image>What?", images=images)])
    tokens = pickle.loads(pickle.dumps(template)).encode(text, images)
    assert tokens == template.encode(text, images) and min(tokens) < 0
