"""A control run: play, learn, record; and now and then evaluate and save."""

import logging
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from typing import Any

from etude.control.config import ControlRecipe
from etude.control.env import MASK, BatchEnv, Observation
from etude.control.envs.registry import EnvFactory
from etude.control.evaluation import evaluate, show_evaluation
from etude.control.observations import Inputs
from etude.control.policy import Policy
from etude.control.ppo import PPO
from etude.control.rollout import RolloutCollector, call
from etude.control.seeds import seed_all
from etude.control.spaces import joined, layout_of
from etude.optim.allocator import retained_memory
from etude.optim.devices import choose
from etude.runs import health, monitor, resume, versions
from etude.runs.folder import CONTROL, RunFolder
from etude.runs.interrupts import Interrupts
from etude.runs.lifecycle import CheckpointAndEval
from etude.runs.loggers import Loggers
from etude.runs.recipes import differences, read_table, validate
from etude.system import files

log = logging.getLogger(__name__)

POLICY = "default"
LINE_SECONDS = 2.0


def policy_for(
    env: BatchEnv, recipe: ControlRecipe, given: Mapping[str, Any], step: int = 0
) -> tuple[Policy, Observation]:
    """A new policy that fits the environment, and that one's first observation."""
    seed = seed_all(recipe, "training", step)
    layout = layout_of(getattr(env, "action_space", None))
    first = call(env.reset, seed)
    inputs = Inputs.of(first, recipe.policy, sum(joined(layout, "sizes")))
    return Policy(recipe.policy, inputs, layout, given), first


def run_training(
    recipe: ControlRecipe, out: Path, given: Mapping[str, Any] | None = None, quiet: bool = False
) -> None:
    """`given` has the objects that the recipe only names: `env`, `actor` and `critic`."""
    source, folder = EnvFactory(recipe, (given or {}).get("env")), RunFolder(out)
    recipe = source.resolved()
    with ExitStack() as stack:
        stack.enter_context(folder.lock())
        step = 0
        if resume.holds_steps(folder, CONTROL):
            stored = validate(read_table(folder.recipe_file), ControlRecipe)
            resume.check_same(folder, differences(stored, recipe, out), recipe.steps)
            step = resume.last_whole(folder)
            versions.check_code(folder, {"environment": source.version}, step == recipe.steps)
            if stored.steps != recipe.steps and recipe.optimizer.schedule == "linear":
                log.warning("The learning rate now falls over %d steps.", recipe.steps)
        say = (lambda _: None) if quiet else lambda text: print(text, file=sys.stderr, flush=True)
        if step == recipe.steps and folder.about()["state"] == "finished":
            say(f"{out} has finished its {step} steps. Raise steps to go on.")
        else:
            stack.enter_context(retained_memory())
            stack.enter_context(monitor.telling(say))
            ControlLoop(recipe, source, given or {}, folder, step, say, stack).run()
        say(f"Health:       {health.health_line(folder)}")
        say(f"Run folder:   {folder.path}\nCurve:        {folder.curve_file}")


class ControlLoop:
    def __init__(
        self,
        recipe: ControlRecipe,
        source: EnvFactory,
        given: Mapping[str, Any],
        folder: RunFolder,
        step: int,
        say: Callable[[str], None],
        stack: ExitStack,
    ) -> None:
        self.recipe, self.folder, self.step, self.say = recipe, folder, step, say
        device, _ = choose(recipe.device, "float32")
        env = stack.enter_context(closing(source.make(device, step=step)))
        self.held_out = None
        if recipe.eval.every:
            self.held_out = stack.enter_context(closing(source.make(device, evaluation=True)))
        policy, first = policy_for(env, recipe, given, step)
        if step:
            policy, fresh = Policy.load(folder.checkpoint_path(step) / POLICY, given), policy
            policy.check_fits(fresh)
        self.policy = policy.to(device)
        self.ppo = PPO(policy, recipe)
        self.rollout = RolloutCollector(env, policy, recipe.rollout.length, first)
        count = self.ppo.optimizer.weights.numel()
        say(f"{env.num_envs} of {recipe.env.name} on {device}, training {count:,} parameters")
        if isinstance(first, Mapping) and len(first.keys() - {MASK}) > 1:
            sees = (", ".join(keys) for keys in (policy.inputs.actor, policy.inputs.critic))
            say("The actor sees {}; the critic sees {}.".format(*sees))
        if step:
            self.ppo.optimizer.load(folder.checkpoint_path(step) / POLICY)
            say(f"Carrying on from step {step}, with new episodes.")
        folder.cut_back(step or -1)
        facts = {"kind": CONTROL, "environment": source.version, "device": str(device)}
        facts |= versions.changes_on_resume(folder, facts, step)
        resume.record(folder, recipe, facts, ("torch", "gymnasium"))
        self._loggers = stack.enter_context(Loggers(recipe.logging, folder))
        cadence = recipe.steps, recipe.checkpoint, recipe.eval.every
        self._keeper = CheckpointAndEval(folder, *cadence, self._save, self._evaluate)
        self._interrupts = Interrupts()
        self._unshown: list[dict[str, Any]] = []
        self._start = step, time.monotonic()
        self._shown_at = time.monotonic()

    def run(self) -> None:
        with resume.ending(self.folder, self.say), self._interrupts:
            try:
                if not self.step and self.recipe.policy.normalize:
                    self._look_around()
                self._keeper.after(self.step)
                while self.step < self.recipe.steps:
                    self._train_step()
                    self._keeper.after(self.step)
            except KeyboardInterrupt:
                self._save()
                self._keeper.tidy()
                raise

    def _look_around(self) -> None:
        """One rollout for the normaliser alone, or the first update would fit unscaled inputs."""
        self.rollout.collect()
        self.rollout.episodes()
        self.rollout.normalise()

    def _train_step(self) -> None:
        rollout, step, started = self.rollout, self.step + 1, time.perf_counter()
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
        if due := step == self.recipe.steps or time.monotonic() - self._shown_at > LINE_SECONDS:
            self._show()
        self._keeper.note(row, check=due)

    def _evaluate(self) -> dict[str, Any]:
        assert self.held_out
        started, step, last = time.perf_counter(), self.step, self.step == self.recipe.steps
        row = {"step": step} | evaluate(self.held_out, self.policy, self.recipe, baselines=last)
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
        """One line for the steps since the last."""
        rows, self._unshown, self._shown_at = self._unshown, [], time.monotonic()
        steps, episodes = self.recipe.steps, sum(row["episodes"] for row in rows)
        reward = sum(row["reward"] * row["episodes"] for row in rows if row["episodes"])
        rate = (
            len(rows) * self.rollout.length * self.rollout.count / sum(r["seconds"] for r in rows)
        )
        left = (
            (self._shown_at - self._start[1]) / (self.step - self._start[0]) * (steps - self.step)
        )
        self.say(
            f"step {self.step:>{len(str(steps))}}/{steps}  "
            + (f"reward {reward / episodes:.4g}" if episodes else "no episode ended")
            + f"  {rate:,.0f} actions/s  {timedelta(seconds=round(left))} left"
        )
        self._loggers.check()
