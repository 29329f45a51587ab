"""The commands for jobs on a service. They read ETUDE_URL and ETUDE_API_KEY."""

import enum
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import etude
from etude.cli.common import (
    Overrides,
    RecipeName,
    control_table_from,
    show_table,
    table_from,
)
from etude.core.errors import InputError
from etude.runs.measures import measure_of
from etude.system.text import printable

if TYPE_CHECKING:
    from etude.service.client.job import Job

app = typer.Typer()

JobId = Annotated[str, typer.Argument(metavar="JOB", help="Its id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print every field, as JSON.")]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Show its log until it ends.")]
Memory = Annotated[float | None, typer.Option(metavar="GB", help="It is stopped if it takes more.")]


class JobKind(enum.StrEnum):
    train = enum.auto()
    eval = enum.auto()
    infer = enum.auto()
    control = enum.auto()


@app.command()
def submit(
    recipe: RecipeName,
    overrides: Overrides = None,
    kind: Annotated[
        JobKind, typer.Option(help="SFT is train, with algorithm.name=sft.")
    ] = JobKind.train,
    name: Annotated[str | None, typer.Option(help="Default: the recipe's.")] = None,
    here: Annotated[
        bool, typer.Option("--here", help="Play its episodes on this machine.")
    ] = False,
    upload: Annotated[bool, typer.Option("--upload", help="Run your code on the service.")] = False,
    priority: Annotated[int, typer.Option(help="Higher goes first.")] = 0,
    cpus: Annotated[float | None, typer.Option(help="Default: the service's usual.")] = None,
    memory_gb: Memory = None,
    gpus: Annotated[int | None, typer.Option(help="Default: what the recipe needs.")] = None,
    workers: Annotated[
        str | None,
        typer.Option(metavar="LEAST[-MOST]", help="Rollout workers. It has more while cores idle."),
    ] = None,
    key: Annotated[
        str | None, typer.Option("--idempotency-key", help="Sent twice, it makes one job.")
    ] = None,
    follow: Follow = False,
) -> None:
    """Send a job to the service, and print its id. Your own environment stays on this machine."""
    client = etude.Client()
    is_control = kind == JobKind.control
    table = control_table_from(overrides) if is_control else table_from(overrides, recipe)
    job = client.submit(
        recipe,
        kind=kind.value,  # type: ignore[arg-type]
        name=name,
        here=here,
        upload=upload,
        priority=priority,
        cpus=cpus,
        memory_gb=memory_gb,
        gpus=gpus,
        workers=None if workers is None else _worker_range(workers),
        idempotency_key=key,
        **table,
    )
    print(job.id, flush=True)
    if job.status()["client"]:
        _play_here(job, job.attach)
    elif follow:
        _report_end(job.wait(quiet=False))


@app.command()
def attach(
    job: JobId,
    recipe: Annotated[
        str | None, typer.Argument(help="Only if it was sent from elsewhere.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Carry on a job whose episodes this machine plays."""
    attached = etude.Client().job(job)
    _play_here(attached, lambda: attached.attach(recipe, **table_from(overrides, checked=recipe)))


@app.command()
def jobs(
    job: Annotated[str | None, typer.Argument(help="Show only this one.")] = None,
    state: Annotated[str | None, typer.Option(help="Such as queued or running.")] = None,
    limit: Annotated[int, typer.Option(help="The newest so many.")] = 50,
    as_json: AsJson = False,
) -> None:
    """List your jobs, with why each waits or failed."""
    client = etude.Client()
    rows = [client.job(job).status()] if job else client.jobs(state, limit)
    if as_json:
        print(json.dumps(rows[0] if job else rows))
        return
    for row in rows:
        row["step"] = f"{row['step']}/{row['steps']}" if row["steps"] else ""
        row["reward"] = _figure((row["result"] or {}).get("reward"))
    workers = ["workers"] if any(row.get("workers") for row in rows) else []
    show_table(rows, ("id", "name", "user", "kind", "state", "step", *workers, "reward", "reason"))


@app.command()
def logs(job: JobId, follow: Follow = False) -> None:
    """Print a job's output."""
    for text in etude.Client().job(job).logs(follow):
        print(printable(text), end="", flush=True)


@app.command()
def cancel(job: JobId) -> None:
    """End a job. It saves first, and its files stay."""
    print(_status_line(etude.Client().job(job).cancel()))


@app.command()
def pause(job: JobId) -> None:
    """Save a job, and free its resources."""
    print(_status_line(etude.Client().job(job).pause()))


@app.command()
def resume(job: JobId, memory_gb: Memory = None) -> None:
    """Queue a paused, failed or cancelled job again. It carries on from its checkpoint."""
    print(_status_line(etude.Client().job(job).resume(memory_gb)))


@app.command()
def delete(job: JobId) -> None:
    """Remove a job that has ended, and all its files."""
    etude.Client().job(job).delete()


@app.command()
def checkpoints(job: JobId, as_json: AsJson = False) -> None:
    """List a job's checkpoints."""
    rows = etude.Client().job(job).checkpoints()
    if as_json:
        print(json.dumps(rows))
    else:
        show_table(rows, ("step", "best", "bytes"))


@app.command()
def download(
    job: Annotated[str, typer.Argument(help="JOB, JOB@best, JOB@STEP or a tinker:// path.")],
    dest: Annotated[Path, typer.Argument(help="A new or empty folder.")],
) -> None:
    """Fetch a job's files, or a Tinker adapter.

    A job's files are its run folder with one checkpoint, or its episodes.
    """
    from etude.service.client.connection import ServiceConnection

    if job.startswith("tinker://"):
        path = job.removeprefix("tinker://").replace("/", "/checkpoints/", 1)
        ServiceConnection(None, None).download(f"/api/v1/training_runs/{path}/files", dest, bool)
    else:
        id, _, which = job.partition("@")
        etude.Client().job(id).download(dest, which or None)
    print(f"Wrote {dest}")


def _play_here(job: "Job", play: Callable[[], dict[str, Any]]) -> None:
    try:
        _report_end(play())
    except KeyboardInterrupt:
        print(f"\nThe job will pause. `etude attach {job.id}` carries on.", file=sys.stderr)
        raise


def _report_end(status: Mapping[str, Any]) -> None:
    if status["state"] != "finished":
        raise etude.RunError(_status_line(status))
    result = status["result"] or {}
    shown = [key for key in (measure_of([result]).key, "tasks") if result.get(key) is not None]
    figures = "".join(f", {key} {_figure(result[key])}" for key in shown)
    print(
        f"Finished{figures}. Fetch it with: etude download {status['id']} FOLDER", file=sys.stderr
    )


def _figure(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _worker_range(text: str) -> tuple[int, int]:
    counts = text.split("-")
    if len(counts) > 2 or not all(count.isdecimal() for count in counts):
        raise InputError(f"--workers is a number, or a range such as 1-8, and not {text!r}.")
    return int(counts[0]), int(counts[-1])


def _status_line(status: Mapping[str, Any]) -> str:
    state = "has failed" if status["state"] == "failed" else f"is {status['state']}"
    return printable(f"The job {status['id']} {state}. {status['reason']}".strip())
