"""Compiles each kernel for the GPUs named, as real models' shapes launch it, and prints the facts.

It runs in a process of its own, since the tests' has Triton's interpreter on.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from etude.core.tree import TokenTree
from etude.model.attention.interface import AttentionLayer, Options
from etude.model.cuda.attention import FusedAttention
from etude.model.cuda.head import FusedHead
from etude.model.head import ChunkGradients, Head
from etude.optim import devices
from etude.sampler.paged import decoder, kernels, sampling, states, tiles

SHARED_MEMORY = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}
"""The most that one block may have, from the CUDA programming guide."""
BF16, FP32 = torch.bfloat16, torch.float32
SHAPES = {  # heads, KV heads, sizes of a key and a value, dtype, options
    "Qwen3-1.7B": (16, 8, 128, 128, BF16, Options(0.1)),
    "Gemma 2": (8, 4, 256, 256, BF16, Options(0.1, 4096, 50.0)),
    "gpt-oss": (64, 8, 64, 64, BF16, Options(0.1, 128, sinks=torch.zeros(64, dtype=BF16))),
}
MORE_SHAPES = {
    "Qwen2.5-7B": (28, 4, 128, 128, BF16, Options(0.1)),
    "SmolLM2": (9, 3, 64, 64, BF16, Options(0.1)),
    "Phi-3": (32, 32, 96, 96, BF16, Options(0.1)),
    "DeepSeek": (16, 16, 192, 128, BF16, Options(0.1)),
    "Qwen3-1.7B in float32": (16, 8, 128, 128, FP32, Options(0.1)),
    "Gemma 3 in float32": (4, 1, 256, 256, FP32, Options(0.1, 512)),
}


def integers(*shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype)


def launch_attention(heads, kv_heads, key_dim, value_dim, dtype, options):
    sizes = (heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)
    inputs = [torch.zeros(8, *size, dtype=dtype) for size in sizes]
    listed, table = integers(4, 6, dtype=torch.int32), integers(9, 4096, dtype=torch.int32)
    work = tuple(kernels.Tiles(listed, rows) for rows in (decoder.WIDE_ROWS, decoder.NARROW_ROWS))
    for parts in (1, tiles.MAX_PARTS):
        rows = integers(8)
        batch = kernels.PagedBatch(integers(2, 2), table, rows, rows, work, rows, parts)
        kernels.paged_attention(*inputs, options, batch, 1)
    if dtype == BF16:
        layer, tree = AttentionLayer.of(*inputs, options), TokenTree.of([range(8)])
        attention = FusedAttention(tree, [layer], dtype, torch.device("cpu"))
        attention(*(x.requires_grad_() for x in inputs), options).sum().backward()


def launch_head(vocabulary):
    logits, row, head = torch.zeros(2, vocabulary), torch.zeros(2), FusedHead(1 << 30)
    pulls = ChunkGradients(integers(2), integers(2), row, None)
    head.gradient(logits, head.normalise(logits), pulls, Head(row.to(BF16)), 1.0)
    sampling.draw(logits, row, row.double())


def launch_states():
    """Qwen3.5-9B's."""
    for batch in (torch.zeros(2, 32, 128, 128), torch.zeros(2, 8192, 4, dtype=BF16)):
        for writes in (False, True):
            states.copy_rows(batch, integers(2), 1, integers(2), writes)


def spilled_bytes(cubin):
    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        )
    return int(re.search(rb"STACK:(\d+)", usage)[1])


def compile_for(chip, everything):
    found = []
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", chip, 32),
        get_current_device=lambda: chip,
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    devices.shared_memory = lambda device: SHARED_MEMORY[chip]

    def run(kernel, *arguments, grid, warmup, **options):
        built = launch(kernel, *arguments, grid=grid, warmup=True, **options)
        ptx = built.asm["ptx"]
        facts = {"shared": built.metadata.shared, "tensor_cores": "mma" in ptx}
        facts |= {"prefetches": "cp.async.cg" in ptx, "spilled": spilled_bytes(built.asm["cubin"])}
        found.append({"chip": chip, "model": name, "kernel": kernel.__name__, **facts})

    launch, triton.JITFunction.run = triton.JITFunction.run, run
    for name, shape in (SHAPES | MORE_SHAPES if everything else SHAPES).items():  # noqa: B007
        launch_attention(*shape)
    for name in (151_936, 50_257) if everything else (151_936,):
        launch_head(name)
    launch_states()
    triton.JITFunction.run = launch
    return found


if __name__ == "__main__":
    chips = [int(word) for word in sys.argv[1:] if word.isdigit()]
    print(json.dumps([one for chip in chips for one in compile_for(chip, "all" in sys.argv)]))
