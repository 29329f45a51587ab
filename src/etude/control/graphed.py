"""An update as one CUDA graph, which is trusted only once it has matched the plain update."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from etude.core.errors import RunError, describe
from etude.optim import devices, graphs

log = logging.getLogger(__name__)

Figures = dict[str, Tensor]
"""Single numbers by name, on the device."""
TOLERANCE = 0.02
"""As a share of what the plain call changes. Kernels that add atomically round anew each time."""


class Graphed:
    """Calls a function of tensors whose shapes never change. The first call captures it."""

    def __init__(self, function: Callable[..., Figures], state: Sequence[Tensor]) -> None:
        """`state` is all that `function` changes in place."""
        self._function, self._state = function, state
        self._call: Callable[..., Figures] = self._capture_and_call

    def __call__(self, *inputs: Tensor | None) -> Figures:
        """The function's result, valid until the next call."""
        return self._call(*inputs)

    def _capture_and_call(self, *inputs: Tensor | None) -> Figures:
        """The plain call's result is the one that is kept, whatever becomes of the capture."""
        before = [tensor.clone() for tensor in self._state]
        result = self._function(*inputs)
        after = [tensor.clone() for tensor in self._state]
        self._call = self._function
        try:
            with devices.made_current(self._state[0].device):
                replay = self._capture(inputs, lambda: self._restore(before))
                self._restore(before)
                found = replay(*inputs)
            ours, plain = (torch.stack(list(figures.values())) for figures in (found, result))
            changes = zip(self._state, after, before, strict=True)
            if not _near(ours, plain, 0) or not all(_near(*change) for change in changes):
                raise RunError("its results differ from the plain update's")
            self._call = replay
        except Exception as error:  # a network that waits for the device, or too little memory
            log.warning("Going on without a CUDA graph: %s", describe(error).splitlines()[0])
        self._restore(after)
        return result

    def _capture(
        self, inputs: Sequence[Tensor | None], rewind: Callable[[], None]
    ) -> Callable[..., Figures]:
        # It is captured on other numbers, so the check fails if a replay does not read its inputs.
        slots = [None if tensor is None else tensor.flip(0) for tensor in inputs]
        results = []
        pool = graphs.GraphPool(self._state[0].device)
        run = pool.capture(lambda: results.append(self._function(*slots)), rewind)

        def replay(*inputs: Tensor | None) -> Figures:
            for slot, tensor in zip(slots, inputs, strict=True):
                if slot is not None and tensor is not None:
                    slot.copy_(tensor)
            run()
            return results[-1]

        return replay

    def _restore(self, saved: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._state, saved, strict=True):
            tensor.copy_(value)


def _near(found: Tensor, expected: Tensor, start: Tensor | float) -> bool:
    """Only what is finite counts: a metric such as the explained variance may be 0 / 0."""
    error, change = (torch.where(expected.isfinite(), expected - x, 0) for x in (found, start))
    return bool(error.norm() <= TOLERANCE * change.norm())
