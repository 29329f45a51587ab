"""Playing a recipe's tasks with no training: to score a model, or for the episodes themselves."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.core.episode import Episode, Group
from etude.core.errors import NothingScored
from etude.envs.workload import Workload
from etude.rollout.background import Background
from etude.rollout.stage import Venue
from etude.runs import files
from etude.runs.folder import RunFolder
from etude.training import checks
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.guard import Guard
from etude.training.metrics import first_error, mean
from etude.training.shared import Shared
from etude.training.site import Site

if TYPE_CHECKING:
    from etude.training.evaluation import Evaluation

log = logging.getLogger(__name__)


def run_evaluation(
    recipe: Recipe, workload: Workload, quiet: bool = False
) -> tuple[dict[str, Any], list[Group]]:
    with Display(quiet=quiet) as display, _loaded(recipe, _to_score(workload)) as evaluation:
        summary, groups = evaluation.run(display.phase("evaluating", evaluation.episodes))
    Guard(len(groups), has_scored=True).show_errors(groups)
    return summary, groups


def evaluate_into(
    path: Path, recipe: Recipe, workload: Workload, venue: Venue | None
) -> dict[str, Any]:
    """An evaluation that keeps its episodes, and carries on from those already in `path`."""
    roles = {part.name: part.env.cls.roles[0] for part in workload.parts}
    with _loaded(recipe, _to_score(workload), venue) as evaluation:
        _play_into(path, evaluation)
        episodes = (
            Episode.from_record(r, roles[r.get("part")], path.parent)
            for r in files.read_lines(path)
        )
        groups = list(map(list, zip(*[episodes] * evaluation.samples, strict=True)))
        Guard(len(groups), has_scored=True).show_errors(groups)
        return evaluation.summary_of(groups)


def infer_into(
    path: Path, recipe: Recipe, workload: Workload, venue: Venue | None
) -> dict[str, Any]:
    """The same for every task, with no need of rewards."""
    workload = Workload([replace(part, eval=part.train + part.eval) for part in workload.parts])
    with _loaded(recipe, workload, venue) as evaluation:
        tasks = _play_into(path, evaluation)
    with path.open("rb") as lines:
        rows = [(row["reward"], bool(row["error"])) for row in map(json.loads, lines)]
    rewards, errors = zip(*rows, strict=True)
    return {"tasks": tasks, "episodes": len(rows), "errors": sum(errors), "reward": mean(rewards)}


def _to_score(workload: Workload) -> Workload:
    if workload.eval:
        return workload
    log.warning("No tasks are kept apart for evaluation, so this scores those of env.data.")
    return Workload([replace(part, eval=part.train) for part in workload.parts])


def _play_into(path: Path, evaluation: "Evaluation") -> int:
    """In the order of the tasks, whose number it returns."""
    samples, display = evaluation.samples, Display()
    tasks = evaluation.episodes // samples
    at_once = max(evaluation.recipe.rollout.concurrency // samples, 1)
    for start in range(_cut_to_whole_groups(path, samples), tasks, at_once):
        groups = evaluation.play(lambda: None, start, start + at_once)
        if not start and all(e.error and not e.skipped for group in groups for e in group):
            raise NothingScored(f"Every episode failed: {first_error(groups)}.")
        _append(path, groups)
        display.say(f"{start + len(groups):,} of {tasks:,} tasks")
    return tasks


def _append(path: Path, groups: Sequence[Group]) -> None:
    episodes = [episode for group in groups for episode in group]
    RunFolder(path.parent).keep_images(episodes)
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a", encoding="utf-8") as file:
            file.writelines(files.to_json(episode.record()) + "\n" for episode in episodes)


def _cut_to_whole_groups(path: Path, size: int) -> int:
    if not path.exists():
        return 0
    with path.open("r+b") as file:
        lengths = [len(line) for line in file if line.endswith(b"\n")]
        file.truncate(sum(islice(lengths, len(lengths) // size * size)))
    return len(lengths) // size


@contextmanager
def _loaded(
    recipe: Recipe, workload: Workload, venue: Venue | None = None
) -> Iterator["Evaluation"]:
    checks.check_playing(recipe, workload)
    shared = Shared(recipe)
    with ExitStack() as stack:
        site = Site(recipe, stack, venue=venue)

        from etude.training.evaluation import Evaluation
        from etude.training.player import Player
        from etude.training.policies import blueprints_of, load_policies, sources_for_evaluation

        blueprints = blueprints_of(recipe, workload, sources_for_evaluation(recipe))
        policies = load_policies(recipe, workload, blueprints, site, stack)
        venue = site.venue(workload, stack)
        for policy in policies.values():
            policy.sampler.update(0)
        background = stack.enter_context(Background(recipe.rollout.timeout))
        player = Player(recipe, workload, policies, shared, background, venue, site.tend)
        yield Evaluation(recipe, player, policies)
