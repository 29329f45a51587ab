"""`etude sweep`."""

import enum
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import etude
from etude.cli.common import (
    AsJson,
    RecipeName,
    control_table_from,
    prints_to_stderr,
    recipe_from,
    show_table,
    table_from,
)
from etude.core.paths import expanded
from etude.system.text import printable

if TYPE_CHECKING:
    from etude.runs.sweep import SweepRunner
    from etude.runs.sweep_grid import Point

app = typer.Typer()

JOBS_AT_ONCE = 4


class SweepKind(enum.StrEnum):
    train = enum.auto()
    eval = enum.auto()
    control = enum.auto()


@app.command()
def sweep(
    recipe: RecipeName,
    grid: Annotated[
        list[str],
        typer.Argument(
            metavar="KEY=A,B...", help="As in optimizer.lr=1e-5,3e-5 seed=1,2,3 steps=20."
        ),
    ],
    out: Annotated[Path | None, typer.Option(help="Default: runs/RECIPE-sweep.")] = None,
    kind: Annotated[SweepKind, typer.Option(help="What each point does.")] = SweepKind.train,
    service: Annotated[
        bool, typer.Option("--service", help="Run the points as jobs, at ETUDE_URL.")
    ] = False,
    upload: Annotated[bool, typer.Option("--upload", help="Run your code on the service.")] = False,
    parallel: Annotated[
        int | None, typer.Option(min=1, help="Points at once. Default: 1, or 4 on a service.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Run a grid of settings, and average over seeds."""
    from etude.runs import sweep_table
    from etude.runs.folder import default_out
    from etude.runs.sweep import locked, run_points
    from etude.runs.sweep_grid import grid_of
    from etude.system import files
    from etude.training.display import each_notice_once

    if upload and not service:
        raise etude.InputError("--upload is for a sweep on a service. Add --service.")
    points = grid_of(grid)
    folder = expanded(out) if out else Path("runs", f"{default_out(recipe).name}-sweep")
    with prints_to_stderr(), each_notice_once():
        runner = _checked_runner(recipe, points, folder, kind, service, upload)
        with locked(folder):
            _say(f"{len(points):,} points, in {folder}")
            at_once = parallel or (JOBS_AT_ONCE if service else 1)
            errors = run_points(points, folder, runner, at_once, _say)
            rows = sweep_table.tabulate(points, folder, errors)
            result = files.to_json({"folder": str(folder), "rows": rows})
            files.write_text(folder / sweep_table.JSON, result + "\n")
            sweep_table.write_csv(folder / sweep_table.CSV, rows)

            from etude.runs.sweep_plot import draw_sweep

            draw_sweep(folder / sweep_table.PLOT, rows)
    if as_json:
        print(result)
    else:
        _show(rows)
    _say(f"Table: {folder / sweep_table.CSV}\nPlot:  {folder / sweep_table.PLOT}")
    if failed := sum(row["failed"] for row in rows):
        raise etude.RunError(
            f"{failed} of {len(points)} points failed. The same command tries them again."
        )


def _checked_runner(
    name: str, points: Sequence["Point"], out: Path, kind: SweepKind, service: bool, upload: bool
) -> "SweepRunner":
    """What will run the points, once none of them is refused."""
    from etude.control.recipe import load_recipe
    from etude.runs.sweep import Processes, check_distinct, naming
    from etude.service.client.sweep import ServiceSweepRunner
    from etude.training.recipe import refuse_stages
    from etude.training.resume import describe_work
    from etude.training.sweep import check_point, workloads_of

    tables = []
    recipes: list[Any] = []
    for point in points:
        with naming(point):
            if kind == SweepKind.control:
                tables.append(control_table_from([*point.overrides]))
                recipes.append(load_recipe(name, tables[-1]))
            else:
                tables.append(table_from([*point.overrides], name))
                if kind == SweepKind.train:
                    refuse_stages(name, tables[-1], "A sweep")
                recipes.append(recipe_from(name, [*point.overrides]))
    check_distinct(points, recipes)
    trains = kind == SweepKind.train
    workloads = [] if kind == SweepKind.control else workloads_of(points, recipes, trains)
    if service:
        jobs = ServiceSweepRunner(etude.Client(), name, kind.value, upload)  # type: ignore[arg-type]
        jobs.client.about()  # so that a wrong address or key is one error
        for i, point in enumerate(points):
            work = describe_work(recipes[i], workloads[i], {}) if workloads else None
            jobs.add(point, out / point.name, tables[i], [recipes[i].model_dump(), work])
        return jobs
    if kind == SweepKind.control:
        return Processes(["control", "train", name])
    for point, recipe, workload in zip(points, recipes, workloads, strict=True):
        with naming(point):
            check_point(out / point.name, recipe, workload, trains)
    return Processes([kind.value, name])


def _show(rows: Sequence[Mapping[str, Any]]) -> None:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:.3f}"

    lines = [
        row["settings"]
        | {
            "measure": row["measure"],
            "start": figure(row["start"]),
            "mean": figure(row["mean"]) or "failed",
            "95% interval": " to ".join(map(figure, row["interval"] or ())),
            "seeds": f"{row['seeds']}, {row['failed']} failed" if row["failed"] else row["seeds"],
        }
        for row in rows
    ]
    show_table(lines, list(lines[0]))
    for note in dict.fromkeys(row["note"] for row in rows if row["note"]):
        print(note)
    for run in (run for row in rows for run in row["runs"] if run["error"]):
        print(printable(f"{run['folder']} failed: {run['error']}"))


def _say(text: str) -> None:
    sys.stderr.write(f"{printable(text)}\n")  # one write, since several threads share the stream
    sys.stderr.flush()
