"""A function's typed parameters as a pydantic model, for `[env]` keys and for tools."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import NoneType
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, create_model

from etude.core.paths import expanded


class Located(str):
    """Text from a recipe. If the environment takes it as a Path, it is relative to `folder`."""

    folder: Path


def located(text: str, folder: Path) -> Located:
    marked = Located(text)
    marked.folder = folder.absolute()
    return marked


def is_none(value: Any) -> bool:
    """Whether a value is a word that unsets a key, since TOML has no null."""
    return isinstance(value, str) and value in ("none", "null", "None")


def arguments_of(model: type[BaseModel], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Every parameter's checked value, with paths made absolute. Raises ValidationError."""
    fields = model.model_fields
    optional = {field.alias for field in fields.values() if NoneType in get_args(field.annotation)}
    settings = {k: None if k in optional and is_none(v) else v for k, v in settings.items()}
    values = {str(fields[name].alias): value for name, value in model.model_validate(settings)}
    for name, value in values.items():
        if isinstance(value, Path) and name in settings:
            folder = settings[name].folder if isinstance(settings[name], Located) else ""
            values[name] = Path(os.path.abspath(folder / expanded(value)))
    return values


def parameters_model(
    function: Callable[..., Any], skip: int = 0, leave_out: Collection[str] = ()
) -> type[BaseModel]:
    """A model of all parameters but the first `skip`. A field's alias is the parameter's name."""
    fields: dict[str, Any] = {}
    for i, parameter in enumerate(parameters_of(function)[skip:]):
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if variadic or parameter.name in leave_out:
            continue
        typed = parameter.annotation is not parameter.empty
        kind = parameter.annotation if typed and not isinstance(parameter.annotation, str) else Any
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under its own name, a parameter called `schema` or `copy` would clash with pydantic's.
        fields[f"field{i}"] = (kind, Field(default, alias=parameter.name))
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return create_model("Parameters", __config__=config, **fields)


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """One of Etude's own classes that takes `**settings` also has its base's parameters, first."""
    try:
        own = inspect.signature(function, eval_str=True).parameters
    except NameError:  # a type that is imported only for type checkers
        own = inspect.signature(function).parameters
    passes_on = "settings" in own and own["settings"].kind is inspect.Parameter.VAR_KEYWORD
    if passes_on and isinstance(function, type):
        owner, *bases = (cls for cls in function.__mro__ if "__init__" in vars(cls))
        if owner.__module__.startswith("etude.") and bases:
            named = [p for p in own.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            return [*(p for p in parameters_of(bases[0]) if p.name not in own), *named]
    return list(own.values())
