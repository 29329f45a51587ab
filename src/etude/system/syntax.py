"""Parsing Python from any thread."""

import ast
import gc
import threading
import warnings
from typing import Any, Literal

_PARSING = threading.Lock()


def parse_python(source: str, mode: Literal["exec", "eval"] = "exec") -> Any:
    """`ast.parse`, without its warnings.

    Python 3.11 counts the depth of all threads' parses as one, and raises SystemError if another
    thread parses meanwhile. Only a finaliser can let one in, so none is run.
    """
    with _PARSING, warnings.catch_warnings(action="ignore"):
        collecting = gc.isenabled()
        gc.disable()
        try:
            return ast.parse(source, mode=mode)
        finally:
            if collecting:
                gc.enable()
