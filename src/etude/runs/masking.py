"""Hiding the secrets in a recipe, wherever it is shown or sent."""

import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
NAME = r"(?:key|token|secret|passw(?:or)?d|passphrase|credential|authorization|auth|cookie|pwd)"
SECRET_NAME = re.compile(rf"{NAME}$|(?:secrets?|passwords?|credentials|api_?keys)(?![a-z])", re.I)
URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+(?=@)")
ASSIGNED = re.compile(rf"((?:{NAME}|[?&]sig|signature)=)[^\s&;'\"]+", re.I)
"""A secret that is assigned in a URL's query, a command line or a connection string."""


def masked(value: Any, name: str = "") -> Any:
    """A setting, or a table of them, with each secret replaced. `name` is the setting's key."""
    # A key such as `api_key_env` names a variable, and does not hold its value.
    is_secret = bool(SECRET_NAME.search(name)) and not name.endswith("_env")
    if isinstance(value, Mapping):
        return {key: masked(item, name if is_secret else str(key)) for key, item in value.items()}
    if isinstance(value, list):
        flags = [item if str(item).startswith("--") and "=" not in item else "" for item in value]
        return [
            masked(item, name if is_secret else flag)
            for item, flag in zip(value, ["", *flags], strict=False)
        ]
    if is_secret and value and not isinstance(value, bool):
        return MASK
    if isinstance(value, str):
        return ASSIGNED.sub(rf"\1{MASK}", URL_PASSWORD.sub(rf"\1{MASK}", value))
    return value
