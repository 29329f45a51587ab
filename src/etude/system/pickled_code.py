"""Pickling a value for another process, with the user's own modules that it comes from."""

import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from etude.core.errors import PACKAGE, InputError, describe
from etude.system import user_code

LIBRARIES = (PACKAGE, sysconfig.get_path("stdlib"))


@dataclass(frozen=True)
class PickledCode:
    payload: bytes
    modules: list[tuple[str, Path, Path]]
    """Each module's name, its file, and the folder that it is imported from."""

    @classmethod
    def of(cls, value: Any, what: str) -> "PickledCode":
        """`what` names the value in an error."""
        try:
            payload: bytes = cloudpickle.dumps(value)
        except Exception as error:  # each type that cannot be pickled has an error of its own
            raise InputError(
                f"{what} cannot be sent to a worker ({describe(error)}). Put it in a file, and "
                "name it as file.py:Name."
            ) from error
        modules = []
        for name, module in list(sys.modules.items()):
            file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            if not isinstance(file, str) or file.startswith(LIBRARIES) or "-packages" in file:
                continue
            path = Path(file).resolve()
            if name.encode() in payload and path.is_file():
                package = path.parent if path.name == "__init__.py" else path
                modules.append((name, path, package.parents[name.count(".")]))
        return cls(payload, modules)

    def load(self, pull: Callable[..., Path] = lambda path, code=False: path) -> Any:
        """On another machine, `pull` copies a file or a folder of code, and returns the copy."""
        for name, file, folder in self.modules:
            local_folder = pull(folder, code=True)
            if str(local_folder) not in sys.path:
                sys.path.append(str(local_folder))
            pull(file)  # even if git ignores it
            if name.startswith(user_code.PREFIX) and name not in sys.modules:
                user_code.import_file(local_folder / file.relative_to(folder), name)
        try:
            return cloudpickle.loads(self.payload)
        except ImportError as error:
            raise InputError(
                f"A worker lacks what your code imports: {error}. Install it on every node."
            ) from error
