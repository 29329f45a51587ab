"""The process that copies a run's logs to TensorBoard or W&B, until its input closes."""

import os
import shutil
import sys
import threading
import tomllib
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from etude.core.errors import describe
from etude.runs.folder import RunFolder
from etude.runs.masking import masked
from etude.system.files import scan_lines

Write = Callable[[int, dict[str, float]], None]


@contextmanager
def tensorboard(folder: RunFolder, _: str) -> Iterator[Write]:
    """The events are written afresh, since a resume may have cut the logs back."""
    from tensorboard.summary import Writer

    shutil.rmtree(folder.path / "tensorboard", ignore_errors=True)
    writer = Writer(str(folder.path / "tensorboard"))

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, float(value), step)
        writer.flush()

    yield write
    writer.close()


@contextmanager
def wandb(folder: RunFolder, target: str) -> Iterator[Write]:
    """W&B cannot cut a run back, so each start is a whole run of its own, in the folder's group."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    entity, _, project = target.rpartition("/")
    name = folder.path.resolve().name
    run = wandb.init(
        entity=entity or None,
        project=project,
        id=uuid.uuid4().hex[:12],
        name=name,
        group=name,
        dir=folder.path,
        config=masked(tomllib.loads(folder.recipe_file.read_text(encoding="utf-8"))),
        settings=wandb.Settings(console="off", silent=True, disable_git=True, x_disable_meta=True),
    )
    run.define_metric("*", step_metric="step")
    yield lambda step, values: run.log({"step": step, **values})
    run.finish()


def follow(folder: RunFolder, write: Write, ended: threading.Event) -> None:
    """Write the logs' new rows once a second, and one last time after `ended` is set."""
    logs = {"train/": folder.metrics_file, "eval/": folder.evals_file}
    offsets = dict.fromkeys(logs, 0)
    has_ended = False
    while not has_ended:
        has_ended = ended.wait(1.0)
        for prefix, path in logs.items():
            for line in scan_lines(path, offsets[prefix]):
                offsets[prefix] = line.end
                if row := line.parse():
                    step = row.pop("step")
                    numbers = {k: v for k, v in row.items() if isinstance(v, int | float)}
                    write(step, {prefix + key: value for key, value in numbers.items()})


def _watch_parent(ended: threading.Event) -> None:
    os.read(sys.stdin.fileno(), 1)
    ended.set()


def main(kind: str, path: str, setting: str) -> None:
    sinks: dict[str, Callable[[RunFolder, str], AbstractContextManager[Write]]]
    sinks = {"tensorboard": tensorboard, "wandb": wandb}
    folder, ended = RunFolder(Path(path)), threading.Event()
    threading.Thread(target=_watch_parent, args=[ended], daemon=True).start()
    try:
        with sinks[kind](folder, setting) as write:
            follow(folder, write, ended)
    except Exception as error:
        sys.exit(describe(error).splitlines()[0])


if __name__ == "__main__":
    main(*sys.argv[1:])
