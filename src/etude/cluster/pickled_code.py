"""A value for a worker, with the user's own modules that it comes from."""

import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from etude.cluster.file_sync import FileSync
from etude.core.errors import PACKAGE, InputError, describe
from etude.system import user_code

LIBRARIES = (PACKAGE, sysconfig.get_path("stdlib"))


@dataclass(frozen=True)
class PickledCode:
    payload: bytes
    modules: list[tuple[str, Path, Path]]
    """Each one's name, its file, and the folder that it is imported from."""

    @classmethod
    def of(cls, value: Any, what: str) -> "PickledCode":
        from ray import cloudpickle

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
            own = (
                isinstance(file, str) and not file.startswith(LIBRARIES) and "-packages" not in file
            )
            if own and name.encode() in payload and (path := Path(str(file)).resolve()).is_file():
                depth = name.count(".") + (path.name == "__init__.py")
                modules.append((name, path, path.parents[depth]))
        return cls(payload, modules)

    def open(self, files: FileSync) -> Any:
        from ray import cloudpickle

        for name, file, folder in self.modules:
            if str(here := files.pull(folder, code=True)) not in sys.path:
                sys.path.append(str(here))
            files.pull(file)  # even if git ignores it
            if name.startswith(user_code.PREFIX) and name not in sys.modules:
                user_code.import_file(here / file.relative_to(folder), name)
        try:
            return cloudpickle.loads(self.payload)
        except ImportError as error:
            raise InputError(
                f"A worker lacks what your code imports: {error}. Install it on every node."
            ) from error
