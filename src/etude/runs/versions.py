"""Whether a resumed run is scored by the same code as before, and what follows if it is not."""

import json
import logging
import re
from collections.abc import Collection, Mapping
from typing import Any

from etude.core.errors import InputError
from etude.runs.folder import CHANGES, RunFolder

log = logging.getLogger(__name__)

HASH = re.compile(r"\b[0-9a-f]{16}(?:-[0-9a-f]{16})?\b")
"""A file's hash. A training script also has one of the part that bears on its rewards."""


def same(old: Any, new: Any, ignored: Collection[str | None] = ()) -> bool:
    """Whether two versions mean the same code, apart from the hashes in `ignored`."""
    before, after = json.dumps(old, sort_keys=True), json.dumps(new, sort_keys=True)
    if HASH.sub("#", before) != HASH.sub("#", after):
        return False
    return all(
        new_hash in ignored or set(old_hash.split("-")) & set(new_hash.split("-"))
        for old_hash, new_hash in zip(HASH.findall(before), HASH.findall(after), strict=True)
    )


def check_code(
    folder: RunFolder,
    versions: Mapping[str, Any],
    finished: bool,
    built_in: Collection[str | None] = (),
) -> None:
    """Refuse changed code that would train nothing, unless only Etude's own has changed."""
    about = folder.about()
    for name, version in versions.items():
        if same(about[name], version):
            continue
        change = f"The {name}'s code has changed since this run last ran: from {about[name]} to "
        change += f"{version}."
        if not finished:
            log.warning("%s The best checkpoint is chosen from the steps that follow.", change)
        elif same(about[name], version, built_in):
            log.warning("%s", change)
        else:
            raise InputError(
                f"{change} {folder.path} has made all its steps, so the new code would train "
                "nothing. Choose another --out, or raise steps to go on with it. To use the run "
                "as it is, open it with `etude export` or Run(path)."
            )


def changes_on_resume(folder: RunFolder, facts: Mapping[str, Any], step: int) -> dict[str, Any]:
    """For run.json: the steps after which scores came to mean something else."""
    if not step:
        return {CHANGES: []}
    about = folder.about()
    steps = {min(change, step) for change in folder.changes()}
    scoring = ("environment", "algorithm", "reward_role")
    if not all(same(about.get(key), facts.get(key)) for key in scoring):
        steps.add(step)
    return {CHANGES: sorted(steps)}
