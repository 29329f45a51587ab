"""curve.png: reward over steps."""

from etude.runs.files import aside
from etude.runs.folder import RunFolder


def draw_curve(folder: RunFolder) -> None:
    from matplotlib.figure import Figure  # not pyplot, which would look for a screen
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    trained = [row for row in folder.metrics() if row["reward"] is not None]
    steps, rewards = [row["step"] for row in trained], [row["reward"] for row in trained]
    axes.plot(steps, rewards, ".-", alpha=0.6, label="training")
    if evals := [row for row in folder.evals() if row["reward"] is not None]:
        steps = [row["step"] for row in evals]
        axes.plot(steps, [row["reward"] for row in evals], "o-", color="C1", label="evaluation")
        low, high = zip(*(row["interval"] or [row["reward"]] * 2 for row in evals), strict=True)
        axes.vlines(steps, low, high, color="C1")
    axes.set(xlabel="step", ylabel="reward")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False)
    with aside(folder.curve_file) as partial:
        figure.savefig(partial, format="png", dpi=130)
