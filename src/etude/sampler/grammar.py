"""Writing an output format as a grammar for llguidance.

A grammar covers a whole reply: any thought, and then the answer or a tool call. A token is allowed
wherever the text can still become such a reply, however the tokenizer would have split that text.
Nothing here imports torch.
"""

import json
import re
from collections.abc import Collection
from itertools import groupby

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, regex_to_lark

from etude.core.formats import OutputFormat, ReplyMarkup, Tag

LIMITS = LLParserLimits(verbose_errors=False)
HEADER = '%llguidance {"no_forcing": true}'
"""Looking ahead for text that must follow is the one piece of work that the limits do not bound."""
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""Where blanks are free, a model can write them until it runs out of tokens."""
ANY_TEXT = "/(?s:.*)/"


def compile_grammar(
    tokenizer: LLTokenizer, output_format: OutputFormat, markup: ReplyMarkup
) -> LLMatcher:
    """A matcher at the start of a reply. Raises ValueError if there can be none."""
    source = reply_grammar(tokenizer, output_format, markup)
    if re.search("[\ud800-\udfff]", source):
        raise ValueError("it holds half of a surrogate pair")
    matcher = LLMatcher(tokenizer, source, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # which finds a format that nothing fits
    if matcher.is_error():
        raise ValueError(explain(matcher))
    if warnings := matcher.get_grammar_warnings():  # a part of it would be ignored
        raise ValueError(warnings[0][:300])
    return matcher


def explain(matcher: LLMatcher) -> str:
    """A matcher's error on one line, without the grammar's text, which the user never wrote."""
    error = matcher.get_error().replace("<non-verbose/>", "")
    if error.startswith("NoExtension"):
        return "no text fits it"
    if re.search(r"too many|max is \d|fuel|TooComplex", error):
        return "it is too complex. Give it fewer alternatives, optional parts or counted repeats"
    if found := re.search(r"^error: (.*)", error, re.M):
        return f"a regex cannot be used: {found[1]:.300}"
    return re.sub(r"^at \d+\(\d+\): ", "", error.strip().splitlines()[0])[:300]


def reply_grammar(
    tokenizer: LLTokenizer,
    output_format: OutputFormat,
    markup: ReplyMarkup,
    stop_ids: Collection[int] = (),
    in_thought: bool = False,
) -> str:
    """The grammar's text. The last two are for a server, which compiles it in its own way.

    Its tokenizer knows only one of the `stop_ids`, and it cannot be shown the start of a reply.
    """

    def spelled(tag: Tag) -> list[str]:
        """A special token is matched by its id, and any other text by its characters."""
        symbols = []
        for is_special, run in groupby(tag.tokens, tokenizer.is_special_token):
            if is_special:
                symbols += [f"<[{token}]>" for token in run]
            else:
                symbols.append(_literal(tokenizer.decode_str(list(run))))
        return symbols

    endings = [[*spelled(markup.answer), "answer"]]
    if stop_ids:
        endings[0].append(f"<[{','.join(map(str, sorted(stop_ids)))}]>")
    endings += [[*spelled(call), "<[*]>*"] for call in markup.calls]
    rules = [f"answer: {_answer_rule(output_format)}"]
    start = f"({' | '.join(map(' '.join, endings))})"
    if markup.opening.tokens:
        first, *rest = spelled(markup.closing)
        if tokenizer.is_special_token(markup.closing.tokens[0]):
            # Spelled out in plain tokens, the tag would end the thought for whoever reads the text.
            plain = _literal(tokenizer.decode_str([markup.closing.tokens[0]]))
            rules += [
                f"thought: TEXT {first}",
                f"TEXT: {ANY_TEXT} & ~({ANY_TEXT} {plain} {ANY_TEXT})",
            ]
        else:
            rules.append(f"thought[lazy]: {ANY_TEXT} {first}")
        blanks = "" if markup.resuming.tokens else r"/\n{1,2}/?"
        opening = " ".join([blanks if markup.blanks_first else "", *spelled(markup.opening)])
        thought = " ".join(["thought", *rest, *spelled(markup.resuming), blanks])
        start = f"{thought} {start}" if in_thought else f"({opening} {thought})? {start}"
    return "\n".join([HEADER, f"start: {start}", *rules])


def _answer_rule(output_format: OutputFormat) -> str:
    if output_format.kind == "regex":
        return f"/{regex_to_lark(output_format.text, 'd')}/"
    value = json.loads(output_format.text)
    if output_format.kind == "choice":
        return "CHOICE\nCHOICE: " + " | ".join(map(_literal, value))
    options = value.get("x-guidance", {})
    if not isinstance(options, dict):
        raise ValueError("x-guidance must be an object")
    return "%json " + json.dumps(value | {"x-guidance": JSON_LAYOUT | options})


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")
