"""The checks on a run that learns from preferences."""

import math
from collections.abc import Iterator

from etude.runs.health.check import HealthWarning
from etude.runs.health.language import LanguageHealth
from etude.runs.series import (
    Trend,
    finite,
    number,
)

CHANCE_STEPS = 30
PER_TOKEN = ("dpo_norm", "ipo")
"""Those whose implicit reward is a mean over a reply's tokens, and not their sum."""


class PreferenceHealth(LanguageHealth):
    """The checks on a run that learns from preferences: DPO, KTO or a reward model."""

    against_overfitting = (
        "more rows in env.data, or fewer steps",
        "It may be memorising its rows. Add more, make fewer passes over them, and use RUN@best.",
    )

    def warnings(self) -> list[HealthWarning]:
        return [*super().warnings(), *self._at_chance(), *self._chosen_falls()]

    def _at_chance(self) -> Iterator[HealthWarning]:
        accuracies = finite(self.metrics["accuracy"])[-CHANCE_STEPS:]
        if len(accuracies) < CHANCE_STEPS:
            return
        accuracy, error = accuracies.mean(), accuracies.std(ddof=1) / math.sqrt(CHANCE_STEPS)
        if accuracy <= 0.5 + error:
            yield HealthWarning(
                "accuracy",
                "preferences that are not learned",
                "another optimizer.lr, or cleaner rows",
                f"Over the last {CHANCE_STEPS} steps the model agreed with {accuracy:.0%} of the "
                "preferences, which is no better than chance.",
                "Read some with `etude env tasks`. If they are sound, change optimizer.lr.",
            )

    def _chosen_falls(self) -> Iterator[HealthWarning]:
        """Warns if the loss is lowered by making both replies unlikely, which ruins sampling."""
        name, beta = self._setting("algorithm", "name"), number(self._setting("algorithm", "beta"))
        if name == "reward" or not beta:
            return
        log_ratios = self.metrics["chosen_reward"] / beta
        if name not in PER_TOKEN:
            log_ratios = log_ratios / (self.metrics["reply_tokens"] / (1 if name == "kto" else 2))
        if (change := Trend.of(log_ratios).recent) < -1:
            yield HealthWarning(
                "chosen",
                "chosen replies that grow unlikely",
                "a lower optimizer.lr, or a higher algorithm.beta",
                f"The chosen replies have lost about {-change:.3g} nats a token to the reference.",
                "The model may now write neither reply: sample from it. Lower optimizer.lr, raise "
                "algorithm.beta, or run SFT on the chosen replies first.",
            )
