"""Capturing a function as a CUDA graph."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from etude.optim.torch_private import clear_cublas_workspaces


class GraphPool:
    """Graphs that never run at the same time, and so share their working memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, step: Callable[[], None], rewind: Callable[[], None]) -> Callable[[], None]:
        """Capture `step`, which has run before, and return its replay. `rewind` undoes one run."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                # A failed capture can leave CUDA unusable, so first see if the step would fail.
                with _refusing_host_syncs():
                    step()
                rewind()
                with _without_collection(), _own_cublas_workspace():
                    graph.capture_begin(self._pool, capture_error_mode="thread_local")
                    try:
                        step()
                    finally:
                        graph.capture_end()
        finally:
            current.wait_stream(self._stream)
        return graph.replay


@contextmanager
def _refusing_host_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch says that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _own_cublas_workspace() -> Iterator[None]:
    """Have cuBLAS allocate its workspace in the graphs' pool, where nothing else can free it."""
    clear_cublas_workspaces()
    try:
        yield
    finally:
        clear_cublas_workspaces()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Pause the garbage collector: destroying an old graph during a capture would break it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
