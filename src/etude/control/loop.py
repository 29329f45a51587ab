"""The control training loop: collect a rollout, update, log; now and then evaluate and save."""

import logging
import sys
import time
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from etude.control.config import ControlRecipe
from etude.control.env import MASK, BatchEnv, Observation
from etude.control.envs.registry import EnvFactory, closing_env
from etude.control.evaluation import evaluate, show_evaluation
from etude.control.observations import Inputs
from etude.control.policy import Policy
from etude.control.ppo import PPO
from etude.control.rollout import RolloutCollector, call_env
from etude.control.seeds import seed_all, seeded
from etude.control.spaces import joined, layout_of
from etude.optim.allocator import retained_memory
from etude.optim.devices import choose
from etude.runs import health, lifecycle, monitor, versions
from etude.runs.folder import CONTROL, RunFolder
from etude.runs.loggers import Loggers
from etude.runs.recipes import differences, read_table, validate
from etude.system import files

log = logging.getLogger(__name__)

POLICY = "default"
LINE_SECONDS = 2.0


def policy_for(
    env: BatchEnv, recipe: ControlRecipe, objects: Mapping[str, Any], step: int = 0
) -> tuple[Policy, Observation]:
    """Reset the environment. Returns a new policy that fits it, and its first observation."""
    seed = seed_all(recipe, "training", step)
    layout = layout_of(getattr(env, "action_space", None))
    first = call_env(env.reset, seed)
    inputs = Inputs.of(first, recipe.policy, sum(joined(layout, "sizes")))
    with torch.device("cpu"):  # Genesis makes its GPU torch's default device
        return Policy(recipe.policy, inputs, layout, objects), first


def run_training(
    recipe: ControlRecipe, out: Path, objects: Mapping[str, Any] | None = None, quiet: bool = False
) -> None:
    """Train, or resume the run in `out`. `objects` may hold `env`, `actor` and `critic`."""

    def say(text: str) -> None:
        if not quiet:
            print(text, file=sys.stderr, flush=True)

    objects = objects or {}
    factory = EnvFactory(recipe, objects.get("env"))
    recipe = factory.resolved()
    folder = RunFolder(out)
    with ExitStack() as stack:
        stack.enter_context(folder.lock())
        step = _resume_step(folder, recipe, factory)
        if not lifecycle.is_finished(folder, step, recipe.steps, say):
            stack.enter_context(retained_memory())
            stack.enter_context(monitor.showing_lines(say))
            ControlLoop(recipe, factory, objects, folder, step, say, stack).run()
        say(f"Health:       {health.health_line(folder)}")
        say(f"Run folder:   {folder.path}\nCurve:        {folder.curve_file}")


def _resume_step(folder: RunFolder, recipe: ControlRecipe, factory: EnvFactory) -> int:
    """The step to carry on from, or 0. A folder that holds another run is refused."""
    if not lifecycle.has_steps(folder, CONTROL):
        return 0
    stored = validate(read_table(folder.recipe_file), ControlRecipe)
    lifecycle.check_resumable(folder, differences(stored, recipe, folder.path), recipe.steps)
    step = lifecycle.resume_step(folder)
    versions.check_code(folder, {"environment": factory.version}, step == recipe.steps)
    if stored.steps != recipe.steps and recipe.optimizer.schedule == "linear":
        log.warning("The learning rate now falls over %d steps.", recipe.steps)
    return step


class ControlLoop:
    """Builds the environments, the policy and PPO, and trains from `step` to the recipe's end."""

    def __init__(
        self,
        recipe: ControlRecipe,
        factory: EnvFactory,
        objects: Mapping[str, Any],
        folder: RunFolder,
        step: int,
        say: lifecycle.Say,
        stack: ExitStack,
    ) -> None:
        self.recipe, self.folder, self.step, self.say = recipe, folder, step, say
        device, _ = choose(recipe.device, "float32")
        env = stack.enter_context(closing_env(factory.make(device, step=step)))
        self.eval_env, self._shares_env, eval_every = None, False, recipe.eval.every
        if eval_every:
            self.eval_env, self._shares_env = factory.for_evaluation(env, device)
            stack.enter_context(closing_env(self.eval_env))
            if self._shares_env and not recipe.eval.shared:
                eval_every = recipe.steps
        policy, first = policy_for(env, recipe, objects, step)
        if step:
            saved = Policy.load(folder.checkpoint_path(step) / POLICY, objects)
            saved.check_fits(policy)
            policy = saved
        self.policy = policy.to(device)
        self.ppo = PPO(policy, recipe)
        self.rollout = RolloutCollector(env, policy, recipe.rollout.length, first)
        count = self.ppo.optimizer.weights.numel()
        say(f"{env.num_envs} of {recipe.env.name} on {device}, training {count:,} parameters")
        if isinstance(first, Mapping) and len(first.keys() - {MASK}) > 1:
            actor, critic = ", ".join(policy.inputs.actor), ", ".join(policy.inputs.critic)
            say(f"The actor sees {actor}; the critic sees {critic}.")
        if step:
            self.ppo.optimizer.load(folder.checkpoint_path(step) / POLICY)
            say(f"Carrying on from step {step}, with new episodes.")
        facts = {"kind": CONTROL, "environment": factory.version, "device": str(device)}
        lifecycle.begin(folder, recipe, facts, ("torch", "gymnasium"), step or None)
        self._loggers = stack.enter_context(Loggers(recipe.logging, folder))
        self._between_steps = lifecycle.CheckpointAndEval(
            folder, recipe.steps, recipe.checkpoint, eval_every, self._save, self._evaluate
        )
        self._interrupts = lifecycle.Interrupts()
        self._unshown: list[dict[str, Any]] = []
        self._first_step = step
        self._started_at = self._shown_at = time.monotonic()

    def run(self) -> None:
        with lifecycle.ending(self.folder, self.say), self._interrupts:
            try:
                if not self.step and self.recipe.policy.normalize:
                    self._warm_up_normalisers()
                self._between_steps.after(self.step)
                while self.step < self.recipe.steps:
                    self._train_step()
                    self._between_steps.after(self.step)
            except KeyboardInterrupt:
                self._save()
                self._between_steps.tidy()
                raise

    def _warm_up_normalisers(self) -> None:
        """Play one rollout that is not trained on, or the first update would fit raw inputs."""
        self.rollout.collect()
        self.rollout.episodes()
        self.rollout.normalise()

    def _train_step(self) -> None:
        rollout, step = self.rollout, self.step + 1
        started = time.perf_counter()
        rollout.collect()
        row = {"step": step, **rollout.episodes()}
        row["env_steps"] = step * rollout.length * rollout.count
        batch = rollout.batch(self.recipe.algorithm)
        row |= {"env_seconds": rollout.env_seconds, "learner_wait": time.perf_counter() - started}
        with self._interrupts.deferred():
            row |= self.ppo.update(batch, step)
            rollout.normalise()
            row["seconds"] = time.perf_counter() - started
            files.append_line(self.folder.metrics_file, row, sync=False)
            self.step = step
        self._unshown.append(row)
        due = step == self.recipe.steps or time.monotonic() - self._shown_at > LINE_SECONDS
        if due:
            self._show()
        self._between_steps.note(row, check=due)

    def _evaluate(self) -> dict[str, Any]:
        assert self.eval_env
        started, step = time.perf_counter(), self.step
        is_last = step == self.recipe.steps
        video = self.folder.video_file(step)
        scores = evaluate(self.eval_env, self.policy, self.recipe, baselines=is_last, video=video)
        row = {"step": step} | scores
        if self._shares_env and not is_last:
            with seeded(self.recipe, "restart", step) as seed:
                self.rollout.restart(call_env(self.rollout.env.reset, seed))
        files.append_line(self.folder.evals_file, row | {"seconds": time.perf_counter() - started})
        self.say(f"evaluation at step {step}: {show_evaluation(row)}")
        return row

    def _save(self) -> None:
        if self.step and not self.folder.checkpoint_path(self.step).exists():
            files.sync(self.folder.metrics_file)
            with self.folder.saving(self.step) as partial_path:
                self.policy.save(partial_path / POLICY)
                self.ppo.optimizer.save(partial_path / POLICY)

    def _show(self) -> None:
        """Print one line for the steps since the last."""
        rows, steps = self._unshown, self.recipe.steps
        self._unshown = []
        self._shown_at = time.monotonic()
        episodes = sum(row["episodes"] for row in rows)
        total = sum(row["reward"] * row["episodes"] for row in rows if row["episodes"])
        reward = f"reward {total / episodes:.4g}" if episodes else "no episode ended"
        actions = len(rows) * self.rollout.length * self.rollout.count
        rate = actions / sum(row["seconds"] for row in rows)
        step_seconds = (self._shown_at - self._started_at) / (self.step - self._first_step)
        left = timedelta(seconds=round(step_seconds * (steps - self.step)))
        count = f"{self.step:>{len(str(steps))}}/{steps}"
        self.say(f"step {count}  {reward}  {rate:,.0f} actions/s  {left} left")
        self._loggers.check()
