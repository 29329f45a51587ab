"""The `[optimizer]` table, and the learning rate that it gives each step."""

import math
from typing import Literal, Self

from pydantic import Field, model_validator

from etude.core.settings import Settings

FULL_LR = 2e-5
LORA_LR = 2e-4


class OptimizerConfig(Settings):
    name: Literal["adamw", "muon"] = "adamw"
    """Muon takes the hidden layers' matrices, and leaves embeddings, heads and vectors to AdamW."""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate. By default 2e-5, or 2e-4 with LoRA."""
    value_lr: float = Field(0.03, gt=0)
    """The peak learning rate of PPO's value head."""
    beta1: float = Field(0.9, ge=0, lt=1)
    """Decay of AdamW's running mean of the gradient."""
    beta2: float = Field(0.999, ge=0, lt=1)
    """Decay of AdamW's running mean of the squared gradient."""
    eps: float = Field(1e-8, gt=0)
    """Added to AdamW's denominator."""
    weight_decay: float = Field(0.0, ge=0)
    """Applied to matrices, not to biases and norms."""
    max_grad_norm: float = Field(1.0, ge=0)
    """Longer gradients are scaled down to this. 0 turns clipping off."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the rate rises to `lr`."""
    decay_steps: int | None = Field(None, ge=1)
    """The step after which the rate has fallen all the way. By default, `steps`."""
    final_lr_ratio: float = Field(0.0, ge=0, le=1)
    """Where the fall ends, as a share of `lr`."""

    @model_validator(mode="after")
    def _decay_needs_a_schedule(self) -> Self:
        if self.schedule == "constant" and (self.decay_steps or self.final_lr_ratio):
            key = "decay_steps" if self.decay_steps else "final_lr_ratio"
            raise ValueError(f"optimizer.{key} needs optimizer.schedule = 'linear' or 'cosine'.")
        return self

    def peak(self, lora: bool) -> float:
        """The learning rate after the warm-up."""
        return self.lr or (LORA_LR if lora else FULL_LR)

    def rate(self, step: int, steps: int, lora: bool) -> float:
        """The learning rate of `step`, counted from 1, in a run of `steps`."""
        if step <= self.warmup_steps:
            return self.peak(lora) * step / self.warmup_steps
        if self.schedule == "constant":
            return self.peak(lora)
        span = max((self.decay_steps or steps) - self.warmup_steps, 1)
        progress = min((step - 1 - self.warmup_steps) / span, 1.0)
        remaining = (
            1 - progress if self.schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
        )
        return self.peak(lora) * (self.final_lr_ratio + (1 - self.final_lr_ratio) * remaining)
