"""A reply that a real template writes must be one that the sampler's grammar allows."""

import pytest

from etude.chat.markup import with_markup
from etude.chat.prefill import teacher_force
from etude.core.engines import SamplingParams
from etude.core.formats import FormatFailed, OutputFormat
from etude.core.policy import Reply, ToolCall, tool_schema
from etude.sampler.guide import Grammars
from tests.chat.test_real_templates import USER, every_kind, template_of

pytestmark = pytest.mark.xdist_group("real_templates")

TOOLS = [tool_schema("add", "Adds.", {"properties": {"a": {"type": "integer"}}})]
UNKNOWN_MARKUP = ("inkling", "muse")
UNTAGGED_CALLS = ("llama3_", "deepseekv4")


@every_kind
def test_answers_thoughts_and_calls_fit_as_the_template_writes_them(name):
    template = template_of(name)
    tokenizer = template.tokenizer
    grammars = Grammars(tokenizer.to_json, 512, tokenizer.decode)
    answer = OutputFormat.of(choice=["Yes"])
    sampling = SamplingParams(stop_ids=template.stop_ids, format=answer)

    def fits(reply, tools=()):
        prompt, tokens = teacher_force(template, [USER], reply.message(0), tools)
        marked = with_markup(template, sampling, prompt, "", bool(tools))
        text = tokenizer.decode(tokens[:-1]).rstrip()
        if text.lstrip().startswith(("Yes", "<tool_call>")):  # only a thought may follow a blank
            text = text.lstrip()
        return grammars.is_complete(marked, tokenizer.encode(text))

    if name.startswith(UNKNOWN_MARKUP):
        with pytest.raises(FormatFailed, match="marks its thoughts"):
            fits(Reply("Yes"))
        budgeted = SamplingParams(thinking_budget=1)
        assert with_markup(template, budgeted, "", "", False) == SamplingParams()
        return
    assert fits(Reply("Yes")) and not fits(Reply("No"))
    if not template.traits.inlines_thinking:
        assert fits(Reply("Yes", "Hm")) and not fits(Reply("No", "Hm"))
    call = Reply("", calls=[ToolCall("add", {"a": 1})])
    if name.startswith(UNTAGGED_CALLS) and template.reply_format.tool_parser:
        with pytest.raises(FormatFailed, match="both tools and an output format"):
            fits(call, TOOLS)
    else:
        assert fits(call, TOOLS)
