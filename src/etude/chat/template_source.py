"""A chat template's Jinja source: finding it, putting the preamble before it, and compiling it.

Whatever Etude changes about a conversation is changed in the preamble and not in Python, so that a
stock server which reads the exported template writes the prompts that the model was trained on.

The compiler gives a template what transformers' `apply_chat_template` does, at a fraction of the
cost and without importing it. A template is untrusted: it runs in Jinja's sandbox, on plain data.
"""

import json
from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from datetime import datetime
from functools import lru_cache
from importlib.resources import files
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
from pydantic import BaseModel

from etude.chat.template_traits import TRIAL_TOOL, Traits
from etude.core.errors import InputError
from etude.core.task import Message

BASE_TEMPLATE = (
    "{% for m in messages %}"
    "{% if not loop.first and m.role != 'assistant' %}{{ '\\n\\n' }}{% endif %}{{ m.content }}"
    "{% endfor %}"
)
"""For a model with no template: it continues the text, and a blank line comes before each input."""
PREAMBLE_START = "{%- set etude = "
PREAMBLE_END = "{{- '' }}{#- The model's own template follows. #}{{- '' }}"


def source_of(tokenizer: Any) -> str:
    """A tokenizer's template, though it may have none, or a second for conversations with tools."""
    if not tokenizer.chat_template:
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        return "{{ bos_token }}" + BASE_TEMPLATE if adds_bos else BASE_TEMPLATE
    try:
        plain: str = tokenizer.get_chat_template()
        with_tools: str = tokenizer.get_chat_template(tools=[TRIAL_TOOL])
    except ValueError as error:  # it has named templates, and none is the default
        raise InputError(f"{error} Set model.chat_template.") from error
    if plain == with_tools:
        return plain
    plain, with_tools = plain.removesuffix("\n"), with_tools.removesuffix("\n")
    return "{% if tools %}" + with_tools + "{% else %}" + plain + "{% endif %}"


def preamble(traits: Traits, prompts_tools: bool, reads_parts: bool) -> str:
    """Jinja that gives a template only the roles that it knows, and tools that it shows whole."""
    settings = asdict(traits) | {"prompts_tools": prompts_tools, "reads_parts": reads_parts}
    body = files("etude.chat").joinpath("preamble.jinja").read_text(encoding="utf-8")
    return f"{PREAMBLE_START}{settings!r} %}}\n{body}{PREAMBLE_END}"


def without_preamble(source: str) -> tuple[str, bool]:
    """An exported template without its preamble, and whether it had one."""
    before, found, rest = source.partition(PREAMBLE_START)
    if not found or PREAMBLE_END not in rest:
        return source, False
    return before + rest.partition(PREAMBLE_END)[2], True


def defaults(kwargs: Mapping[str, Any]) -> str:
    """Jinja that makes `chat_template_kwargs` the defaults, which a request may still override."""
    return "".join(
        f"{{%- if {key} is not defined %}}{{%- set {key} = {value!r} %}}{{%- endif %}}{{{{- '' }}}}"
        for key, value in kwargs.items()
    )


@lru_cache(maxsize=128)
def compiled(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_refuse,
        strftime_now=lambda format: datetime.now().strftime(format),
        dict=_DictFactory(),
        namespace=_PublicNamespace,
    )
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # each render copies them, and a ChainMap is slow
    return template


def plain_message(message: Message) -> Message:
    """A message as plain data, with no nulls, and with its thinking under both usual names."""
    plain = {key: value for key, value in plain_data(message).items() if value is not None}
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in plain:
            return {"thinking": plain[key]} | plain | {"reasoning_content": plain[key]}
    return plain


def plain_data(value: Any) -> Any:
    """A copy in built-in types alone. The sandbox would let a template call an object's methods."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {plain_data(key): plain_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [plain_data(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, str | int | float):  # a subclass, such as an enum
        return json.loads(json.dumps(value))
    if isinstance(value, BaseModel):
        return plain_data(value.model_dump())
    if is_dataclass(value) and not isinstance(value, type):
        return plain_data(asdict(value))
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == ():
        return plain_data(value.tolist())
    return f"<{type(value).__name__}>"


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for other trainers. Here it does nothing."""

    tags = {"generation"}

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


class _DictFactory:
    """A template's `dict`. Through the class itself it could call methods that change a dict."""

    __call__: Any = staticmethod(dict)
    fromkeys = staticmethod(dict.fromkeys)


class _PublicNamespace(jinja2.utils.Namespace):
    """A template's `namespace`. An attribute such as `__html__` would be called unchecked."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.exceptions.SecurityError(
                f"a namespace may not have the attribute {name!r}"
            )
        jinja2.utils.Namespace.__setitem__(self, name, value)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """The `tojson` filter. Jinja's own escapes HTML and sorts keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
