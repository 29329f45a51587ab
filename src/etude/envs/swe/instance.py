"""One row in SWE-bench's shape, and the files of its repository before the fix."""

import io
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from etude.core.task import Task
from etude.data.cells import listed, nested
from etude.data.names import find
from etude.envs.swe.runner import UNITTEST_NAME

GIT_SECONDS = 300


@dataclass(frozen=True)
class Instance:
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
        tests = [listed(find(row, [key])) for key in ("FAIL_TO_PASS", "PASS_TO_PASS")]
        if not tests[0]:
            raise ValueError(
                f"task {task.id} has no test in FAIL_TO_PASS, so doing nothing would pass"
            )
        if len({bool(UNITTEST_NAME.fullmatch(test)) for test in (*tests[0], *tests[1])}) > 1:
            raise ValueError(
                f"task {task.id} names some tests as unittest does, and some otherwise"
            )
        return cls(
            str(task.id),
            source,
            task.answer or "",
            str(find(row, ["test_patch"])).removesuffix("\n") + "\n",
            tests[0],
            tests[1],
            system,
        )

    @property
    def key(self) -> str:
        return repr(self.source)

    def check(self) -> None:
        if isinstance(self.source, tuple):
            self._git("cat-file", "-e", "--end-of-options", f"{self.source[1]}^{{commit}}")

    def archive(self) -> bytes:
        """A tar file. `git archive` would leave out what is marked export-ignore."""
        file = io.BytesIO()
        with tarfile.open(fileobj=file, mode="w") as tar, tempfile.TemporaryDirectory() as scratch:
            if isinstance(self.source, tuple):
                index = {"GIT_INDEX_FILE": f"{scratch}/index"}
                self._git("read-tree", "--end-of-options", self.source[1], **index)
                self._git("checkout-index", "--all", f"--prefix={scratch}/files/", **index)
                for entry in Path(scratch, "files").iterdir():
                    tar.add(entry, entry.name)
            else:
                for name, text in self.source.items():
                    about, data = tarfile.TarInfo(name), text.encode()
                    about.size = len(data)
                    tar.addfile(about, io.BytesIO(data))
        return file.getvalue()

    def _git(self, *arguments: str, **environment: str) -> None:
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


def _folder(parent: Path | None, name: str, holding: str = "") -> Path | None:
    if parent is None or not name or ".." in name or name.startswith("/"):
        return None
    names = (name, name.replace("/", "__"), name.rpartition("/")[2])
    return next((parent / name for name in names if (parent / name / holding).exists()), None)
