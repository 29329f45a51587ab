"""Playing a recipe's tasks with no training: to score a model, or for the episodes themselves."""

import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.core.episode import Group
from etude.core.errors import NothingScored
from etude.envs.workload import Workload
from etude.rollout.background import Background
from etude.rollout.stage import Venue
from etude.runs import files
from etude.runs.folder import RunFolder
from etude.training import checks
from etude.training.config import Recipe
from etude.training.display import Display
from etude.training.health import Health
from etude.training.metrics import first_error, mean
from etude.training.shared import Shared
from etude.training.site import Site

if TYPE_CHECKING:
    from etude.training.evaluation import Evaluation

log = logging.getLogger(__name__)


def run_evaluation(
    recipe: Recipe, workload: Workload, quiet: bool = False, venue: Venue | None = None
) -> tuple[dict[str, Any], list[Group]]:
    """On the evaluation tasks, or on all the tasks where none are kept apart."""
    checks.check_playing(recipe, workload)
    if not workload.eval:
        log.warning("No tasks are kept apart for evaluation, so this scores those of env.data.")
        workload = Workload([replace(part, eval=part.train) for part in workload.parts])
    with Display(quiet=quiet) as display, _loaded(recipe, workload, venue) as evaluation:
        summary, groups = evaluation.run(display.phase("evaluating", evaluation.episodes))
    Health(len(groups), has_scored=True).show_errors(groups)
    return summary, groups


def run_inference(
    recipe: Recipe, workload: Workload, path: Path, venue: Venue | None = None
) -> dict[str, Any]:
    """Writes the episodes of every task, in order. It carries on from those already in `path`."""
    checks.check_playing(recipe, workload)
    workload = Workload([replace(part, eval=part.train + part.eval) for part in workload.parts])
    samples, display = recipe.eval.samples, Display()
    at_once = max(recipe.rollout.concurrency // samples, 1)
    with _loaded(recipe, workload, venue) as evaluation:
        tasks = evaluation.episodes // samples
        for start in range(_cut_to_whole_groups(path, samples), tasks, at_once):
            groups = evaluation.play(lambda: None, start, start + at_once)
            if all(episode.error for group in groups for episode in group) and not start:
                raise NothingScored(f"Every episode failed: {first_error(groups)}.")
            write_episodes(path, groups)
            display.say(f"{start + len(groups):,} of {tasks:,} tasks")
    with path.open("rb") as lines:
        rows = [(row["reward"], bool(row["error"])) for row in map(json.loads, lines)]
    rewards, errors = zip(*rows, strict=True)
    return {"tasks": tasks, "episodes": len(rows), "errors": sum(errors), "reward": mean(rewards)}


def write_episodes(path: Path, groups: Sequence[Group]) -> None:
    """After those that are there."""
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
def _loaded(recipe: Recipe, workload: Workload, venue: Venue | None) -> Iterator["Evaluation"]:
    shared = Shared(recipe)
    with ExitStack() as stack:
        site = Site(recipe, stack, venue=venue)

        from etude.training.evaluation import Evaluation
        from etude.training.player import Player
        from etude.training.policies import blueprints_of, find_sources, load_policies

        blueprints = blueprints_of(recipe, workload, find_sources(recipe))
        policies = load_policies(recipe, workload, blueprints, site, stack)
        venue = site.venue(workload, stack)
        for policy in policies.values():
            policy.sampler.update(0)
        background = stack.enter_context(Background(recipe.rollout.timeout))
        player = Player(recipe, workload, policies, shared, background, venue, site.tend)
        yield Evaluation(recipe, player, policies)
