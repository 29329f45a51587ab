"""The run folder. It is valid at every moment; docs/runs.md describes each file."""

import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from etude.core.episode import Episode
from etude.core.errors import InputError, suggest
from etude.core.paths import expanded
from etude.runs import checksums
from etude.runs.best import bests_of
from etude.runs.stages import StagedFolder, final_run
from etude.system import files

FORMAT = 1
LOCK = ".lock"
START = "start"
PAST = "past"
TOKENIZERS = "tokenizers"
VIDEOS = "videos"
SUBFOLDERS: tuple[str, ...] = ("checkpoints", "episodes", "eval_episodes", "pending", "images")
SUBFOLDERS += (PAST, TOKENIZERS, VIDEOS)
EPISODES = "episodes.jsonl"
"""Where a service's evaluation and inference jobs leave their episodes."""
CHANGES = "scoring_changed_after"
"""In run.json, the steps after which a resume scored by other code. Scores compare between them."""
LANGUAGE, CONTROL, EVALUATION = "language", "control", "evaluation"
KINDS = {
    LANGUAGE: "a language model's run, which `etude control` does not take",
    CONTROL: "a control run, which only `etude control` takes",
    EVALUATION: "an evaluation, which has no weights and cannot be trained",
}


def split_run_name(name: str) -> tuple[Path, str | None]:
    """`RUN@best` or `RUN@20`, as a run's folder and what follows the `@`.

    A run in stages gives the folder of its final stage.
    """
    path, which = split_selector(name)
    return final_run(path), which


def split_selector(name: str) -> tuple[Path, str | None]:
    """`PATH@WHICH`, as its two parts."""
    path = expanded(name)
    if path.exists() or "@" not in path.name:
        return path, None
    folder, _, which = name.rpartition("@")
    return expanded(folder), which


def default_out(name: str | os.PathLike[str]) -> Path:
    """A run folder named after a recipe or an environment. A run's own recipe names that run."""
    path = Path("remote" if "://" in str(name) else name)
    if path.name == "recipe.toml" and is_run(path.parent):
        return path.parent
    stem = re.split(r"[:.]", path.name)[-1] if ":" in path.name else path.stem
    if "@" in path.name and not path.exists():  # one stage of a recipe
        recipe, _, stage = path.name.rpartition("@")
        stem = f"{Path(recipe).stem}-{stage}"
    return Path("runs") / re.sub(r"[^\w-]", "", stem)


def is_run(path: Path) -> bool:
    """Whether a folder holds a run, in stages or not."""
    return RunFolder(path).exists() or StagedFolder(path).exists()


@contextmanager
def lock_folder(path: Path, busy_message: str) -> Iterator[None]:
    """Create a folder and hold its lock, which the system drops however the process ends."""
    lock = FileLock(path / LOCK)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0.2)  # a dashboard may be testing it
    except Timeout:
        raise InputError(busy_message) from None
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.recipe_file = path / "recipe.toml"
        self.metrics_file = path / "metrics.jsonl"
        self.reference_file = path / "reference.jsonl"
        self.evals_file = path / "evals.jsonl"
        self.eval_tasks_file = path / "eval_tasks.jsonl"
        self.curve_file = path / "curve.png"
        self._copying = threading.Lock()

    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @contextmanager
    def lock(self) -> Iterator[None]:
        """Become the run's only writer. A folder that holds anything else is refused."""
        if StagedFolder(self.path).exists():
            raise InputError(f"{self.path} holds a run in stages. Choose another --out.")
        if self.path.exists() and not self.exists():
            expected = []
            if (self.path / LOCK).exists():  # these are written before run.json
                logs = (self.recipe_file, self.metrics_file, self.evals_file, self.eval_tasks_file)
                expected = [LOCK, START, *(path.name for path in logs)]
            entries = self.path.iterdir() if self.path.is_dir() else [self.path]
            if any(e.name not in expected and e.suffix != files.PARTIAL_SUFFIX for e in entries):
                raise InputError(f"{self.path} is in use, and is not a run. Choose another --out.")
        busy = f"Another process is writing to {self.path}. Stop it, or choose another --out."
        with lock_folder(self.path, busy):
            yield

    def about(self) -> dict[str, Any]:
        """The content of run.json."""
        if not self.exists():
            raise InputError(f"{self.path} is not a run: it has no run.json.")
        try:
            about: dict[str, Any] = json.loads((self.path / "run.json").read_bytes())
            newer = about["format"] > FORMAT
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / 'run.json'} is damaged ({error}).") from error
        if newer:
            raise InputError(f"{self.path} was written by a newer Etude. Upgrade to open it.")
        return about

    def expect(self, kind: str) -> None:
        """Refuse a run of another kind."""
        if (found := self.about().get("kind", LANGUAGE)) != kind:
            raise InputError(f"{self.path} is {KINDS[found]}.")

    def note(self, **facts: Any) -> None:
        """Add to run.json, or change it."""
        about = self.about() if self.exists() else {"format": FORMAT}
        files.write_text(self.path / "run.json", files.to_json(about | facts, indent=2) + "\n")

    def metrics(self) -> list[dict[str, Any]]:
        return files.read_lines(self.metrics_file)

    def evals(self) -> list[dict[str, Any]]:
        return files.read_lines(self.evals_file)

    def episodes_file(self, step: int, evaluation: bool = False) -> Path:
        return self.path / ("eval_episodes" if evaluation else "episodes") / f"step-{step:06}.jsonl"

    def video_file(self, step: int) -> Path:
        return self.path / VIDEOS / f"step-{step:06}.webp"

    def videos(self) -> dict[int, Path]:
        return _by_step(self.path / VIDEOS)

    def write_episodes(
        self, step: int, records: Iterable[Mapping[str, Any]], evaluation: bool = False
    ) -> None:
        path = self.episodes_file(step, evaluation)
        files.write_lines(path, ({"step": step, **record} for record in records))

    def keep_images(self, episodes: Iterable[Episode]) -> None:
        """Store the episodes' images, each once however many episodes show it."""
        for image in {image for episode in episodes for image in episode.images}:
            with self._copying, suppress(ValueError):  # its file has gone, and its episode says so
                if not (path := self.path / repr(image)).exists():
                    with files.atomic_write(path) as partial:
                        partial.write_bytes(image.data())

    def keep_tokenizer(self, policy: str, tokenizer: Any) -> None:
        """Store a policy's tokenizer, so that tokens can be read with nothing but the folder."""
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            files.write_text(self.path / TOKENIZERS / f"{policy}.json", backend.to_str())

    def pending(self) -> dict[int, Path]:
        return _by_step(self.path / "pending")

    def pending_file(self, step: int) -> Path:
        return self.path / "pending" / f"step-{step:06}.jsonl"

    def cut_back(self, step: int) -> None:
        """Forget all that was logged after `step`."""
        files.sweep(self.path)
        for name in SUBFOLDERS:
            files.sweep(self.path / name)
        for number, path in self.past().items():
            if number > step:
                files.remove(path)
        for log in (self.metrics_file, self.evals_file):
            files.write_lines(log, [row for row in files.read_lines(log) if row["step"] <= step])
        for name in ("episodes", "eval_episodes", VIDEOS):
            for number, path in _by_step(self.path / name).items():
                if number > step:
                    path.unlink()

    def checkpoints(self) -> dict[int, Path]:
        return _by_step(self.path / "checkpoints")

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06}"

    @contextmanager
    def saving(self, step: int) -> Iterator[Path]:
        """Yields a folder to write in, which then gets checksums and becomes the checkpoint."""
        with files.atomic_write(self.checkpoint_path(step)) as partial_path:
            yield partial_path
            checksums.write_checksums(partial_path)

    def past(self) -> dict[int, Path]:
        """The snapshots that are kept as opponents, by step."""
        return _by_step(self.path / PAST)

    def past_path(self, step: int) -> Path:
        return self.path / PAST / f"step-{step:06}"

    def best(self, steps: Iterable[int]) -> int | None:
        """The best of `steps`, among the latest that were scored by the same code."""
        bests = bests_of(list(steps), self.evals(), self.metrics, self.changes())
        return max(bests, default=None)

    def changes(self) -> list[int]:
        """The steps after which a resume scored by other code."""
        return list(self.about().get(CHANGES, ())) if self.exists() else []

    def prune(self, keep: int, *best: int | None) -> None:
        """Keep the newest `keep` checkpoints, and the best."""
        checkpoints = self.checkpoints()
        for step in list(checkpoints)[:-keep]:
            if step not in best:
                files.remove(checkpoints[step])

    def policy_folder(
        self, which: str | None, policy: str, any_one: bool = False, kind: str = LANGUAGE
    ) -> Path:
        """A policy's weights at "best", a step's number, or by default the last checkpoint.

        `which` may end in `:POLICY`. Without that, and with `any_one`, a run that trained a single
        policy gives that one, whatever its name.
        """
        self.expect(kind)
        which, _, named = (which or "last").partition(":")
        if named:
            policy = named
        checkpoints = self.checkpoints()
        if not checkpoints:
            raise InputError(f"The run {self.path} has no checkpoint yet.")
        step: int | None = max(checkpoints)
        if which == "best":
            step = self.best(checkpoints)
        elif which != "last":
            step = int(which) if which.isdecimal() else None
        checkpoints = dict(sorted((self.past() | checkpoints).items()))
        if step is None or step not in checkpoints:
            steps = ", ".join(map(str, checkpoints))
            raise InputError(
                f"The run {self.path} has no checkpoint {which!r}. It has: best, {steps}."
            )
        policies = [
            entry.name
            for entry in checkpoints[step].iterdir()
            if entry.is_dir() and entry.suffix != files.PARTIAL_SUFFIX
        ]
        if policy not in policies and len(policies) == 1 and any_one and not named:
            return checkpoints[step] / policies[0]
        if policy not in policies:
            hint = suggest(policy, policies)
            raise InputError(f"The run {self.path} trained no policy {policy!r}. {hint}")
        return checkpoints[step] / policy


def _by_step(folder: Path) -> dict[int, Path]:
    numbers = ((path.stem.removeprefix("step-"), path) for path in folder.glob("step-*"))
    return dict(sorted((int(number), path) for number, path in numbers if number.isdecimal()))
