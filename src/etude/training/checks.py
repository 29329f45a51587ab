"""Checking a recipe against its environments and tasks, before any model loads."""

import logging
from difflib import get_close_matches

from etude.algorithms.losses import LOSSES
from etude.core.errors import InputError, suggest
from etude.data.chats import solution_of
from etude.data.conversations import template_kwargs
from etude.data.preferences import SIDES
from etude.data.tasks import sample_of
from etude.envs.chat import Chat
from etude.envs.workload import Workload, validate_tasks
from etude.model.config import DEFAULT_POLICY
from etude.rollout.config import RolloutConfig
from etude.sandbox.pool import require_isolation
from etude.skills.config import EXECUTOR, JUDGE
from etude.training.config import Recipe

log = logging.getLogger(__name__)

SAMPLING_KEYS = (
    *("group_size", "max_tokens", "max_turns", "on_truncation", "temperature", "stop"),
    *("json_schema", "regex", "choice", "thinking_budget"),
)
MAX_IMBALANCE = 1.5
FEW_GAMES = 20


def check_playing(recipe: Recipe, workload: Workload, needs_policies: bool = True) -> None:
    """Check that episodes can be played, and if `needs_policies`, that asked roles have one."""
    check_template_kwargs(recipe, workload)
    if recipe.algorithm.is_offline:
        return
    for part in workload.parts:
        validate_tasks(part)
        uncast = set(part.env.declared("asks")) - set(recipe.roles)
        if needs_policies and uncast:
            role = min(uncast)
            message = (
                f"The environment asks the role {role}, and the model in training must not be its "
                f"own. Set roles.{role} = 'NAME', and name a model or an endpoint in "
                "[policies.NAME]."
            )
            if part.env.wrapped and role == JUDGE:
                message += " Or set env.skills.judge_weight = 0."
            raise InputError(message)
    # Where `asks` depends on the environment's keys, casting a role without its key does nothing.
    if all(isinstance(part.env.cls.asks, property) for part in workload.parts):
        asked = {role for part in workload.parts for role in part.env.declared("asks")}
        for role in sorted(set(recipe.roles) - asked - set(workload.roles)):
            log.warning(
                "roles.%s is cast, but with these [env] keys the environment does not ask it. "
                "`etude env list` shows its keys.",
                role,
            )
    plays_here = not (recipe.cluster.address and recipe.cluster.env_workers)
    if plays_here and any(part.env.declared("needs_sandbox") for part in workload.parts):
        require_isolation(recipe.sandbox)
    if recipe.sandbox.backend == "unisolated":
        log.warning(
            "sandbox.backend = 'unisolated': the model's code runs with all of your rights."
        )


def check_template_kwargs(recipe: Recipe, workload: Workload) -> None:
    """A run has one chat template, so a row may ask only for the settings that the recipe gives."""
    for part in workload.parts:
        roles = part.env.cls.roles  # still a property, if the environment is not to be played
        policy = DEFAULT_POLICY if isinstance(roles, property) else recipe.policy_of(roles[0])
        given = recipe.models[policy].chat_template_kwargs
        for task in (*part.train, *part.eval):
            for key, value in template_kwargs(task.row).items():
                if given.get(key) != value:
                    raise InputError(
                        f"Task {task.id} asks its chat template for {key} = {value!r:.60}, and a "
                        f"run has one setting for all. Set model.chat_template_kwargs.{key} to "
                        "that, with other rows in a run of their own, or remove the column."
                    )


def check_training(recipe: Recipe, workload: Workload) -> None:
    algorithm, rollout = recipe.algorithm, recipe.rollout
    _check_matches(recipe, workload)
    if (algorithm.compares or algorithm.refill) and rollout.group_size < 2:
        who = algorithm.name if algorithm.compares else "algorithm.refill"
        raise InputError(
            f"{who} compares the episodes of a group, so rollout.group_size must be at least 2."
        )
    if not recipe.cluster.colocated and not rollout.max_staleness and not algorithm.is_offline:
        log.warning(
            "With rollout.max_staleness = 0, samplers and learners wait for each other. Set it to "
            "2, say, to keep both busy."
        )
    if recipe.sampler.quantization and algorithm.loss not in LOSSES:
        log.warning(
            "With sampler.quantization the samples are not quite the learner's own. Your loss "
            "must weigh each token by its ratio to `sampled_logprobs`, as the built-in ones do."
        )
    if algorithm.rewarded and any(issubclass(part.env.cls, Chat) for part in workload.parts):
        raise InputError(
            f"The environment chat gives no reward, which {algorithm.name} needs. For a reward "
            "model's or a judge's, set env.name = 'scored'."
        )
    for part in workload.parts:
        if workload.eval and not part.eval:
            log.warning(
                "env.parts.%s has no evaluation tasks, so evaluations leave it out.", part.name
            )
        kinds = [{task.answer is None for task in tasks} for tasks in (part.train, part.eval)]
        if algorithm.is_sft and kinds == [{True}, {False}]:
            log.warning(
                "The training rows are chats and the evaluation rows are bare answers, so the "
                "validation loss says little. Set env.eval_data to chats, or use env.eval_fraction."
            )
    if algorithm.is_offline:
        # Not refused, so that one recipe can serve SFT and then RL.
        unread = [k for k in SAMPLING_KEYS if getattr(rollout, k) != getattr(RolloutConfig(), k)]
        if unread:
            keys = ", ".join(unread)
            log.warning("%s samples nothing, so it does not read rollout.%s.", algorithm.name, keys)
    if algorithm.learns_from == "labels":
        _check_balance(recipe, workload)
    if algorithm.teaches_itself:
        _check_hints(recipe, workload)


def check_opponents(recipe: Recipe, workload: Workload) -> None:
    if recipe.eval.opponents:
        _check_duel("eval.opponents", recipe, workload)


def _check_matches(recipe: Recipe, workload: Workload) -> None:
    config, has_past = recipe.eval, any(model.past for model in recipe.models.values())
    if config.rating or config.opponents:
        key = "eval.rating" if config.rating else "eval.opponents"
        _check_duel(key, recipe, workload)
        if config.every and not workload.eval:
            raise InputError(f"{key} plays the evaluation tasks, and there are none.")
    if config.rating and not has_past:
        raise InputError("eval.rating rates [model], which is not trained here.")
    for role in recipe.trained_roles(workload.roles):
        if (name := recipe.policy_of(role)) in config.opponents:
            raise InputError(
                f"eval.opponents must stay fixed, and {name!r} is trained. Name its starting model "
                "under [policies] with no role, or set eval.rating."
            )
    plays = config.opponents or (has_past and workload.is_duel and config.rating is not False)
    tasks = sum(len(sample_of(part.eval, config.tasks)) for part in workload.parts)
    if plays and config.every and not config.games and 0 < tasks * config.samples < FEW_GAMES:
        log.warning(
            "With so few evaluation tasks, a match is %d games, and its result is mostly luck. "
            "Set eval.games to play each task several times.",
            2 * tasks * config.samples,
        )


def _check_duel(key: str, recipe: Recipe, workload: Workload) -> None:
    if recipe.algorithm.is_offline:
        raise InputError(f"{key} needs games, and {recipe.algorithm.name} plays none.")
    if not workload.is_duel:
        raise InputError(
            f"{key} needs a game of two roles, and this environment has: "
            f"{', '.join(workload.roles)}. For gomoku, set env.opponent=policy."
        )


def _check_hints(recipe: Recipe, workload: Workload) -> None:
    """Refuse a self-distillation whose teacher would see no more than its student."""
    column = recipe.algorithm.solution_column
    if column:
        lacking = [task for task in workload.train if not solution_of(task, column)]
        if len(lacking) == len(workload.train):
            hint = suggest(column, map(str, lacking[0]))
            raise InputError(f"algorithm.solution_column: no task has a {column!r}. {hint}")
        if lacking:
            log.warning("%d tasks have no %r, such as %s.", len(lacking), column, lacking[0].id)
    elif any(issubclass(part.env.cls, Chat) for part in workload.parts):
        raise InputError(
            "The environment chat gives no reward or feedback, so self_distill needs worked "
            "solutions. Name their column in algorithm.solution_column."
        )


def _check_balance(recipe: Recipe, workload: Workload) -> None:
    """KTO needs both kinds of reply, and weights that make them count about equally."""
    good, bad = (sum(side in task.answer for task in workload.train) for side in SIDES)
    if not (good and bad):
        raise InputError(
            f"Every training reply is labelled {'true' if good else 'false'}, and kto needs both "
            "kinds. For good replies alone, use algorithm.name = 'sft'."
        )
    weights = recipe.algorithm.model_dump(include={"desirable_weight", "undesirable_weight"})
    ratio = good * weights["desirable_weight"] / (bad * weights["undesirable_weight"])
    if not 1 / MAX_IMBALANCE <= ratio <= MAX_IMBALANCE:
        key = "undesirable_weight" if ratio > 1 else "desirable_weight"
        log.warning(
            "There are %d good replies and %d bad ones. With algorithm.%s = %.2g they would count "
            "equally.",
            good,
            bad,
            key,
            weights[key] * max(ratio, 1 / ratio),
        )


def trained_policies(recipe: Recipe, workload: Workload) -> set[str]:
    """The policies that take turns and are not frozen. One that is only asked is never trained."""
    roles = workload.roles
    for role in set(recipe.roles) - set(roles):  # it may only be asked, which cannot be checked
        if meant := get_close_matches(role, set(roles) - set(recipe.roles), n=1, cutoff=0.8):
            raise InputError(f"roles.{role}: the environment has no such role. Is it {meant[0]!r}?")
    acting = {recipe.policy_of(role) for role in roles} - {*recipe.scorers}
    for name, config in recipe.models.items():
        if config.past and config.past not in acting:
            raise InputError(f"The policy {config.past!r} plays no role, so it has no past selves.")
        if config.lora_rank and name not in acting and not config.past:
            raise InputError(
                f"The policy {name!r} sets lora_rank, but plays none of the roles that take turns "
                f"({', '.join(roles)}), so it would not be trained. Check [roles]."
            )
    trained = {name for name in acting if recipe.models[name].is_trainable}
    if not trained:
        raise InputError(
            "Every policy that takes turns is frozen, an endpoint or a script, so there is nothing "
            "to train."
        )
    if any(part.env.wrapped for part in workload.parts) and recipe.policy_of(EXECUTOR) in trained:
        raise InputError("The executor must be frozen. Give roles.executor a policy of its own.")
    if recipe.curriculum.thins and recipe.policy_of(roles[0]) not in trained:
        raise InputError(
            f"[curriculum] goes by the first role's reward, and {roles[0]} is not trained."
        )
    return trained
