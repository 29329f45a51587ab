"""`etude skills learn`, `examples` and `label`: run a curator or a labeller with no training."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.episode import Episode, thread_name
from etude.core.errors import InputError, NothingScored, RunError
from etude.core.policy import Reply, ToolSchema
from etude.core.task import Message, Task
from etude.data.tasks import sample_of
from etude.envs.config import OneEnv
from etude.envs.registry import Environment
from etude.envs.workload import EnvPart, Workload, load_workload
from etude.rollout.live import LiveEpisode
from etude.runs.examples import check_new
from etude.runs.recipes import validate
from etude.runs.stages import final_run
from etude.skills.config import CURATOR, SkillsConfig
from etude.skills.curator import TRIES, Attempt, review
from etude.skills.folder import Folder
from etude.skills.logs import attempts_in
from etude.skills.search import Retriever
from etude.system import files
from etude.training.config import Recipe
from etude.training.offline import run_evaluation

log = logging.getLogger(__name__)

LABELLING = (
    "{}\n\nDo not solve this task. List up to five topics or skills that it needs, as short "
    "phrases between commas."
)


def learn(recipe: Recipe, path: Path, logs: Path | None) -> list[Episode]:
    """Fill a library from the logs, or else from the recipe's training streams, in sequence."""
    config = next((env.skills for env in recipe.env.each() if env.skills.curate), recipe.env.skills)
    library = Folder(path, Retriever(config), "curator")
    library.skills()
    if logs:
        recipe = _only_for(recipe, [CURATOR], max_turns=TRIES)
        attempts = [replace(a, solving=recipe.rollout.solved) for a in attempts_in(final_run(logs))]
        parts = [_reviewing(attempts, library, config)]
    else:
        parts = [_adding_to(part, library) for part in _streams(recipe).parts]
    sequential = {
        "rollout": {"concurrency": 1, "workers": 0},
        "cluster": {"env_workers": 0},
        "eval": {"samples": 1},
    }
    return _play(recipe.changed(**sequential), parts)


def write_examples(recipe: Recipe, dest: Path, count: int | None) -> int:
    """Write each curator's turn whose calls were all valid as a chat. Returns how many."""
    check_new(dest)
    parts = [replace(part, train=sample_of(part.train, count)) for part in _streams(recipe).parts]
    rows = [row for episode in _play(recipe, parts) for row in _chats(episode)]
    if not rows:
        raise InputError("The curator made no turn in which every call was valid.")
    files.write_lines(dest, rows)
    return len(rows)


def write_labels(recipe: Recipe, dest: Path) -> int:
    """Write the rows of env.data, each with the `attributes` that [model] gives it."""
    check_new(dest)
    if recipe.env.parts:
        raise InputError("Label one environment's tasks at a time, and not a mix's.")
    config = recipe.env.model_copy(update={"skills": SkillsConfig(), "eval_fraction": None})
    tasks = load_workload(config, whole=True).train
    if bare := next((task for task in tasks if not task.prompt), None):
        raise InputError(f"Task {bare.id} has no prompt to label.")
    episodes = _play(_only_for(recipe, []), [_part(_Labelling, tasks)])
    rows = []
    for task, episode in zip(tasks, episodes, strict=True):
        if episode.error is None:
            words = (word.strip(" .-*") for word in episode.reply.replace("\n", ",").split(","))
            rows.append({**task.row, "attributes": list(filter(None, words)) or ["none"]})
    if failed := len(tasks) - len(rows):
        log.warning("%d tasks could not be labelled, and are left out.", failed)
    files.write_lines(dest, rows)
    return len(rows)


class _Labelling(Env):
    def reset(self, task: Task) -> str:
        return LABELLING.format(task.messages[-1]["content"].replace("<image>", ""))

    def step(self, action: Action) -> Step:
        return Step(done=True)


def _streams(recipe: Recipe) -> Workload:
    if not all(env.skills.curate for env in recipe.env.each()):
        raise InputError(
            "The recipe has no curator. Set env.skills.curate = true and roles.executor, or give "
            "recorded conversations with --episodes."
        )
    return load_workload(recipe.env)


def _adding_to(part: EnvPart, library: Folder) -> EnvPart:
    """Make a part's streams edit `library`. No reward is used, so no judge is asked."""
    base: Any = part.env.cls

    class Persistent(base):  # type: ignore[misc]
        persistent_library = library
        config = base.config.model_copy(update={"judge_weight": 0})
        asks = base.asks[:-1] if base.config.judge_weight else base.asks

    return replace(part, env=replace(part.env, cls=Persistent, make=Persistent))


def _reviewing(attempts: Sequence[Attempt], library: Folder, config: SkillsConfig) -> EnvPart:
    """An environment whose task i is for the curator to review attempt i."""

    class Reviewing(Env):
        roles = (CURATOR,)

        async def play(self, task: Task, episode: LiveEpisode) -> Step:
            async def ask(messages: list[Message], tools: Sequence[ToolSchema]) -> Reply:
                return (await episode.exchange(CURATOR, messages, tools)).reply

            reviews = await review(library, attempts[int(task.id)], ask, config)
            for turn, result in zip(episode.record.turns, reviews, strict=True):
                turn.info = {"edits": result.edits}
            return Step()

    return _part(Reviewing, [Task(i) for i in range(len(attempts))])


def _chats(episode: Episode) -> Iterator[dict[str, Any]]:
    if episode.error is not None:
        return
    for turn in episode.turns:
        if turn.role == CURATOR and not turn.tool_errors and turn.finish == "stop":
            messages = episode.conversations[thread_name(CURATOR, turn.thread)]
            yield {"messages": messages, "tools": episode.tools}


def _part(cls: type[Env], tasks: list[Task]) -> EnvPart:
    return EnvPart(
        None, Environment(cls, cls, {}, None, (OneEnv(name=cls.__name__), cls), {}), tasks, []
    )


def _play(recipe: Recipe, parts: Sequence[EnvPart]) -> list[Episode]:
    workload = Workload([replace(part, train=[], eval=part.train) for part in parts])
    try:
        groups = run_evaluation(recipe.changed(eval={"tasks": None}), workload)[1]
    except NothingScored as error:
        raise RunError(f"Every episode failed:{str(error).partition(':')[2]}") from error
    return [group[0] for group in groups]


def _only_for(recipe: Recipe, roles: Sequence[str], **rollout: Any) -> Recipe:
    """The recipe with only the policies of these roles, so that no other is loaded."""
    table = recipe.model_dump()
    table["roles"] = {role: name for role, name in recipe.roles.items() if role in roles}
    table["policies"] = {k: v for k, v in table["policies"].items() if k in table["roles"].values()}
    table["rollout"] |= rollout
    # A worker would build the environment anew, and edit a library of its own.
    table["rollout"]["workers"] = table["cluster"]["env_workers"] = 0
    return validate(table, Recipe)
