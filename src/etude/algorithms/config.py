"""The `[algorithm]` table. A name stands for a set of defaults, and any key may override them."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from etude.core.errors import suggest
from etude.core.settings import OPERATIONAL, Settings
from etude.system.user_code import split_name

PRESETS: dict[str, dict[str, Any]] = {
    "grpo": {},
    "dr_grpo": {"divide_by_std": False, "aggregation": "constant"},
    "dapo": {"clip_high": 0.28, "refill": 3},
    "gspo": {"loss": "gspo", "aggregation": "sequence"},
    "cispo": {"loss": "cispo"},
    "icepop": {"loss": "icepop"},
    "dppo": {"loss": "dppo", "divide_by_std": False},
    "rloo": {"advantage": "rloo", "aggregation": "constant"},
    "reinforce++": {"advantage": "reinforce++", "kl_estimator": "k1"},
    "ppo": {"advantage": "gae", "kl_estimator": "k1"},
    "distill": {"advantage": "teacher"},
    "sft": {"advantage": "none", "loss": "cross_entropy"},
}
ASYNC_DEFAULT = "dppo"
LOSS_DEFAULTS: dict[str, dict[str, Any]] = {
    "gspo": {"clip": 3e-4, "clip_high": 4e-4, "anchor": "learner"},
    "icepop": {"ratio_min": 0.5},
}

_REWARDED = ("length_penalty", "length_free", "refill")
ADVANTAGE_KEYS = {
    "grpo": (*_REWARDED, "divide_by_std"),
    "rloo": _REWARDED,
    "returns": (*_REWARDED, "divide_by_std", "gamma"),
    "reinforce++": (*_REWARDED, "divide_by_std", "gamma"),
    "gae": (*_REWARDED, "divide_by_std", "gamma", "gae_lambda", "value_weight"),
    "teacher": (),
    "none": (),
}
"""Each advantage, and the keys that it reads."""
_ANCHORED = ("anchor", "max_correction")
LOSS_KEYS = {
    "clip": (*_ANCHORED, "clip", "clip_high", "dual_clip"),
    "gspo": (*_ANCHORED, "clip", "clip_high", "dual_clip"),
    "cispo": (*_ANCHORED, "ratio_min", "ratio_max"),
    "importance": _ANCHORED,
    "icepop": (*_ANCHORED, "ratio_min", "ratio_max"),
    "dppo": (*_ANCHORED, "max_shift", "ratio_penalty"),
    "cross_entropy": (),
}


class AlgorithmConfig(Settings):
    name: str = "grpo"
    """A [whole algorithm](algorithms.md), which sets other keys' defaults. With
    `rollout.max_staleness` above 0, the default is `dppo`."""
    advantage: str = "grpo"
    """`grpo`, `rloo`, `returns`, `reinforce++`, `gae`, or your own as `file.py:name`."""
    loss: str = "clip"
    """`clip`, `gspo`, `cispo`, `importance`, `icepop`, `dppo`, or your own as `file.py:name`."""
    aggregation: Literal["token", "sequence", "task", "constant"] = "token"
    """What counts equally in the loss."""
    epochs: int = Field(1, ge=1)
    """Passes over each step's episodes."""
    minibatches: int = Field(1, ge=1)
    """Optimiser steps in each pass. Each takes whole groups."""
    refill: int = Field(0, ge=0)
    """Rounds in which groups with no signal are dropped, and new tasks played in their place."""
    divide_by_std: bool = True
    """Divide centred advantages by their population standard deviation."""
    gamma: float = Field(1.0, ge=0, le=1)
    """The discount: a turn for `returns`, and a token for `gae` and `reinforce++`."""
    gae_lambda: float = Field(1.0, ge=0, le=1)
    """Lower values trust the value head more, and the episode's own rewards less."""
    value_weight: float = Field(0.5, gt=0)
    """The weight of the value head's squared error."""
    anchor: Literal["sampler", "learner"] = "sampler"
    """What a ratio is taken over: the sampler's probability, or the learner's before the step."""
    max_correction: float = Field(2.0, ge=1)
    """With the learner as anchor, the cap on its ratio to the sampler, which weighs each token."""
    clip: float = Field(0.2, gt=0, le=1)
    """A token with a negative advantage has no gradient once its ratio is below 1 - clip."""
    clip_high: float = Field(0.2, gt=0)
    """One with a positive advantage has none above 1 + clip_high. By default, `clip`."""
    dual_clip: float = Field(3.0, ge=0)
    """One with a negative advantage has none above this either. 0 turns that off."""
    ratio_min: float = Field(0.0, ge=0, lt=1)
    """The low end of the band that `cispo` clips ratios to, and that `icepop` keeps."""
    ratio_max: float = Field(5.0, gt=1)
    """Its high end."""
    max_shift: float = Field(0.2, gt=0, le=1)
    """`dppo` drops a token whose probability has moved this far its advantage's way."""
    ratio_penalty: float = Field(1e-3, ge=0)
    """The weight of `dppo`'s squared log-ratio."""
    kl_weight: float = Field(0.0, ge=0)
    """The weight of a KL penalty towards the model that the run began with."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """`k1` goes into the reward, and the others into the loss."""
    entropy_weight: float = Field(0.0, ge=0)
    """The weight of an entropy bonus."""
    exploration: Annotated[float, OPERATIONAL] = Field(0.3, ge=0)
    """The weight of an entropy bonus for groups whose episodes all fail alike."""
    entropy_floor: Annotated[float, OPERATIONAL] = Field(0.15, gt=0)
    """That bonus fades out as such a group's entropy rises to this many nats a token."""
    retries: Annotated[int, OPERATIONAL] = Field(2, ge=0)
    """Further rounds that a step may play of the tasks on which it is stuck."""
    length_penalty: float = Field(0.0, ge=0)
    """What a reply of `rollout.max_tokens` costs. The cost rises evenly from `length_free`."""
    length_free: int = Field(0, ge=0)
    """The tokens of each reply that cost nothing."""

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        _check_name("name", table.get("name", "grpo"), PRESETS)
        defaults = _defaults(table.get("name", "grpo"), table.get("loss"))
        if "clip" in table and "clip_high" not in PRESETS[table.get("name", "grpo")]:
            defaults["clip_high"] = table["clip"]
        return defaults | table

    @model_validator(mode="after")
    def _every_key_applies(self) -> Self:
        _check_name("advantage", self.advantage, ADVANTAGE_KEYS, own=True)
        _check_name("loss", self.loss, LOSS_KEYS, own=True)
        for part, only in (("advantage", "none"), ("loss", "cross_entropy")):
            if getattr(self, part) == only and not self.is_sft:
                raise ValueError(f"algorithm.{part} = {only!r} needs algorithm.name = 'sft'.")
        if self.name in ("sft", "distill") and self.advantage != PRESETS[self.name]["advantage"]:
            raise ValueError(f"algorithm.advantage cannot be set for {self.name}.")
        if self.is_sft and (self.loss in LOSS_KEYS.keys() - {"cross_entropy"}):
            raise ValueError("sft samples nothing, so its loss is cross_entropy or your own.")
        if self.kl_weight and self.kl_estimator == "k1" and not self.rewarded:
            raise ValueError(f"k1 goes into the reward, and {self.name} has none. Use k2 or k3.")
        if 0 < self.dual_clip <= 1:
            raise ValueError("algorithm.dual_clip must be above 1, or 0 to turn it off.")
        defaults = _defaults(self.name, self.loss)
        for key, reason in self._unread():
            if getattr(self, key) != defaults.get(key, type(self).model_fields[key].default):
                raise ValueError(f"algorithm.{key} has no effect {reason}.")
        return self

    @property
    def is_sft(self) -> bool:
        """Its episodes are read from the data, not sampled."""
        return self.name == "sft"

    @property
    def distils(self) -> bool:
        return self.advantage == "teacher"

    @property
    def rewarded(self) -> bool:
        return self.advantage not in ("teacher", "none")

    @property
    def compares(self) -> bool:
        """An episode is measured against the others of its group."""
        return self.advantage in ("grpo", "rloo", "returns")

    @property
    def has_values(self) -> bool:
        return self.advantage == "gae"

    def _unread(self) -> Iterator[tuple[str, str]]:
        for part, table, own in (
            ("advantage", ADVANTAGE_KEYS, _REWARDED),
            ("loss", LOSS_KEYS, ("anchor",)),
        ):
            chosen = getattr(self, part)
            for key in (key for keys in table.values() for key in keys):
                if key not in table.get(chosen, own):
                    yield key, f"with the {part} {chosen!r} (algorithm.name = {self.name!r})"
        if self.anchor == "sampler":
            yield "max_correction", "unless algorithm.anchor = 'learner'"
        if not self.kl_weight:
            yield "kl_estimator", "while algorithm.kl_weight is 0"
        if not self.length_penalty:
            yield "length_free", "while algorithm.length_penalty is 0"


def renamed(table: dict[str, Any], name: Any) -> dict[str, Any]:
    """A run's own recipe spells out every key, which would leave another `name` no say."""
    old = table.get("name", "grpo")
    if name == old or not isinstance(old, str) or old not in PRESETS:
        return table
    usual = AlgorithmConfig(name=old).model_dump()
    return {key: value for key, value in table.items() if value != usual.get(key)}


def _defaults(name: str, loss: Any) -> dict[str, Any]:
    return PRESETS[name] | LOSS_DEFAULTS.get(str(loss or PRESETS[name].get("loss")), {})


def _check_name(key: str, name: Any, known: dict[str, Any], own: bool = False) -> None:
    if not isinstance(name, str) or not (
        name in known or (own and (":" in name or split_name(name)))
    ):
        hint = suggest(str(name), known) + " Your own is written file.py:name." * own
        raise ValueError(f"algorithm.{key} = {name!r} is not known. {hint}")
