"""curve.png: reward over steps, or else the rating, loss or KL that a run is judged by."""

from etude.runs.folder import RunFolder, is_rated, measure_of
from etude.system.files import atomic_write


def draw_curve(folder: RunFolder) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    metrics = folder.metrics()
    name = "rating" if is_rated(folder.evals()) else measure_of(metrics)
    trained = [row for row in metrics if row.get(name) is not None]
    steps, values = [row["step"] for row in trained], [row[name] for row in trained]
    if name != "rating":
        axes.plot(steps, values, ".-", alpha=0.6, label="training")
    if evals := [row for row in folder.evals() if row.get(name) is not None]:
        steps = [row["step"] for row in evals]
        axes.plot(steps, [row[name] for row in evals], "o-", color="C1", label="evaluation")
        low, high = zip(*(row[f"{name}_interval"] or [row[name]] * 2 for row in evals), strict=True)
        axes.vlines(steps, low, high, color="C1")
    axes.set(xlabel="step", ylabel=name)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    with atomic_write(folder.curve_file) as partial:
        figure.savefig(partial, format="png", dpi=130)
