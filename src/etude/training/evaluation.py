"""An evaluation: the same rollouts as in training, with no gradients."""

import math
import random
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from etude.algorithms.groups import traces_of
from etude.algorithms.traces import Trace
from etude.core.engines import SamplingParams
from etude.core.episode import Episode, Group
from etude.core.errors import InputError, NothingScored
from etude.core.policy import ChatPolicy
from etude.core.seeds import derive_seed
from etude.core.task import Task
from etude.data.tasks import sample_of
from etude.rollout.context import RolloutContext
from etude.rollout.groups import GroupRequest
from etude.rollout.policies.endpoint import Endpoint
from etude.rollout.policies.model import ModelPolicy
from etude.training.config import REFERENCE, Recipe
from etude.training.metrics import by_part, first_error, per_token, summarise_evaluation
from etude.training.preferences import ReferenceScorer, RowFigures, evaluate_figures, figures_of
from etude.training.rollout_manager import RolloutManager

LOOKAHEAD = 4
"""Times `rollout.concurrency`, the episodes that may be played while an earlier task is slow."""
GAMES = 50

Casting = Callable[[str], tuple[str, ChatPolicy]]


def _as_served(policy_for_role: Casting) -> Casting:
    def as_served(role: str) -> tuple[str, ChatPolicy]:
        name, policy = policy_for_role(role)
        if isinstance(policy, ModelPolicy):
            policy = replace(policy, keeps_sampled_ids=False)
        return name, policy

    return as_served


@dataclass
class Evaluation:
    recipe: Recipe
    rollouts: RolloutManager
    reference: ReferenceScorer | None = None
    """The run's, if it learns from preferences."""

    def __post_init__(self) -> None:
        if self.reference is None and REFERENCE in self.recipe.scorers:
            self.reference = ReferenceScorer(self.recipe, self.rollouts.policies)
        self._tasks: list[tuple[RolloutContext, Task]] = []
        for part, training_ctx in zip(self.rollouts.parts, self.rollouts.contexts, strict=True):
            ctx = self._for_evaluation(training_ctx)
            self._tasks += [(ctx, task) for task in sample_of(part.eval, self.recipe.eval.tasks)]
        self.samples = 1 if self.recipe.algorithm.is_offline else self.recipe.eval.samples
        self.episodes = len(self._tasks) * self.samples
        self.games = self.recipe.eval.games or min(GAMES, self.episodes)
        """In one `match`."""

    def stream(self, on_episode: Callable[[], None], start: int = 0) -> Iterator[Group]:
        """Each task's group, in order from the task at `start`, as soon as it has finished."""
        seed = derive_seed(self.recipe.seed, "eval")  # the same for every evaluation of a run
        requests = [
            GroupRequest(
                ctx, task, self.samples, derive_seed(seed, i), on_episode=lambda *_: on_episode()
            )
            for i, (ctx, task) in enumerate(self._tasks[start:], start)
        ]
        return self._play(requests, self.samples)

    def match(
        self, cast: Mapping[str, str], seed: int, on_episode: Callable[[], None]
    ) -> list[Episode]:
        """Games with each role played by the policy that `cast` names.

        They are always sampled. Greedy ones repeat, and would count as more evidence than they are.
        """
        temperature = self.recipe.eval.temperature or self.recipe.rollout.temperature
        repeats = math.ceil(self.games / len(self._tasks))
        chosen = random.Random(0).sample(self._tasks * repeats, self.games)
        requests = []
        for i, (ctx, task) in enumerate(chosen):
            ctx = replace(
                ctx,
                policy_for_role=_as_served(partial(self.rollouts.policy_for_role, cast=cast)),
                sampling=replace(ctx.sampling, temperature=temperature),
            )
            requests.append(
                GroupRequest(ctx, task, 1, derive_seed(seed, i), on_episode=lambda *_: on_episode())
            )
        return [episode for (episode,) in self._play(requests, 1)]

    def _play(self, requests: Sequence[GroupRequest], size: int) -> Iterator[Group]:
        rollouts = self.rollouts
        at_once = max(self.recipe.rollout.concurrency // size, 1)
        if self.recipe.deterministic:
            for first in range(0, len(requests), at_once):
                wave = rollouts.groups.play(requests[first : first + at_once])
                yield from rollouts.run_until(rollouts.submit(wave))
            return
        playing: deque[Future[list[Group]]] = deque()
        for request in requests:
            playing.append(rollouts.submit(rollouts.groups.play([request])))
            if len(playing) >= LOOKAHEAD * at_once:
                yield from rollouts.run_until(playing.popleft())
        while playing:
            yield from rollouts.run_until(playing.popleft())

    def run(self, on_episode: Callable[[], None]) -> tuple[dict[str, Any], list[Group]]:
        groups = list(self.stream(on_episode))
        return self.summary_of(groups), groups

    def summary_of(self, groups: Sequence[Group]) -> dict[str, Any]:
        algorithm = self.recipe.algorithm
        name, totals = self._token_measure(groups)
        figures = self._preference_figures(groups) if algorithm.prefers else {}
        roles = [role for part in self.rollouts.parts for role in part.env.cls.roles]
        trained, solved = self.recipe.trained_roles(roles), self.recipe.rollout.solved

        def summarise(chosen: Sequence[Group]) -> dict[str, Any]:
            summary = summarise_evaluation(chosen, solved, algorithm.rewarded, trained)
            if algorithm.prefers:
                summary |= evaluate_figures([figures[id(g)] for g in chosen if id(g) in figures])
            return summary | (per_token(name, [totals[id(g)] for g in chosen]) if name else {})

        summary = by_part(groups, summarise)
        if summary["unscored"] == summary["episodes"]:
            raise NothingScored(f"No evaluation episode was scored: {first_error(groups)}.")
        return summary

    def _for_evaluation(self, ctx: RolloutContext) -> RolloutContext:
        config = self.recipe.eval
        temperature = config.temperature
        if temperature is None:
            sampled = config.samples > 1 or self.recipe.measures_teacher_kl
            temperature = ctx.sampling.temperature if sampled else 0.0
        players = (ctx.policy_for_role(role)[1] for role in ctx.env_class.roles)
        if config.top_k and any(isinstance(player, Endpoint) for player in players):
            raise InputError("eval.top_k cannot be sent to an OpenAI-compatible endpoint.")
        sampling = SamplingParams(
            ctx.sampling.max_tokens,
            temperature,
            config.top_k,
            config.top_p,
            ctx.sampling.stop,
            format=ctx.sampling.format,
            thinking_budget=ctx.sampling.thinking_budget,
            reports_masks=self.recipe.algorithm.distils,
        )
        # Evaluation reports the environment's own reward: `on_truncation` is a device for training.
        rollout = ctx.config.model_copy(update={"on_truncation": "keep"})
        as_served = _as_served(ctx.policy_for_role)
        return replace(
            ctx, policy_for_role=as_served, sampling=sampling, config=rollout, evaluates=True
        )

    def _token_measure(self, groups: Sequence[Group]) -> tuple[str, dict[int, list[float]]]:
        """The name of the algorithm's own measure, and each group's sum of it and its tokens."""
        recipe, sampling = self.recipe, self._tasks[0][0].sampling
        plain = sampling.temperature > 0 and not sampling.top_k and sampling.top_p == 1
        distils = recipe.measures_teacher_kl and plain
        if not recipe.algorithm.is_sft and not distils:
            return "", {}
        totals = {id(group): [0.0, 0.0] for group in groups}

        def scorer(episode: Episode) -> str:
            return recipe.teacher_of(episode.part) if distils else recipe.policy_of(episode.role)

        for name, traces in self._traces_by(scorer, groups).items():
            data = [trace.datum() for _, trace in traces]
            learner = self.rollouts.policies[name].learner
            scored = learner.forward(data, sampling.temperature if distils else 1.0)
            for (group, trace), logprobs in zip(traces, scored.logprobs, strict=True):
                sampled = trace.inputs.get("sampled_logprobs", np.zeros(1))
                totals[id(group)][0] += float(sampled.sum() - logprobs.sum())
                totals[id(group)][1] += trace.size
        return "teacher_kl" if distils else "loss", totals

    def _preference_figures(self, groups: Sequence[Group]) -> dict[int, RowFigures]:
        """What the model makes of each preference, by its group's `id`."""
        recipe = self.recipe
        figures: dict[int, RowFigures] = {}
        for name, found in self._traces_by(lambda e: recipe.policy_of(e.role), groups).items():
            random.Random(0).shuffle(found)  # KTO mismatches neighbours, which may share a prompt
            traces = [trace for _, trace in found]
            if self.reference:
                self.reference.add_inputs(traces, name)
            output = self.rollouts.policies[name].learner.forward([t.datum() for t in traces], 1.0)
            rows = figures_of(traces, output, recipe.algorithm)
            figures |= {id(group): row for (group, _), row in zip(found, rows, strict=True)}
        return figures

    def _traces_by(
        self, scorer: Callable[[Episode], str], groups: Sequence[Group]
    ) -> dict[str, list[tuple[Group, Trace]]]:
        """The first role's traces, each with its group, by the policy that is to score them."""
        found = defaultdict(list)
        for group in groups:
            for trace in traces_of(group, group[0].role, self.recipe.algorithm):
                if trace.turns:
                    found[scorer(trace.episode)].append((group, trace))
        return found
