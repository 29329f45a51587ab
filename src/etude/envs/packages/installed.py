"""The environments that installed packages declare, as entry points."""

import sys
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from etude.core.errors import InputError, describe

GROUP = "etude.environments"


@dataclass(frozen=True)
class Installed:
    """An environment's entry point in an installed package."""

    entry: EntryPoint

    @property
    def package(self) -> str:
        return self.entry.dist.name if self.entry.dist else self.entry.module

    @property
    def version(self) -> str:
        return f"{self.package} {self.entry.dist.version if self.entry.dist else ''}".strip()

    def load(self) -> Any:
        try:
            return self.entry.load()
        except (Exception, SystemExit) as error:
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            remedy = (
                f"Install what provides {missing}, and add it to the package's dependencies"
                if missing and missing.partition(".")[0] != self.entry.module.partition(".")[0]
                else f"Mend {self.entry.value}, or install another version"
            )
            raise InputError(
                f"The environment {self.entry.name} ({self.version}) fails to import: "
                f"{describe(error).rstrip('.')}. {remedy}."
            ) from error

    def recipe(self) -> Path | None:
        """The package's recipe: `NAME.toml`, or else `recipe.toml`, beside its module."""
        self.load()
        folder = Path(sys.modules[self.entry.module].__file__ or "").parent
        paths = (folder / name for name in (f"{self.entry.name}.toml", "recipe.toml"))
        return next((path for path in paths if path.is_file()), None)


def installed() -> list[Installed]:
    return [Installed(entry) for entry in sorted(entry_points(group=GROUP), key=lambda e: e.name)]


def find_installed(name: str) -> Installed | None:
    found = [p for p in installed() if p.entry.name == name]
    if len(found) > 1:
        raise InputError(
            f"{' and '.join(p.version for p in found)} each have an environment {name!r}. "
            f"Uninstall one, or name it in full, as in {found[0].entry.value}."
        )
    return found[0] if found else None
