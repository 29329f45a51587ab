"""Typed Python functions as tools: their schemas, and the checking of a model's arguments."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

from pydantic import BaseModel, PydanticUserError, ValidationError

from etude.chat.tool_arguments import Schema, inline_references, with_types
from etude.core.env import Env, Tools
from etude.core.errors import InputError
from etude.core.policy import Tool, ToolCall, ToolSchema, tool_schema
from etude.core.task import Message, Task, is_picture
from etude.data.messages import as_messages
from etude.system.signatures import parameters_model

SECTION = re.compile(r"^\s*(Args|Arguments|Parameters|Returns|Raises|Examples?):\s*$", re.M)


class BadCall(Exception):
    """A model's mistake in a tool call. The message is what the model is told."""


class Toolbox:
    """One role's tools: `functions` that it can call, or schemas that it is `only_shown`."""

    def __init__(self, functions: Tools, only_shown: Sequence[ToolSchema] = ()) -> None:
        self._tools: dict[str, tuple[Callable[..., Any], type[BaseModel] | None, Schema]] = {}
        self.schemas: list[ToolSchema] = list(only_shown)
        self.runs = not only_shown
        for function in functions:
            if isinstance(function, Tool):
                schema = tool_schema(function.name, function.description, function.parameters)
                function, arguments = function.run, None
            else:
                # Bound methods of one class share a description, which takes a millisecond to make.
                bound = inspect.ismethod(function)
                arguments, schema = _describe(getattr(function, "__func__", function), bound)
            name = schema["function"]["name"]
            if name in self._tools:
                raise InputError(f"Two tools are called {name!r}. Rename one.")
            self._tools[name] = function, arguments, schema["function"]["parameters"]
            self.schemas.append(schema)

    def bind(self, call: ToolCall) -> Callable[[], Any]:
        """The function with its checked arguments, ready to run."""
        if call.error:
            raise BadCall(call.error)
        if call.name not in self._tools:
            raise BadCall(
                f"there is no tool {call.name!r}. The tools are: {', '.join(self._tools)}"
            )
        function, arguments, schema = self._tools[call.name]
        try:
            typed = with_types(call.arguments, schema, schema)
        except ValueError as error:
            raise BadCall(f"wrong arguments for {call.name}. {error}") from None
        if arguments is None:
            return partial(function, typed)
        try:
            checked = arguments.model_validate(typed)
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise BadCall(f"wrong arguments for {call.name}. {'; '.join(faults)}") from None
        fields = arguments.model_fields
        return partial(function, **{str(fields[name].alias): value for name, value in checked})


def toolboxes(
    offered: Tools | Mapping[str, Tools], env_class: type[Env], task: Task
) -> dict[str, Toolbox]:
    """Each role's tools."""
    roles = env_class.roles
    if env_class._shows_task_tools and not offered and not _lists_its_tools(task):
        return dict.fromkeys(roles, Toolbox((), task.tools))
    if not isinstance(offered, Mapping):
        return dict.fromkeys(roles, Toolbox(offered))
    if unknown := [role for role in offered if role not in roles]:
        raise InputError(f"tools names the role {unknown[0]!r}, which is not in `roles`.")
    return {role: Toolbox(offered.get(role, ())) for role in roles}


def _lists_its_tools(task: Task) -> bool:
    """Whether the system prompt has the schemas, as in data with a call format of its own."""
    system = "".join(m["content"] for m in task.messages if m["role"] == "system")
    functions = [tool["function"] for tool in task.tools]
    return all(
        re.search(rf"\b{re.escape(function['name'])}\b", system)
        and (function["description"] or '"parameters"') in system
        and all(key in system for key in function["parameters"].get("properties") or ())
        for function in functions
    )


def result_message(result: Any) -> Message:
    """A tool's result as a message. An image, or a list with one, is shown; the rest is text."""
    items = result if isinstance(result, list | tuple) else [result]
    if any(map(is_picture, items)):
        content = [item if is_picture(item) else _as_text(item) for item in items]
        return as_messages({"role": "tool", "content": content})[0]
    return {"role": "tool", "content": _as_text(result)}


def _as_text(result: Any) -> str:
    if isinstance(result, dict | list | tuple):
        return json.dumps(result, ensure_ascii=False, default=_unknown, skipkeys=True)
    return str(result)


def _unknown(value: Any) -> str:
    if is_picture(value):
        raise InputError("A tool's result holds an image. Return it alone, or in a flat list.")
    return str(value)


@lru_cache(maxsize=256)
def _describe(function: Callable[..., Any], bound: bool) -> tuple[type[BaseModel], ToolSchema]:
    """A function's parameters as a pydantic model, and its schema from its docstring."""
    name = getattr(function, "__name__", "")
    if not name.isidentifier():
        raise InputError(f"A tool must be a function with a name, not {function!r}.")
    try:
        arguments = parameters_model(function, skip=int(bound))
        parameters = arguments.model_json_schema()
    except PydanticUserError as error:
        raise InputError(f"The tool {name} has a parameter with no JSON form: {error}") from error
    description, *sections = SECTION.split(inspect.getdoc(function) or "")
    listed = dict(zip(sections[::2], sections[1::2], strict=True))
    notes = listed.get("Args") or listed.get("Arguments") or listed.get("Parameters") or ""
    del parameters["title"], parameters["additionalProperties"]
    if "$defs" in parameters:  # many templates do not follow references
        inlined = inline_references(parameters["properties"], parameters)
        parameters["properties"] = inlined
        if '"$ref"' not in json.dumps(inlined):
            del parameters["$defs"]
    for key, schema in parameters["properties"].items():
        schema.pop("title", None)
        if note := re.search(rf"^( *){key}(?: \(.*?\))?:(.*(?:\n\1 +.*)*)", notes, re.M):
            schema["description"] = " ".join(note[2].split())
    return arguments, {
        "type": "function",
        "function": {"name": name, "description": description.strip(), "parameters": parameters},
    }
