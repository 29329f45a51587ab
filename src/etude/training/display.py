"""What a run shows while it works, on stderr, and the summary that it ends with."""

import json
import logging
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from etude.core.episode import Group
from etude.core.intervals import with_interval
from etude.core.outcomes import SEATS
from etude.core.task import Message
from etude.runs import health, monitor
from etude.runs.examples import own_replies
from etude.runs.folder import RunFolder
from etude.runs.measures import ACCURACY, LOSS, MATCH_SCORE, RATING, REWARD, SUCCESS, TEACHER_KL
from etude.system.text import printable, progress_log

log = logging.getLogger(__name__)

SHOWN_CHARACTERS = 400
MAX_ERRORS = 10
COUNTS = ("truncated", "unscored", "skipped")


def show_message(message: Message, most: int | None = None) -> str:
    text = message["content"]
    for call in message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        text = f"{text}\n{call['function']['name']}({arguments})".lstrip()
    if most and len(text) > most:
        text = f"{text[: most // 2]} [...] {text[-most // 2 :]}"
    return f"{message['role']:>10}: " + printable(text).replace("\n", "\n" + " " * 12)


def show_evaluation(row: Mapping[str, Any]) -> str:
    figures = [
        f"{m.key} {row[m.key]:.3f}"
        + (
            " (95% interval {:.3f} to {:.3f})".format(*ends)
            if (ends := row[m.interval_key])
            else ""
        )
        for m in (REWARD, TEACHER_KL, LOSS, ACCURACY)
        if row.get(m.key) is not None
    ]
    text = f"{', '.join(figures) or 'no reward'} on {_count(row['tasks'], 'task')}"
    text += "".join(f", {row[key]:,} {key}" for key in ("failed", "missing") if row.get(key))
    parts = {k.split("/")[1]: v for k, v in row.items() if re.fullmatch("parts/[^/]+/reward", k)}
    text += "".join(f", {name} {value:.3f}" for name, value in parts.items() if value is not None)
    for m, form in ((RATING, ".0f"), (MATCH_SCORE, ".3f")):
        if row.get(m.key) is not None:
            text += f", {m.key} {with_interval(row[m.key], row[m.interval_key], form)}"
    for key, value in row.items():
        if (found := re.fullmatch("against/(.+)/(.+)/win_rate", key)) and value is not None:
            text += f", won {value:.3f} against {found[1]} moving {found[2]}"
    if SUCCESS.interval_key in row:
        text += f"; success {with_interval(row[SUCCESS.key], row[SUCCESS.interval_key])}"
        text += f", {row['env/executor_steps']:.1f} steps a task"
        text += f", {row['env/library_skills']:.1f} skills"
    if "skills_gain" in row:
        gain = with_interval(row["skills_gain"], row["skills_gain_interval"], "+.3f")
        text += f"; {row['env/without_skills']:.3f} without skills, a gain of {gain}"
    if row["episodes"] > row["tasks"]:
        text += "".join(
            f", {k} {v:.3f}" for k, v in row.items() if k.startswith("pass@") and v is not None
        )
    # Where there are `failed` and `missing`, they add up to the unscored episodes.
    return text + _counts(row, ("truncated", "skipped") if "failed" in row else COUNTS)


def show_tournament(result: Mapping[str, Any]) -> str:
    def line(name: str, row: Mapping[str, Any]) -> str:
        text = f"{printable(name)}: {row['wins']} won, {row['draws']} drawn, {row['losses']} lost"
        if row["win_rate_interval"]:
            text += f", win rate {with_interval(row['win_rate'], row['win_rate_interval'])}"
        return text + "".join(f", {row[k]} {k}" for k in ("unfinished", "unscored") if row[k])

    lines = []
    for row in result["standings"]:
        lines.append(line(row["player"], row))
        for match in result["matches"]:
            if match["player"] == row["player"]:
                lines.append(line(f"  against {match['against']}", match))
                lines += [line(f"    moving {seat}", match[seat]) for seat in SEATS]
    return "\n".join(lines)


class Display:
    def __init__(self, steps: int = 0, quiet: bool = False, measure: str = "reward") -> None:
        self._steps, self._quiet, self._measure = steps, quiet, measure
        console = Console(stderr=True)
        self._progress = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),
            disable=quiet or not console.is_terminal,
        )
        self._task = self._progress.add_task("loading", total=None)
        self._first: tuple[int, float] | None = None  # the first step's start, for the time left
        self._progress_handler, self._stack = _ProgressHandler(self), ExitStack()

    def __enter__(self) -> Self:
        self._progress.start()
        self._stack.enter_context(monitor.showing_lines(self.say))
        progress_log.addHandler(self._progress_handler)
        progress_log.propagate = False
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        progress_log.removeHandler(self._progress_handler)
        progress_log.propagate = True
        if not self._progress.disable:
            self._progress.stop()

    def say(self, text: str) -> None:
        if not self._quiet:
            print(text, file=sys.stderr, flush=True)

    def phase(self, name: str, total: int | None = None) -> Callable[[], None]:
        """Show what is going on. The function that is returned counts one of `total` as done."""
        for finished in self._progress.task_ids:
            self._progress.remove_task(finished)
        with suppress(OSError):  # a terminal that has closed must not keep a run from saving
            self._task = self._progress.add_task(name, total=total)
        task = self._task
        return lambda: self._progress.advance(task) if task in self._progress.task_ids else None

    def step(self, row: Mapping[str, Any]) -> None:
        step, now = row["step"], time.monotonic()
        self._first = self._first or (step - 1, now - row["seconds"])
        left = (now - self._first[1]) / (step - self._first[0]) * (self._steps - step)
        figures = "".join(
            f"{name} {'none ' if row.get(name) is None else format(row[name], '.3f')}  "
            for name in dict.fromkeys([self._measure, "accuracy", "reward"])
            if name == self._measure or row.get(name) is not None
        )
        if {"env/first_success", "env/success"} <= row.keys():
            figures += f"success {row['env/success']:.3f}  "
        self.say(
            f"step {step:>{len(str(self._steps))}}/{self._steps}  {figures}"
            f"{row['seconds']:5.1f} s  {timedelta(seconds=round(left))} left{_counts(row)}"
        )

    def evaluation(self, row: Mapping[str, Any]) -> None:
        self.say(f"evaluation at step {row['step']}: {show_evaluation(row)}")

    def summary(self, folder: RunFolder) -> None:
        metrics, evals = folder.metrics(), folder.evals()
        if evals:
            self._sample(folder, evals[-1]["step"], evaluation=True)
        elif metrics:
            self._sample(folder, metrics[-1]["step"], evaluation=False)
        if len(evals) > 1:
            self.say(f"\nBefore: {show_evaluation(evals[0])}\nAfter:  {show_evaluation(evals[-1])}")
        self.say(f"\n{_savings(metrics)}")
        self.say(f"Health:       {health.health_line(folder)}")
        self.say(f"Run folder:   {folder.path}")
        self.say(f"Curve:        {folder.curve_file}")

    def _sample(self, folder: RunFolder, step: int, evaluation: bool) -> None:
        if not folder.episodes_file(step, evaluation).exists():
            return
        with folder.episodes_file(step, evaluation).open("rb") as lines:
            episode = next((e for e in map(json.loads, lines) if e["reward"] is not None), None)
        if episode is None:
            return
        messages = episode["messages"]
        start = max(min(own_replies(episode), default=0) - 1, 0)  # worked examples are left out
        self.say(f"\nA conversation at step {step}, with reward {episode['reward']:g}:")
        self.say("\n".join(show_message(message, SHOWN_CHARACTERS) for message in messages[start:]))


class ErrorLog:
    """Warns of each kind of error in episodes, once. The counts are in the metrics."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, groups: Sequence[Group]) -> None:
        for group in groups:
            for episode in group:
                kind = (episode.error or "").partition(":")[0]
                if episode.error and kind not in self._shown and len(self._shown) < MAX_ERRORS:
                    self._shown.add(kind)
                    log.warning("Task %s went unscored: %s.", episode.task_id, episode.error)


@contextmanager
def each_notice_once() -> Iterator[None]:
    """Show each notice once: a sweep's points and a recipe's stages mostly give the same."""
    seen = set()

    def is_new(record: logging.LogRecord) -> bool:
        message = record.getMessage()
        if message in seen:
            return False
        seen.add(message)
        return True

    handlers = list(logging.getLogger("etude").handlers)
    for handler in handlers:
        handler.addFilter(is_new)
    try:
        yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_new)


class _ProgressHandler(logging.Handler):
    """Shows what the engines are waiting for, such as a compiler."""

    def __init__(self, display: Display) -> None:
        super().__init__()
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        self._display.say(record.getMessage())
        self._display.phase("preparing")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _counts(row: Mapping[str, Any], keys: Sequence[str] = COUNTS) -> str:
    return "".join(f"  {row[key]} {key}" for key in keys if row[key])


def _savings(metrics: Sequence[Mapping[str, Any]]) -> str:
    flat, skipped, computed = (
        sum(value for row in metrics for key, value in row.items() if key.split("/")[0] == name)
        for name in ("tokens_flat", "tokens_skipped", "tokens_computed")
    )
    return (
        f"The episodes held {flat:,} tokens, and the learner computed {computed:,}: the tree saved "
        f"{flat - skipped - computed:,}, and {skipped:,} were in episodes with no signal."
    )
