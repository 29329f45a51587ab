"""One row in SWE-bench's shape, and the files of its repository before the fix."""

import io
import os
import re
import shutil
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from etude.core.task import Task
from etude.data.cells import find, listed, nested
from etude.envs.swe.runner import UNITTEST_NAME

GIT_SECONDS = 300
PROGRESS = re.compile(r"\[ *\d+%\]")
"""SWE-bench has taken pytest's progress for the name of a test, in a few rows."""
BUILT = ("*.so", "*version.py")
"""What building a project leaves beside its source, and its tests then need."""


@dataclass(frozen=True)
class Instance:
    """A repository, its gold patch, and the tests that a repair must fix or keep passing."""

    name: str
    source: tuple[Path, str] | Mapping[str, str]
    """A checkout and a commit, or the files themselves."""
    patch: str
    test_patch: str
    must_fix: list[str]
    must_keep: list[str]
    system: Path | None

    @classmethod
    def of(cls, task: Task, repos: Path | None, systems: Path | None) -> "Instance":
        row, repo = task.row, str(find(task.row, ["repo"]) or "")
        source = nested(find(row, ["files"]))
        if not source:
            checkout = _folder(repos, repo, ".git") or (
                repos if repos and (repos / ".git").exists() else None
            )
            if checkout is None:
                raise ValueError(
                    f"task {task.id} needs a checkout of {repo!r}. Set env.repos to it, or to a "
                    "folder that holds it as OWNER/NAME, OWNER__NAME or NAME"
                )
            source = checkout, str(find(row, ["base_commit"]) or "HEAD")
        system = _folder(systems, str(task.id)) or _folder(systems, repo)
        if systems and not system:
            raise ValueError(f"env.systems has no folder for task {task.id}, or for {repo!r}")
        tests = tests_in(task, f"task {task.id}")
        return cls(
            str(task.id),
            source,
            task.answer or "",
            patch_in(task, "test_patch"),
            tests["FAIL_TO_PASS"],
            [test for test in tests["PASS_TO_PASS"] if not PROGRESS.fullmatch(test)],
            system,
        )

    @property
    def key(self) -> str:
        return repr(self.source)

    @property
    def uses_unittest(self) -> bool:
        """Whether tests have unittest's names: `test_x (module.Class)`, or a docstring."""
        tests = self.must_fix + self.must_keep
        is_node = (re.match(r"\S+\.\w+::", test) for test in tests)
        return not any(is_node) and any(
            UNITTEST_NAME.fullmatch(t) or " " in t.partition("[")[0] for t in tests
        )

    def check(self) -> None:
        if isinstance(self.source, tuple):
            self._git("cat-file", "-e", "--end-of-options", f"{self.source[1]}^{{commit}}")

    def archive(self) -> bytes:
        """The repository as a tar file. `git archive` would drop files marked export-ignore."""
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w") as tar, tempfile.TemporaryDirectory() as scratch:
            if isinstance(self.source, tuple):
                index = {"GIT_INDEX_FILE": f"{scratch}/index"}
                self._git("read-tree", "--end-of-options", self.source[1], **index)
                self._git("checkout-index", "--all", f"--prefix={scratch}/files/", **index)
                self._copy_built(self.source[0], Path(scratch, "files"))
                for entry in Path(scratch, "files").iterdir():
                    tar.add(entry, entry.name)
            else:
                for name, text in self.source.items():
                    member, data = tarfile.TarInfo(name), text.encode()
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
        return file.getvalue()

    def _copy_built(self, checkout: Path, export: Path) -> None:
        ignored = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--", *BUILT)
        for name in filter(None, self._git(*ignored).split("\0")):
            target = export / name
            is_inside = target.parent.is_dir() and export.resolve() in target.resolve().parents
            if is_inside and not target.exists():
                shutil.copy(checkout / name, target, follow_symlinks=False)

    def _git(self, *arguments: str, **environment: str) -> str:
        assert isinstance(self.source, tuple)
        checkout, commit = self.source
        command = ["git", "-C", str(checkout), *arguments]
        done = subprocess.run(
            command,
            env=os.environ | environment,
            capture_output=True,
            text=True,
            timeout=GIT_SECONDS,
        )
        if done.returncode:
            raise ValueError(
                f"task {self.name} needs {commit} from {checkout}: {done.stderr.strip()}"
            )
        return done.stdout


def patch_in(task: Task, column: str) -> str:
    """A patch of the row, with the last newline that git demands."""
    return str(find(task.row, [column]) or "").removesuffix("\n") + "\n"


def tests_in(task: Task, called: str) -> dict[str, list[str]]:
    """The row's `FAIL_TO_PASS` and `PASS_TO_PASS`. An error calls the task `called`."""
    tests = {key: listed(find(task.row, [key])) for key in ("FAIL_TO_PASS", "PASS_TO_PASS")}
    if not tests["FAIL_TO_PASS"]:
        raise ValueError(f"{called} has no test in FAIL_TO_PASS, so doing nothing would pass")
    return tests


def _folder(parent: Path | None, name: str, holding: str = "") -> Path | None:
    if parent is None or not name or ".." in name or name.startswith("/"):
        return None
    names = (name, name.replace("/", "__"), name.rpartition("/")[2])
    return next((parent / name for name in names if (parent / name / holding).exists()), None)
