"""What lets the CUDA back ends run on a CPU, with their real kernels in Triton's interpreter.

Only torch's CUDA-only parts are stood in for: FlashAttention by a dense reference behind the same
operators, and a CUDA graph by a recording that is replayed without the Python that made it.
"""

from contextlib import contextmanager
from functools import cache
from itertools import pairwise

import pytest
import torch
import triton.language as tl
from torch.nn.attention import flex_attention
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


def each_sequence(query, key, query_edges, key_edges, most_queries, most_keys, _, causal, settings):
    """Its queries, keys and masked scores [H, Q, K]. A causal mask is aligned at the end."""
    assert query_edges.dtype == key_edges.dtype == torch.int32
    assert (query_edges[-1], key_edges[-1]) == (len(query), len(key))
    assert most_queries == query_edges.diff().max() and most_keys == key_edges.diff().max()
    assert settings["window_size_right"] == (0 if causal else -1)
    for rows, keys in zip(pairwise(query_edges), pairwise(key_edges), strict=True):
        q, k = query[slice(*rows)], key[slice(*keys)]
        back = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        hidden = (back < 0) & causal
        if settings["window_size_left"] >= 0:
            hidden |= back > settings["window_size_left"]
        scores = torch.einsum("qhd,khd->hqk", q, k) * settings["scale"]
        yield slice(*rows), slice(*keys), scores.masked_fill(hidden, -torch.inf)


def ungrouped(query, *others):
    assert all(x.is_contiguous() and x.dtype == query.dtype for x in (query, *others))
    return [x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (query, *others)]


def flash_forward(query, key, value, *arguments, **settings):
    (q, k, v), outputs, log_sums = ungrouped(query, key, value), [], []
    for _, keys, scores in each_sequence(q, k, *arguments[:6], settings):
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[keys]))
        log_sums.append(scores.logsumexp(-1))
    unused = (torch.empty(0) for _ in range(3))
    return torch.cat(outputs).to(query.dtype), torch.cat(log_sums, 1), *unused


def flash_backward(grad, query, key, value, output, log_sums, *arguments, **settings):
    """As in the paper, from the output and the log-sums that it is given."""
    q, k, v, d, o = ungrouped(query, key, value, grad, output)
    d_q, d_k, d_v = map(torch.zeros_like, (q, k, v))
    for rows, keys, scores in each_sequence(q, k, *arguments[:6], settings):
        p = (scores - log_sums[:, rows, None]).exp()
        d_p = torch.einsum("qhd,khd->hqk", d[rows], v[keys])
        d_scores = p * (d_p - (d[rows] * o[rows]).sum(-1).T[:, :, None]) * settings["scale"]
        d_q[rows] = torch.einsum("hqk,khd->qhd", d_scores, k[keys])
        d_k[keys] = torch.einsum("hqk,qhd->khd", d_scores, q[rows])
        d_v[keys] = torch.einsum("hqk,qhd->khd", p, d[rows])
    d_k, d_v = (x.unflatten(1, (key.shape[1], -1)).sum(2) for x in (d_k, d_v))
    return tuple(x.to(query.dtype) for x in (d_q, d_k, d_v))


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
        ops.impl("_flash_attention_forward", flash_forward, "CPU")
        ops.impl("_flash_attention_backward", flash_backward, "CPU")
        ops.impl("mm.dtype", lambda a, b, dtype: a.to(dtype).mm(b.to(dtype)), "CPU")
        patch.setattr(InterpreterBuilder, "create_dot", widened_dot)
        patch.setattr(InterpretedFunction, "__call__", device_call)
        skip_unused_work(patch)
        patch.setitem(backends.BACKENDS, "cpu", backend.CudaBackend)
        patch.setattr(backend, "FUSED_DTYPES", (torch.float32, torch.bfloat16))
        patch.setattr(backend.CudaBackend, "free_memory", lambda self: CARD_BYTES)
        patch.setattr(backend.devices, "total_memory", lambda device: CARD_BYTES)
        patch.setattr(flex_attention, "_validate_device", lambda *_: None)  # it refuses gradients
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
