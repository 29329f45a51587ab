"""The `[algorithm]` table. A name stands for a set of defaults, and any key may override them.

The table is flat. Besides the keys here, it has those that the estimators and losses declare.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import Field, create_model, model_validator

from etude.algorithms.distillation import TopKLoss
from etude.algorithms.estimators import ESTIMATORS, Estimator, SelfTeacher
from etude.algorithms.losses import LOSSES, PolicyLoss
from etude.core.errors import suggest
from etude.core.settings import OPERATIONAL, Refers, Settings
from etude.core.task import RowKind
from etude.system.user_code import split_name

S = TypeVar("S", bound=Settings)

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
    "self_distill": {"advantage": "self_teacher", "loss": "forward_kl"},
    "sft": {"advantage": "none", "loss": "cross_entropy"},
    **{
        name: {"advantage": "none", "loss": name, "aggregation": "sequence"}
        for name in ("dpo", "dpo_norm", "ipo", "kto", "reward")
    },
}
ASYNC_DEFAULT = "dppo"
REWARD_KEYS = ("length_penalty", "length_free", "refill")
"""The keys that apply to every estimator that learns from rewards, and to no other."""


def _describe_choices(names: list[str]) -> str:
    return "".join(f"`{name}`, " for name in names) + "or your own as `file.py:name`."


class _MainKeys(Settings):
    name: str = "grpo"
    """A [whole algorithm](algorithms.md), which sets other keys' defaults. With
    `rollout.max_staleness` above 0, the default is `dppo`."""
    advantage: Annotated[str, Refers.CODE] = Field(
        "grpo", description=_describe_choices([n for n, e in ESTIMATORS.items() if e.rewarded])
    )
    loss: Annotated[str, Refers.CODE] = Field(
        "clip",
        description=_describe_choices([n for n, c in LOSSES.items() if c.learns_from == "tasks"]),
    )
    aggregation: Literal["token", "sequence", "task", "constant"] = "token"
    """What counts equally in the loss."""
    epochs: int = Field(1, ge=1)
    """Passes over each step's episodes."""
    minibatches: int = Field(1, ge=1)
    """Optimiser steps in each pass. Each takes whole groups."""
    refill: int = Field(0, ge=0)
    """Rounds in which groups with no signal are dropped, and new tasks played in their place."""


def _declared_keys(*parts: type[Settings]) -> dict[str, Any]:
    """The keys of some estimators or losses. A shared key is as the first of them declares it."""
    keys: dict[str, Any] = {}
    for part in parts:
        for key, field in part.model_fields.items():
            keys.setdefault(key, (field.annotation, field))
    return keys


_ESTIMATOR_KEYS = _declared_keys(*ESTIMATORS.values())
_LOSS_KEYS = _declared_keys(*LOSSES.values())

if TYPE_CHECKING:

    class _DeclaredKeys(_MainKeys):
        # The only ones that are read outside the classes that declare them.
        anchor: str = "sampler"
        divide_by_std: bool = True
        teachers: dict[str, str] = {}
        solution_column: str | None = None

else:
    _DeclaredKeys = create_model("Keys", __base__=_MainKeys, **_ESTIMATOR_KEYS, **_LOSS_KEYS)


class AlgorithmConfig(_DeclaredKeys):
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
        name = table.get("name", "grpo")
        _check_name("name", name, PRESETS)
        return _defaults(name, table) | table

    @model_validator(mode="after")
    def _every_key_applies(self) -> Self:
        _check_name("advantage", self.advantage, ESTIMATORS, allow_custom=True)
        _check_name("loss", self.loss, LOSSES, allow_custom=True)
        if self._estimator_class.offline and not self.is_offline:
            raise ValueError(
                f"algorithm.advantage = {self.advantage!r} needs algorithm.name = 'sft'."
            )
        self._check_loss()
        preset_advantage = PRESETS[self.name].get("advantage", "grpo")
        if self.advantage != preset_advantage and not ESTIMATORS[preset_advantage].rewarded:
            raise ValueError(f"algorithm.advantage cannot be set for {self.name}.")
        if self.kl_weight and self.kl_estimator == "k1" and not self.rewarded:
            raise ValueError(f"k1 goes into the reward, and {self.name} has none. Use k2 or k3.")
        defaults = _defaults(self.name, {"advantage": self.advantage, "loss": self.loss})
        for key, reason in self._unread_keys():
            if getattr(self, key) != defaults.get(key, type(self).model_fields[key].default):
                raise ValueError(f"algorithm.{key} has no effect {reason}.")
        return self

    def estimator(self) -> Estimator:
        """The chosen estimator with its keys. A user's function has the base class's needs."""
        return self._build(self._estimator_class)

    def policy_loss(self) -> PolicyLoss:
        """The chosen loss with its keys. A user's function has the base class's needs."""
        return self._build(self._loss_class)

    @property
    def learns_from(self) -> RowKind:
        return preset_loss(self.name).learns_from

    @property
    def is_offline(self) -> bool:
        """Whether episodes are read from the data, not sampled."""
        return self.learns_from != "tasks"

    @property
    def is_sft(self) -> bool:
        return self.learns_from == "chats"

    @property
    def prefers(self) -> bool:
        """Whether it learns from preferences."""
        return self.learns_from in ("pairs", "labels")

    @property
    def classifies(self) -> bool:
        """Whether it trains a reward model."""
        return preset_loss(self.name).classifies

    @property
    def has_reference(self) -> bool:
        """Whether it compares the model's log-probs with a reference's."""
        is_implicit = self.prefers and not self.classifies
        return self.kl_weight > 0 or is_implicit or self.teaches_itself

    @property
    def teaches_itself(self) -> bool:
        return issubclass(self._estimator_class, SelfTeacher)

    @property
    def distils(self) -> bool:
        return self._estimator_class.distils

    @property
    def rewarded(self) -> bool:
        return self._estimator_class.rewarded

    @property
    def compares(self) -> bool:
        return self._estimator_class.compares

    @property
    def has_values(self) -> bool:
        return self._estimator_class.has_values

    @property
    def _estimator_class(self) -> type[Estimator]:
        return ESTIMATORS.get(self.advantage, Estimator)

    @property
    def _loss_class(self) -> type[PolicyLoss]:
        return LOSSES.get(self.loss, PolicyLoss)

    def _check_loss(self) -> None:
        loss = self._loss_class
        if issubclass(loss, TopKLoss) and not self.distils:
            raise ValueError(
                f"algorithm.loss = {self.loss!r} needs a teacher: set algorithm.name to 'distill' "
                "or 'self_distill'."
            )
        wanted = loss.learns_from, loss.classifies
        if self.loss not in LOSSES or wanted == (self.learns_from, self.classifies):
            return
        if loss.learns_from == "tasks":
            own = PRESETS[self.name]["loss"]
            raise ValueError(f"{self.name} samples nothing, so its loss is {own} or your own.")
        name = next(name for name, keys in PRESETS.items() if keys.get("loss") == self.loss)
        raise ValueError(f"algorithm.loss = {self.loss!r} needs algorithm.name = {name!r}.")

    def _build(self, part: type[S]) -> S:
        keys = {key: getattr(self, key) for key in part.model_fields}
        return cast(S, part.model_construct(**keys))

    def _unread_keys(self) -> Iterator[tuple[str, str]]:
        """Each key that this algorithm would not read, with the reason."""
        preset = f"(algorithm.name = {self.name!r})"
        for key in _ESTIMATOR_KEYS if self.rewarded else (*REWARD_KEYS, *_ESTIMATOR_KEYS):
            if key not in self._estimator_class.model_fields:
                yield key, f"with the advantage {self.advantage!r} {preset}"
        # With the learner as anchor, a user's function is given `old_logprobs`.
        read = self._loss_class.model_fields if self.loss in LOSSES else ["anchor"]
        for key in _LOSS_KEYS:
            if key not in read:
                yield key, f"with the loss {self.loss!r} {preset}"
        if self.prefers:
            for key in ("aggregation", "kl_weight", "entropy_weight"):
                yield key, f"on preferences {preset}"
        if self.anchor == "sampler":
            yield "max_correction", "unless algorithm.anchor = 'learner'"
        if not self.divide_by_std:
            yield "divide_in_games", "while algorithm.divide_by_std is false"
        if not self.kl_weight:
            yield "kl_estimator", "while algorithm.kl_weight is 0"
        if not self.length_penalty:
            yield "length_free", "while algorithm.length_penalty is 0"


def preset_loss(name: str) -> type[PolicyLoss]:
    """The loss that an algorithm's name stands for, which says what its data holds."""
    return LOSSES[PRESETS.get(name, {}).get("loss", "clip")]


def renamed(table: dict[str, Any], name: Any) -> dict[str, Any]:
    """The table without its old name's defaults, so that a new `name` can set its own.

    A run's stored recipe spells out every key, which would leave another name no say.
    """
    old = table.get("name", "grpo")
    if name == old or not isinstance(old, str) or old not in PRESETS:
        return table
    defaults = AlgorithmConfig(name=old).model_dump()
    return {key: value for key, value in table.items() if value != defaults.get(key)}


def _defaults(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults that a preset, and the estimator and loss that `table` chooses, change."""
    preset, fields = PRESETS[name], AlgorithmConfig.model_fields
    chosen = {"advantage": "grpo", "loss": "clip", **preset, **table}
    loss = LOSSES.get(str(chosen["loss"]), PolicyLoss)
    defaults = dict(preset)
    for part in (ESTIMATORS.get(str(chosen["advantage"]), Estimator), loss):
        for key, field in part.model_fields.items():
            if field.default != fields[key].default:
                defaults[key] = field.default
    implied = loss.implied_defaults(table)
    return defaults | {key: value for key, value in implied.items() if key not in preset}


def _check_name(key: str, name: Any, known: Mapping[str, Any], allow_custom: bool = False) -> None:
    if isinstance(name, str) and name in known:
        return
    hint = suggest(str(name), known)
    if allow_custom:
        if ":" in name or split_name(name):
            return
        hint += " Your own is written file.py:name."
    raise ValueError(f"algorithm.{key} = {name!r} is not known. {hint}")
