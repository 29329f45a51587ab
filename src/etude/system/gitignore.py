"""The files that a project's .gitignore files keep from being sent with its code."""

import os
from pathlib import Path

from pathspec import GitIgnoreSpec


class Ignored:
    """The rules in force under `root`: those in it, and those above it in its repository."""

    def __init__(self, root: Path) -> None:
        self._rules: dict[Path, GitIgnoreSpec] = {}
        above = [root, *root.parents]
        top = next((i for i, folder in enumerate(above) if (folder / ".git").exists()), 0)
        for folder in reversed(above[1 : top + 1]):
            self.read(folder)
            # The root was named, so a rule that would leave all of it out does not apply.
            if rules := self._rules.get(folder):
                inside = f"{root.relative_to(folder)}/"
                patterns = [p for p in rules.patterns if not (p.include and p.match_file(inside))]
                self._rules[folder] = GitIgnoreSpec(patterns)

    def read(self, folder: Path) -> None:
        """Take in a folder's own rules, before asking about what it holds."""
        if (file := folder / ".gitignore").is_file():
            lines = os.fsdecode(file.read_bytes()).removeprefix("\ufeff").splitlines()
            self._rules[folder] = GitIgnoreSpec.from_lines(lines)

    def __contains__(self, path: Path) -> bool:
        """The nearest .gitignore with a rule for the path decides."""
        ending = "/" if path.is_dir() else ""
        for folder in path.parents:
            if rules := self._rules.get(folder):
                found = rules.check_file(f"{path.relative_to(folder)}{ending}").include
                if found is not None:
                    return found
        return False
