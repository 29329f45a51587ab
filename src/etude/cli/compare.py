"""`etude compare`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from etude.cli.common import AsJson
from etude.core.intervals import with_interval
from etude.system.files import to_json
from etude.system.text import printable

app = typer.Typer()

TASKS_SHOWN = 5


@app.command()
def compare(
    a: Annotated[
        str,
        typer.Argument(
            help="An evaluation's folder, RUN, RUN@STEP or RUN@best. Seeds go between commas."
        ),
    ],
    b: Annotated[str, typer.Argument(help="The same. The difference is B minus A.")],
    measure: Annotated[
        str | None,
        typer.Option(
            help="Such as `reward` or `env/NAME`. By default, what the runs are judged by."
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare two evaluations or runs, task by task."""
    from etude.runs import compare as comparing

    result = comparing.compare(_seeds(a), _seeds(b), measure)
    print(to_json(result) if as_json else printable(show_comparison(result)))


def _seeds(side: str) -> list[str]:
    """The names between commas, unless the commas are part of a folder's name."""
    from etude.runs.folder import split_selector

    is_one = split_selector(side)[0].exists()
    return [side] if is_one else [name for name in side.split(",") if name]


def show_comparison(result: Mapping[str, Any]) -> str:
    lines = []
    for label, side in (("A", result["a"]), ("B", result["b"])):
        counts = "".join(f", {side[key]} {key}" for key in ("failed", "missing") if side.get(key))
        source = f"{side['folder']} at step {side['step']}"
        if len(seeds := side["seeds"]) > 1:
            source = f"{len(seeds)} seeds ({', '.join(f'{score:.3f}' for score in seeds)})"
        lines.append(
            f"{label}: {result['measure']} {with_interval(side['score'], side['interval'])}  "
            f"{source}, {side['episodes']:,} episodes{counts}"
        )
    lines.append(f"B - A: {result['difference']:+.3f}{_verdict(result)}")
    steps = result["steps"]
    if steps and (result["measure"] == "env/success" or (steps["a"], steps["b"]) != (1, 1)):
        change = with_interval(steps["difference"], steps["interval"], "+.2f")
        lines.append(f"Steps a task: A {steps['a']:.2f}, B {steps['b']:.2f}, B - A {change}.")
    if result["paired"]:
        won, lost, tasks = len(result["won"]), len(result["lost"]), result["tasks"]
        tied = tasks - won - lost
        lines.append(f"Of {tasks:,} paired tasks, B won {won:,}, lost {lost:,} and tied {tied:,}.")
    lines += result["notes"]
    for name in ("won", "lost"):
        if result[name]:
            lines.append(f"\n{name.capitalize()}, by the most:")
        for row in result[name][:TASKS_SHOWN]:
            task = f"{row['part']}/{row['task_id']}" if row["part"] else row["task_id"]
            lines.append(f"  {task}: {row['a']:.3f} -> {row['b']:.3f}")
    if result["differs"]:
        lines.append("\nWhat differs:")
    lines += [
        f"  {row['key']}: {row['a']!r:.200} -> {row['b']!r:.200}" for row in result["differs"]
    ]
    return "\n".join(lines)


def _verdict(result: Mapping[str, Any]) -> str:
    if result["interval"] is None:
        return ", from too few episodes for an interval."
    low, high = result["interval"]
    text = f" (95% interval {low:+.3f} to {high:+.3f})."
    if low <= 0 <= high:
        return f"{text} That may be chance."
    if result["higher_is_better"] is None:
        return f"{text} B is {'higher' if low > 0 else 'lower'}."
    return f"{text} B is {'better' if (low > 0) == result['higher_is_better'] else 'worse'}."
