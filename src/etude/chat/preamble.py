"""Jinja that goes before a model's chat template, in training and in the exported model alike.

Whatever Etude changes about a conversation is changed here and not in Python, so that a stock
server which reads the exported template writes the prompts that the model was trained on.
"""

from collections.abc import Mapping
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from etude.chat.template_traits import Traits

BEGINNING, END = "{%- set etude = ", "{{- '' }}{#- The model's own template follows. #}{{- '' }}"


def adapting(traits: Traits, prompts_tools: bool, reads_parts: bool) -> str:
    """Gives a template only the roles that it knows, and tools in a form that it shows whole."""
    settings = asdict(traits) | {"prompts_tools": prompts_tools, "reads_parts": reads_parts}
    body = files("etude.chat").joinpath("preamble.jinja").read_text(encoding="utf-8")
    return f"{BEGINNING}{settings!r} %}}\n{body}{END}"


def without_adapting(source: str) -> tuple[str, bool]:
    """An exported template without what `adapting` put before it, and whether it had that."""
    before, found, rest = source.partition(BEGINNING)
    if not found or END not in rest:
        return source, False
    return before + rest.partition(END)[2], True


def with_defaults(kwargs: Mapping[str, Any]) -> str:
    """Makes `chat_template_kwargs` the template's defaults, which a request may still override."""
    return "".join(
        f"{{%- if {key} is not defined %}}{{%- set {key} = {value!r} %}}{{%- endif %}}{{{{- '' }}}}"
        for key, value in kwargs.items()
    )
