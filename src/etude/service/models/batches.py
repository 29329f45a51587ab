"""From a Tinker training request to a learner's data, and from its pass to the response."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.engines import Branch, Datum, ForwardOutput, Scores
from etude.core.errors import InputError
from etude.service.models.losses import Published, find_loss
from etude.service.tinker import protobuf

DTYPES = {protobuf.FLOAT32: np.float32, protobuf.INT64: np.int64, protobuf.INT32: np.int32}
TARGETS = "target_tokens"


@dataclass(frozen=True)
class Limits:
    context: int
    vocabulary: int
    request_tokens: int

    def check(self, tokens: Any, more: int = 0) -> None:
        if not 0 < len(tokens) <= self.context - more:
            asked = f", with {more:,} more to sample," * bool(more)
            raise InputError(
                f"A sequence of {len(tokens):,} tokens{asked} is empty or over the limit of "
                f"{self.context:,}."
            )
        self.check_ids(np.asarray(tokens))

    def check_ids(self, ids: Any) -> None:
        if not 0 <= ids.min() <= ids.max() < self.vocabulary:
            raise InputError(f"Token ids must be from 0 to {self.vocabulary - 1:,}.")

    def check_total(self, tokens: int) -> None:
        if tokens > self.request_tokens:
            raise InputError(f"The request is over the limit of {self.request_tokens:,} tokens.")


@dataclass(frozen=True)
class TinkerBatch:
    data: list[Datum]
    published: Published
    forward_only: bool
    width: tuple[int, ...]
    """A cross-entropy datum may have several targets at each position."""

    @classmethod
    def read(cls, body: bytes, limits: Limits) -> "TinkerBatch":
        request = protobuf.ForwardBackwardRequest.FromString(body)
        if request.head_losses or not request.data:
            raise InputError("A request needs data, and can have no head_losses.")
        settings = {entry.key: entry.value for entry in request.loss_fn_config}
        settings |= {e.key: e.value.text or e.value.number for e in request.loss_fn_config_v2}
        loss, data, widths, total = find_loss(request.loss_fn, settings), [], set(), 0
        for i, given in enumerate(request.data):
            try:
                datum, width = _datum(given, loss, limits)
            except (InputError, ValueError, IndexError) as error:
                raise InputError(f"Datum {i} of its chunk: {str(error).rstrip('.')}.") from error
            data.append(datum)
            widths.add(width)
            limits.check_total(total := total + len(datum.branches[0].targets))
        if len(widths) > 1:
            raise InputError("Every datum must have as many targets at each position.")
        return cls(data, loss, request.forward_only, widths.pop())

    def loss(self, scores: Scores, inputs: Mapping[str, Tensor]) -> Tensor:
        return self.published.terms(scores.logprobs, inputs).sum()

    def output(self, result: ForwardOutput) -> bytes:
        terms = [
            self.published.terms(
                torch.tensor(own), {k: torch.tensor(v) for k, v in d.inputs.items()}
            ).numpy()
            for own, d in zip(result.logprobs, self.data, strict=True)
        ]
        output = protobuf.ForwardBackwardOutput(loss_fn_output_type="ArrayRecord")
        record = output.loss_fn_outputs.add(num_datums=len(terms))
        offsets = np.cumsum([0, *(own.nbytes for own in terms)], dtype=np.int64).tobytes()
        for name, arrays in {"logprobs": result.logprobs, "elementwise_loss": terms}.items():
            value = {"data": np.concatenate(arrays).tobytes(), "offsets": offsets}
            shaped = {"dtype": protobuf.FLOAT32, "trailing_shape": self.width}
            record.fields.add(key=name, value=value | shaped)
        output.metrics.add(key="loss:sum", value=sum(float(own.sum()) for own in terms))
        output.metrics.add(key="tokens_computed:sum", value=result.tokens_computed)
        return bytes(output.SerializeToString())


def _datum(given: Any, loss: Published, limits: Limits) -> tuple[Datum, tuple[int, ...]]:
    if not all(chunk.HasField("encoded_text") for chunk in given.model_input):
        raise ValueError("only text is taken, and no image or sound")
    tokens = np.frombuffer(b"".join(c.encoded_text.tokens for c in given.model_input), np.int32)
    limits.check(tokens)
    names, needed = {entry.key for entry in given.loss_fn_inputs}, {TARGETS, *loss.needs}
    if not needed <= names <= {*needed, *loss.may_have}:
        raise ValueError(f"its loss_fn_inputs are {sorted(names)}, and must be {sorted(needed)}")
    inputs = {entry.key: _array(entry.value, limits) for entry in given.loss_fn_inputs}
    labels = inputs.pop(TARGETS)
    most = 2 if "weights" in loss.needs else 1
    if len(labels) != len(tokens) or labels.ndim > most or not labels.size:
        raise ValueError(f"it has {len(tokens)} tokens, and {TARGETS} of shape {labels.shape}")
    limits.check_ids(labels)
    for name, values in inputs.items():
        if values.shape != labels.shape or not np.isfinite(values).all():
            raise ValueError(f"{name} must be finite, and of the shape of {TARGETS}")
    targets = np.arange(1, len(tokens) + 1).repeat(labels.size // len(tokens)).tolist()
    branch = Branch([*tokens.tolist(), 0], targets, labels=labels.ravel().astype(int).tolist())
    flat = {name: values.ravel().astype(np.float32) for name, values in inputs.items()}
    return Datum([branch], flat), labels.shape[1:]


def _array(tensor: Any, limits: Limits) -> Any:
    if (dtype := DTYPES.get(tensor.dtype)) is None:
        raise ValueError("a tensor must be float32, int32 or int64")
    if not tensor.HasField("sparse_csr"):
        return np.frombuffer(tensor.dense, dtype).reshape(list(tensor.shape) or -1)
    (height, width), sparse = tensor.shape, tensor.sparse_csr
    limits.check_total(height * width)
    counts, dense = (
        np.diff(np.frombuffer(sparse.crow_indices, np.int64)),
        np.zeros((height, width), dtype),
    )
    values = np.frombuffer(sparse.values, dtype)
    if (counts > len(values)).any() or counts.sum() != len(values):
        raise ValueError("a sparse tensor's rows do not add up")
    dense[
        np.arange(height).repeat(counts.astype(int)), np.frombuffer(sparse.col_indices, np.int64)
    ] = values
    return dense
