"""Playing a recipe's tasks with no training: to score a model, or for the episodes themselves."""

import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.core.env import Env
from etude.core.episode import Episode, Group
from etude.core.errors import InputError, NothingScored
from etude.envs.workload import Workload
from etude.rollout.context import Executor
from etude.rollout.event_loop import EventLoopThread
from etude.runs.folder import RunFolder
from etude.runs.health import health_line
from etude.runs.lifecycle import Interrupts, ending
from etude.system import files
from etude.training import checks, resume, stored_evaluation
from etude.training.config import Recipe
from etude.training.deployment import open_deployment, start_executor
from etude.training.display import Display, ErrorLog
from etude.training.gold import check_gold
from etude.training.metrics import MAX_UNSCORED_TASKS, first_error, mean
from etude.training.resources import RunResources
from etude.workers.grant import WorkerGrant

if TYPE_CHECKING:
    from etude.engines.spec import EngineSpec
    from etude.training.evaluation import Evaluation

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 10


def run_evaluation(
    recipe: Recipe, workload: Workload, quiet: bool = False, matches: bool = False
) -> tuple[dict[str, Any], list[Group]]:
    """With `matches`, the summary also has the games against `eval.opponents`."""
    workload = to_score(workload)
    checks.check_playing(recipe, workload)
    if matches:
        checks.check_opponents(recipe, workload)
    check_gold(recipe, workload)
    with Display(quiet=quiet) as display, _loaded(recipe, workload) as evaluation:
        summary, groups = evaluation.run(display.phase("evaluating", evaluation.episodes))
        ErrorLog().show(groups)
        if matches:
            summary |= _against_opponents(evaluation, display)
    return summary, groups


def evaluate_into(
    out: Path,
    recipe: Recipe,
    workload: Workload,
    remote_runner: Executor | None = None,
    quiet: bool = False,
    grant: WorkerGrant | None = None,
) -> dict[str, Any]:
    """Keep an evaluation as a run folder, or carry on the one in `out`. Returns its row."""
    workload, folder = to_score(workload), RunFolder(out)
    checks.check_playing(recipe, workload)
    checks.check_opponents(recipe, workload)
    recipe = resume.resolved(recipe, workload)
    work = resume.describe_work(recipe, workload, {})
    with folder.lock(), Display(quiet=quiet) as display:
        stored_evaluation.check_work(folder, recipe, work)
        specs = _engine_specs(recipe, workload)
        models = {name: spec.source.record() for name, spec in specs.items()}
        stored_evaluation.check_models(folder, models)
        if folder.evals():
            folder.note(state="finished")
            display.say(f"{out} already holds this evaluation.")
            return folder.evals()[0]
        if remote_runner is None:
            check_gold(recipe, workload)
        with _loaded(recipe, workload, remote_runner, specs, grant) as evaluation, Interrupts():
            policies = evaluation.rollouts.policies
            facts = {name: models[name] | policy.facts for name, policy in policies.items()}
            stored_evaluation.begin(folder, recipe, work | {"policies": facts})
            for name, policy in policies.items():
                folder.keep_tokenizer(name, policy.tokenizer)
            with ending(folder, lambda _: display.say("Stopped. The same command carries on.")):
                _evaluate(folder, evaluation, display)
        display.say(f"Health: {health_line(folder)}")
        display.say(f"Run folder: {out}")
        return folder.evals()[0]


def infer_into(
    path: Path,
    recipe: Recipe,
    workload: Workload,
    remote_runner: Executor | None,
    grant: WorkerGrant | None = None,
) -> dict[str, Any]:
    """Write every task's episodes to `path`, after those already there. No reward is needed."""
    workload = Workload([replace(part, eval=part.train + part.eval) for part in workload.parts])
    checks.check_playing(recipe, workload)
    folder = RunFolder(path.parent)
    with _loaded(recipe, workload, remote_runner, grant=grant) as evaluation:
        tasks, failed = evaluation.episodes // evaluation.samples, 0
        for number, group in _play_into(folder, path, evaluation, Display()):
            if failed == number and all(e.error and not e.skipped for e in group):
                failed += 1
            if failed == min(tasks, MAX_UNSCORED_TASKS):
                path.unlink()
                raise NothingScored(f"Every episode failed: {first_error([group])}.")
    records = (json.loads(line.raw) for line in files.scan_lines(path))
    rows = [(record["reward"], bool(record["error"])) for record in records]
    rewards, errors = zip(*rows, strict=True)
    return {"tasks": tasks, "episodes": len(rows), "errors": sum(errors), "reward": mean(rewards)}


def to_score(workload: Workload) -> Workload:
    """A workload with no evaluation tasks is scored on its training tasks."""
    if workload.eval:
        return workload
    log.warning("No tasks are kept apart for evaluation, so this scores those of env.data.")
    return Workload([replace(part, eval=part.train) for part in workload.parts])


def _evaluate(folder: RunFolder, evaluation: "Evaluation", display: Display) -> None:
    from etude.training.step_log import write_groups

    path, started = folder.episodes_file(0, evaluation=True), time.perf_counter()
    errors = ErrorLog()
    if _needs_masks(evaluation):
        path.unlink(missing_ok=True)
    played = []
    for _, group in _play_into(folder, path, evaluation, display):
        errors.show([group])
        played.append(group)
    size = evaluation.samples
    roles = {part.name: part.env.cls.roles[0] for part in evaluation.rollouts.parts}
    lines = islice(files.scan_lines(path), evaluation.episodes - len(played) * size)
    records = (json.loads(line.raw) for line in lines)
    earlier = [Episode.from_record(r, roles[r.get("part")], folder.path) for r in records]
    groups = [*(earlier[start : start + size] for start in range(0, len(earlier), size)), *played]
    errors.show(groups)
    try:
        summary = evaluation.summary_of(groups)
    except NothingScored:
        path.unlink()  # so that the command begins afresh once the fault is mended
        raise
    if evaluation.recipe.algorithm.prefers:  # only now do the replies have their scores
        write_groups(folder, 0, groups, evaluation=True)
    summary |= _against_opponents(evaluation, display)
    row = {"step": 0, **summary, "seconds": time.perf_counter() - started}
    files.write_lines(folder.evals_file, [row])


def _against_opponents(evaluation: "Evaluation", display: Display) -> dict[str, Any]:
    from etude.training.matches import Matches

    return Matches(evaluation, display).against_opponents(0)


def _needs_masks(evaluation: "Evaluation") -> bool:
    """Whether a teacher may score replies under a format, whose masks no stored episode has."""
    recipe, parts = evaluation.recipe, evaluation.rollouts.parts
    may_ask = any(part.env.cls.play is not Env.play for part in parts)
    return recipe.measures_teacher_kl and (may_ask or recipe.rollout.format is not None)


def _play_into(
    folder: RunFolder, path: Path, evaluation: "Evaluation", display: Display
) -> Iterator[tuple[int, Group]]:
    """Play the tasks that `path` lacks. Yields each one's place and group, once that is stored."""
    samples = evaluation.samples
    tasks, done = evaluation.episodes // samples, _cut_to_whole_groups(path, samples)
    if done:
        display.say(f"{done:,} of {tasks:,} tasks had finished, and are not played again.")
    tick, shown = display.phase("evaluating", (tasks - done) * samples), time.monotonic()
    for number, group in enumerate(evaluation.stream(tick, done), done):
        folder.keep_images(group)
        records = ({"step": 0, "group": number, **episode.record()} for episode in group)
        with files.writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                file.writelines(files.to_json(record) + "\n" for record in records)
        if number + 1 == tasks or time.monotonic() > shown + PROGRESS_SECONDS:
            display.say(f"{number + 1:,} of {tasks:,} tasks")
            shown = time.monotonic()
        yield number, group
    with files.writing(path):
        files.sync(path)


def _cut_to_whole_groups(path: Path, size: int) -> int:
    if not path.exists():
        return 0
    ends = [0, *(line.end for line in files.scan_lines(path))]
    groups = (len(ends) - 1) // size
    os.truncate(path, ends[groups * size])
    return groups


def _engine_specs(recipe: Recipe, workload: Workload) -> dict[str, "EngineSpec"]:
    from etude.training.policies import engine_specs
    from etude.training.sources import sources_for_evaluation

    algorithm = recipe.algorithm
    if algorithm.prefers and algorithm.has_reference and not recipe.scorers:
        raise InputError(
            f"{algorithm.name} measures a model against the one that it was trained from. Name "
            "that in policies.reference.name."
        )
    return engine_specs(recipe, workload, sources_for_evaluation(recipe))


@contextmanager
def _loaded(
    recipe: Recipe,
    workload: Workload,
    remote_runner: Executor | None = None,
    specs: Mapping[str, "EngineSpec"] | None = None,
    grant: WorkerGrant | None = None,
) -> Iterator["Evaluation"]:
    """Load the policies and start the rollouts, for as long as the block lasts."""
    resources = RunResources(recipe)
    with ExitStack() as stack:
        deployment = open_deployment(recipe, stack)

        from etude.training.evaluation import Evaluation
        from etude.training.policies import load_policies
        from etude.training.probe import check_frozen
        from etude.training.rollout_manager import RolloutManager

        specs = specs or _engine_specs(recipe, workload)
        policies = load_policies(recipe, workload, specs, deployment, stack)
        executor = remote_runner or start_executor(
            recipe, workload, policies, deployment, stack, grant
        )
        for policy in policies.values():
            policy.sampler.update_weights(0)
        event_loop = stack.enter_context(EventLoopThread(recipe.rollout.timeout))
        rollouts = RolloutManager(
            recipe, workload, policies, resources, event_loop, executor, deployment.check_health
        )
        check_frozen(recipe, rollouts)
        yield Evaluation(recipe, rollouts)
