"""`etude compare`."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

from etude.cli.common import AsJson
from etude.system.files import to_json
from etude.system.text import printable

app = typer.Typer()

TASKS_SHOWN = 5


@app.command()
def compare(
    a: Annotated[str, typer.Argument(help="An evaluation's folder, RUN, RUN@STEP or RUN@best.")],
    b: Annotated[str, typer.Argument(help="The same. The difference is B minus A.")],
    as_json: AsJson = False,
) -> None:
    """Compare two evaluations or runs, task by task."""
    from etude.runs import compare as comparing

    result = comparing.compare(a, b)
    print(to_json(result) if as_json else printable(show_comparison(result)))


def show_comparison(result: Mapping[str, Any]) -> str:
    lines = []
    for label, side in (("A", result["a"]), ("B", result["b"])):
        counts = "".join(f", {side[key]} {key}" for key in ("failed", "missing") if side.get(key))
        lines.append(
            f"{label}: {result['measure']} {side['score']:.3f}  {side['folder']} at step "
            f"{side['step']}, {side['episodes']:,} episodes{counts}"
        )
    lines.append(f"B - A: {result['difference']:+.3f}{_verdict(result)}")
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
    is_better = low > 0 if result["measure"] in ("reward", "accuracy") else high < 0
    return f"{text} B is {'better' if is_better else 'worse'}."
