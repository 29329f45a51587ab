"""A function's typed parameters as a pydantic model, for `[env]` keys and for tools."""

import inspect
from collections.abc import Callable
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, create_model


def parameters_model(function: Callable[..., Any], skip: int = 0) -> type[BaseModel]:
    """A model of all parameters but the first `skip`. A field's alias is the parameter's name."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # a type that is imported only for type checkers
        signature = inspect.signature(function)
    fields: dict[str, Any] = {}
    for i, parameter in enumerate(list(signature.parameters.values())[skip:]):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        typed = parameter.annotation is not parameter.empty
        kind = parameter.annotation if typed and not isinstance(parameter.annotation, str) else Any
        default = ... if parameter.default is parameter.empty else parameter.default
        # Under its own name, a parameter called `schema` or `copy` would clash with pydantic's.
        fields[f"field{i}"] = (kind, Field(default, alias=parameter.name))
    config = ConfigDict(extra="forbid", arbitrary_types_allowed=True, coerce_numbers_to_str=True)
    return create_model("Parameters", __config__=config, **fields)
