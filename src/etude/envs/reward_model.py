"""A sequence classifier as a reward.

A process loads each model once. Episodes wait for it on the event loop, and all that are waiting
are then tokenised and scored as one batch on another thread. Importing this imports no torch.
"""

import asyncio
import logging
import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from importlib import import_module
from os import PathLike, fspath
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from pydantic import ValidationError

from etude.core.env import Env
from etude.core.episode import Episode
from etude.core.errors import InputError, suggest
from etude.core.settings import explain
from etude.core.task import Message
from etude.envs.config import RewardModelConfig
from etude.envs.reward_inputs import INPUTS, Dialogue, InputEncoder, Unreadable
from etude.model.source import Source
from etude.rollout.timeouts import on_a_thread
from etude.system.text import progress_log

if TYPE_CHECKING:
    from etude.model.classifier import Classifier

log = logging.getLogger(__name__)

Scorable = Episode | Sequence[Message] | Dialogue


class ModelScore(NamedTuple):
    value: float | None
    fault: str | None = None
    """Why there is no value."""
    cut: bool = False


class RewardModel:
    """`RewardModel("runs/rm@best")`, or any sequence classifier, with the keys of a recipe's.

    It is a part of a rubric, or an environment awaits its `score`.
    """

    def __init__(self, name: str | PathLike[str], **settings: Any) -> None:
        if "weight" in settings:
            raise InputError("Give the weight to the rubric, as in (RewardModel(name), 0.5).")
        try:
            self.config = RewardModelConfig(name=fspath(name), **settings)
        except ValidationError as error:
            known = dict.fromkeys(RewardModelConfig.model_fields)
            raise InputError(explain(error, known, "RewardModel.")) from None
        self._held: ModelScorer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_held": None}

    @cached_property
    def source(self) -> Source:
        """Where the weights are. `RUN@best` is looked up once."""
        return Source.find(self.config.name, self.config.revision)

    @property
    def version(self) -> str:
        """What changes when the weights do, so that a resumed run notices."""
        try:
            source = self.source
        except InputError:  # a service may know the name. `load` refuses it here.
            source = Source(self.config.name)
        if source.digest:
            return f"reward model {source.digest[:16]}"
        return f"reward model {source.name}@{source.revision or 'main'}"

    def load(self) -> "ModelScorer":
        """Load the model, or raise `InputError`. It stays for as long as this object does."""
        if self._held is None:
            with _LOADING:
                self._held = _SCORERS.get(self._key) or ModelScorer(self.source, self.config)
                _SCORERS[self._key] = self._held
        return self._held

    async def score(self, env: Env, episodes: Sequence[Scorable]) -> list[float | None]:
        """A score for each episode, or each chat that ends with a reply.

        One that the model cannot read, such as one that is too long, gets None.
        """
        return [score.value for score in await self.results(env, episodes)]

    async def results(self, env: Env, episodes: Sequence[Scorable]) -> list[ModelScore]:
        """`score`, with why a score is missing, and whether a prompt was cut."""
        with env.waiting():
            scorer = self._held or await asyncio.wrap_future(on_a_thread(self.load))
            # The run holds the model, in case this object lasts for only one episode.
            queue = await env.shared(scorer, lambda: nullcontext(ScoringQueue(scorer)))
            return await queue.score(episodes, alone=env._scoring.lockstep)

    @property
    def _key(self) -> tuple[Any, ...]:
        return self.source, self.source.digest, self.config.model_dump_json(exclude={"name"})


class ModelScorer:
    """A loaded classifier, with what it reads and which of its outputs is the reward."""

    def __init__(self, source: Source, config: RewardModelConfig) -> None:
        self._module = import_module("etude.model.classifier")
        self.classifier: Classifier = self._module.Classifier(source, config.device, config.dtype)
        self._encoder = InputEncoder(self.classifier, config)
        self._name, self._lock = config.name, threading.Lock()
        self._said: set[str] = set()
        labels = self.classifier.config.id2label
        self._label = _label_index(labels, config)
        problem = self.classifier.config.problem_type
        self._is_exclusive = len(labels) > 1 and problem != "multi_label_classification"
        self._output = config.output
        if config.output == "auto":
            self._output = "logit" if len(labels) == 1 or problem == "regression" else "probability"
        self._gives = self._output + (f" of {labels[self._label]}" if len(labels) > 1 else "")

    def score(self, episodes: Sequence[Scorable]) -> list[ModelScore]:
        """Score one batch, on the caller's thread."""
        scores: dict[int, ModelScore] = {}
        encodings, cut = {}, {}
        with self._lock:
            for i, episode in enumerate(episodes):
                try:
                    dialogue = episode if isinstance(episode, Dialogue) else Dialogue.of(episode)
                    reads = INPUTS[dialogue.trl_input or self._encoder.input]
                    self._say_once("input", f"reads {reads}, and gives the {self._gives}")
                    ids, types, cut[i] = self._encoder.encode(dialogue)
                    encodings[i] = self._module.Encoding(tuple(ids), types and tuple(types))
                except Unreadable as error:
                    scores[i] = self._unscored(str(error))
            logits = self.classifier.logits(list(encodings.values())) if encodings else ()
        for i, row in zip(encodings, logits, strict=True):
            value = self._value(row.astype(np.float64))
            is_finite = math.isfinite(value)
            scores[i] = (
                ModelScore(value, cut=cut[i]) if is_finite else self._unscored("it gave NaN")
            )
        if any(cut.values()):
            self._say_once("cut", "is shown only the end of long prompts", logging.WARNING)
        return [scores[i] for i in range(len(episodes))]

    def _value(self, logits: Any) -> float:
        logit = float(logits[self._label])
        if self._output == "logit":
            return logit
        total = np.logaddexp.reduce(logits) if self._is_exclusive else np.logaddexp(logit, 0.0)
        return float(np.exp(logit - total))

    def _unscored(self, cause: str) -> ModelScore:
        self._say_once("fault", f"leaves an episode unscored: {cause}", logging.WARNING)
        return ModelScore(None, f"the reward model {self._name} gave no score: {cause}")

    def _say_once(self, kind: str, message: str, level: int = logging.INFO) -> None:
        if kind not in self._said:
            self._said.add(kind)
            logger = progress_log if level == logging.INFO else log
            logger.log(level, "The reward model %s %s.", self._name, message)


_SCORERS: WeakValueDictionary[tuple[Any, ...], ModelScorer] = WeakValueDictionary()
_LOADING = threading.Lock()


class ScoringQueue:
    """Joins the requests that come while the model is busy into its next batch."""

    def __init__(self, scorer: ModelScorer) -> None:
        self._scorer = scorer
        self._waiting: list[tuple[Sequence[Scorable], asyncio.Future[list[ModelScore]]]] = []
        self._worker: asyncio.Task[None] | None = None

    async def score(self, episodes: Sequence[Scorable], alone: bool = False) -> list[ModelScore]:
        """With `alone`, the batch is these episodes, so that rounding does not depend on timing."""
        if alone:
            return await self._run(episodes)
        for episode in episodes:  # a caller's mistake must not fail the others in its batch
            if not isinstance(episode, Episode | Dialogue):
                Dialogue.of(episode)
        result = asyncio.get_running_loop().create_future()
        self._waiting.append((episodes, result))
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._drain())
        scores: list[ModelScore] = await result
        return scores

    async def _drain(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            try:
                scores = iter(await self._run([e for episodes, _ in batch for e in episodes]))
            except Exception as error:
                for _, result in batch:
                    if not result.done():
                        result.set_exception(error)
                continue
            for episodes, result in batch:
                own = [next(scores) for _ in episodes]
                if not result.done():
                    result.set_result(own)

    async def _run(self, episodes: Sequence[Scorable]) -> list[ModelScore]:
        scoring = on_a_thread(partial(self._scorer.score, episodes))
        scores: list[ModelScore] = await asyncio.wrap_future(scoring)
        return scores


def _label_index(labels: dict[int, str], config: RewardModelConfig) -> int:
    label, names = config.label, [str(name) for name in labels.values()]
    if label is None:
        if len(labels) == 1:
            return 0
        raise InputError(
            f"The reward model {config.name} has the labels {', '.join(names)}. Set its label to "
            "the one to reward."
        )
    for spelling in (str, str.lower):
        for index, name in labels.items():
            if isinstance(label, str) and spelling(str(name)) == spelling(label):
                return index
    if str(label).isdecimal() and int(label) in labels:
        return int(label)
    raise InputError(
        f"The reward model {config.name} has no label {label!r}. {suggest(str(label), names)}"
    )
