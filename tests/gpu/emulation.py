"""What lets the CUDA back ends run on a CPU, with their real kernels in Triton's interpreter.

Only torch's CUDA-only parts are stood in for: matmuls with a wider output, and a CUDA graph by a
recording that is replayed without the Python that made it.
"""

from contextlib import contextmanager
from functools import cache

import pytest
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

from etude.model import backends
from etude.model.cuda import backend, checks, layers
from etude.optim import graphs, torch_private
from etude.sampler.paged import attention, decoder, tiles

aten = torch.ops.aten
CARD_BYTES = 80 << 20
WAIT_FOR_THE_DEVICE = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
    aten.bincount,
    aten._unique2,
}


def widened_addmm(total, a, b, dtype, *, out):
    return torch.addmm(total, a.to(dtype), b.to(dtype), out=out)


def widened_dot(builder, a, b, *others, dot=InterpreterBuilder.create_dot):
    """The interpreter would multiply the bits of bfloat16 numbers as integers."""
    a, b = (builder.cast_impl(x, tl.float32) for x in (a, b))
    return dot(builder, a, b, *others)


def device_call(function, *arguments, call=InterpretedFunction.__call__, seen=set(), **options):  # noqa: B006
    """The interpreter patches its language anew at each inner call: a third of its time."""
    if function in seen:
        return function.rewrite()(*arguments, **options)
    seen.add(function)
    return call(function, *arguments, **options)


def skip_unused_work(patch):
    """The interpreter spends a third of what is left on results that it never reads."""
    # The overflow check ends in an assertion that is only made in debug mode.
    patch.setattr(TritonSemantic, "binary_op_sanitize_overflow_impl", lambda *_: None)
    patch.setattr(tl.core, "_type_for_tuple_values", lambda *_: None)  # of each tensor's shape
    look_up = interpreter._get_np_dtype  # which builds its table at each call
    cached = cache(look_up)
    patch.setattr(
        interpreter,
        "_get_np_dtype",
        lambda t: look_up(t) if t.scalar.is_ptr() else cached(t.scalar),
    )


class Watch(TorchDispatchMode):
    """Notes every operator and kernel launch, and each place where a GPU's host would wait."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.work, self.waits = [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function is torch.ops.etude.paged_attention.default:  # a graph sees its kernels
            with self:
                return attention._attend._init_fn(*arguments)
        if getattr(function, "overloadpacket", None) in WAIT_FOR_THE_DEVICE:
            self.waits.append(function)
        output = function(*arguments, **options or {})
        self.work.append((function, arguments, options or {}, output))
        return output

    @contextmanager
    def everything(self):
        def launch(*arguments, run=InterpretedFunction.run, **options):
            self.work.append((run, arguments, options, None))
            with _disable_current_modes():
                run(*arguments, **options)

        def reading(name):
            method = getattr(torch.Tensor, name)

            def read(tensor, *arguments):
                if torch._C._len_torch_dispatch_stack():
                    self.waits.append(name)
                return method(tensor, *arguments)

            return read

        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(InterpretedFunction, "run", launch)
            for name in ("cpu", "tolist"):
                patch.setattr(torch.Tensor, name, reading(name))
            yield self


class RecordedGraphs:
    """Like a CUDA graph, a recording keeps the tensors, sizes and numbers that it first saw."""

    def __init__(self, device):
        pass

    def capture(self, step, rewind):
        with Watch().everything() as watch:
            step()
        rewind()
        uploads = [w for w in watch.work if w[0] is aten.lift_fresh.default and w[3].ndim]
        if watch.waits or uploads:
            raise RuntimeError(f"called a synchronizing operation: {watch.waits or uploads}")

        def replay():
            for function, arguments, options, outputs in watch.work:
                results = function(*arguments, **options)
                for output, result in zip(tree_leaves(outputs), tree_leaves(results), strict=True):
                    if isinstance(output, torch.Tensor) and output.data_ptr() != result.data_ptr():
                        output.copy_(result.view_as(output))  # it may since have been squeezed

        return replay


@contextmanager
def cuda_on_cpu():
    with (
        pytest.MonkeyPatch.context() as patch,
        torch.library._scoped_library("aten", "IMPL") as ops,
    ):
        ops.impl("mm.dtype", lambda a, b, dtype: a.to(dtype).mm(b.to(dtype)), "CPU")
        ops.impl("addmm.dtype_out", widened_addmm, "CPU")
        patch.setattr(InterpreterBuilder, "create_dot", widened_dot)
        patch.setattr(InterpretedFunction, "__call__", device_call)
        skip_unused_work(patch)
        patch.setitem(backends.BACKENDS, "cpu", backend.CudaBackend)
        patch.setattr(backend, "FUSED_DTYPES", (torch.float32, torch.bfloat16))
        patch.setattr(backend.CudaBackend, "free_memory", lambda self: CARD_BYTES)
        patch.setattr(backend.devices, "total_memory", lambda device: CARD_BYTES)
        patch.setattr(backend.devices, "shared_memory", lambda device: 227 << 10)
        patch.setattr(graphs, "GraphPool", RecordedGraphs)
        patch.setattr(
            torch_private, "COMPILER", "aot_eager"
        )  # traced as for a GPU, with no code made
        # The interpreter takes milliseconds for each program, padding's too.
        patch.setattr(tiles, "SPLITS", 4)
        patch.setattr(decoder, "MIN_BUCKET", 3)
        patch.setattr(checks, "TRIAL_PREFIX", 45)
        patch.setattr(layers, "TRIAL_SEQUENCES", 3)
        yield
