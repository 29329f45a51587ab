"""The training loop, for synchronous and asynchronous RL, SFT and distillation alike.

Whatever a run may do without is a `Callback`. `assembly.py` puts the parts together.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from etude.core.errors import NothingScored, RunError
from etude.runs.lifecycle import Interrupts
from etude.training.rollout_manager import RolloutManager
from etude.training.rollout_queue import RolloutBatch, RolloutQueue
from etude.training.step_log import StepLog
from etude.training.trainer import Trainer


class Callback:
    def before_step(self, step: int) -> None:
        """Called before the samplers get their weights for `step`."""

    def after_rollout(self, batch: RolloutBatch) -> None:
        """Called before the batch is trained on."""

    def between_steps(self, step: int) -> None:
        """Called when `step` steps are done: as the run starts, and after each step."""

    def on_stop(self, step: int) -> None:
        """Called when the run stops early, with the weights of `step` whole."""


@dataclass
class TrainingLoop:
    rollouts: RolloutManager
    queue: RolloutQueue
    trainers: Sequence[Trainer]
    """One for each policy that is trained."""
    log: StepLog
    callbacks: Sequence[Callback]
    step: int
    """The steps done so far, which is also the version of the weights."""
    interrupts: Interrupts = field(default_factory=Interrupts)

    def train_step(self) -> None:
        self.log.start_step()
        for callback in self.callbacks:
            callback.before_step(self.step + 1)

        self.rollouts.sync_weights(self.step)
        batch = self.queue.take(self.step + 1)
        for callback in self.callbacks:
            callback.after_rollout(batch)

        with self.rollouts.while_learning(), ExitStack() as whole_step:

            def defer_signals() -> None:  # once weights have moved, the step must be finished
                whole_step.enter_context(self.interrupts.deferred())

            self.log.start_learning()
            for trainer in self.trainers:
                groups = trainer.compute_advantages(batch)
                self.log.add(trainer.policy, trainer.train(batch, groups, defer_signals))
            defer_signals()
            self.log.write(batch)
            self.step += 1
        self.log.report()

    def run(self, steps: int) -> None:
        with self.interrupts:
            try:
                self._between_steps()
                while self.step < steps:
                    self.train_step()
                    self._between_steps()
            except (KeyboardInterrupt, NothingScored):
                for callback in self.callbacks:
                    callback.on_stop(self.step)
                raise
            except torch.OutOfMemoryError as error:
                raise RunError(
                    "The device ran out of memory. Lower learner.micro_batch_tokens, "
                    "sampler.cache_gb or rollout.max_context, and the same command carries on."
                ) from error

    def _between_steps(self) -> None:
        for callback in self.callbacks:
            callback.between_steps(self.step)
