"""curve.png: the measure that a run is judged by, over its steps."""

from etude.runs.folder import RunFolder
from etude.runs.measures import measure_of
from etude.system.files import atomic_write


def draw_curve(folder: RunFolder) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    metrics, evals = folder.metrics(), folder.evals()
    measure = measure_of([*evals, *metrics])
    name = measure.key
    if trained := [row for row in metrics if row.get(name) is not None]:
        steps = [row["step"] for row in trained]
        axes.plot(steps, [row[name] for row in trained], ".-", alpha=0.6, label="training")
    if evals := [row for row in evals if row.get(name) is not None]:
        steps = [row["step"] for row in evals]
        axes.plot(steps, [row[name] for row in evals], "o-", color="C1", label="evaluation")
        ends = (row.get(measure.interval_key) or [row[name]] * 2 for row in evals)
        axes.vlines(steps, *zip(*ends, strict=True), color="C1")
    axes.set(xlabel="step", ylabel=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    if trained or evals:
        axes.legend(frameon=False)
    with atomic_write(folder.curve_file) as partial:
        figure.savefig(partial, format="png", dpi=130)
