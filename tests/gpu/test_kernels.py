"""Each Triton kernel beside plain torch, and compiled for the GPUs that users have."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from etude.core.engines import SamplingParams
from etude.core.tree import TokenTree
from etude.model.attention.blocked import BlockedAttention
from etude.model.attention.interface import AttentionLayer, Options
from etude.model.cuda import checks
from etude.model.cuda import head as fused
from etude.model.cuda import tiles as tree_tiles
from etude.model.cuda.attention import FusedAttention
from etude.model.head import Head
from etude.sampler.paged import kernels, sampling, tiles
from etude.sampler.sampling import Draw, sample_tokens
from tests.gpu.ahead_of_time import SHARED_MEMORY
from tests.tiny import DEVICE


def on_device(values, dtype=None):
    return torch.tensor(np.asarray(values), dtype=dtype, device=DEVICE)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "key_dim", "value_dim", "dtype", "settings"),
    [
        (4, 2, 128, 128, torch.bfloat16, {}),
        (7, 1, 24, 16, torch.float32, {"window": 150}),
        (2, 2, 16, 16, torch.float32, {"softcap": 2.0, "window": 20}),
        (6, 2, 16, 16, torch.float32, {"sinks": True}),
    ],
)
def test_attention_over_two_levels_of_sharing_and_split_ranges(
    heads, kv_heads, key_dim, value_dim, dtype, settings
):
    opening = [0] * 270
    tree = TokenTree.of(
        [
            opening + [1] * 40 + [2] * 3,
            opening + [1] * 40 + [3] * 70,
            [*opening, 4],
            [5] * 9,
        ]
    )
    shapes = (heads, key_dim), (kv_heads, key_dim), (kv_heads, value_dim)
    query, key, value = (noise(len(tree), *s, seed=i).to(dtype) for i, s in enumerate(shapes))
    sinks = noise(heads) + 3 if settings.get("sinks") else None
    options = Options(key_dim**-0.5, **settings | {"sinks": sinks})
    expected = BlockedAttention(tree, query.device)(
        query.float(), key.float(), value.float(), options
    )

    slots = np.random.default_rng(0).permutation(len(tree)) + 1
    stores = [x.new_full((len(tree) + 1, *x.shape[1:]), math.nan) for x in (key, value)]
    addresses = on_device([[0, 0], [store.data_ptr() for store in stores]])
    table = on_device([np.pad(slots[p], (0, 400 - len(p))) for p in tree.paths], torch.int32)
    width = 64 // (heads // kv_heads)

    def check(nodes, work, parts, max_parts):
        work = [kernels.Tiles(on_device(listed, torch.int32), rows) for listed, rows in work]
        places = on_device(slots[nodes]), on_device(tree.positions[nodes])
        batch = kernels.PagedBatch(addresses, table, *places, work, on_device(parts), max_parts)
        found = kernels.paged_attention(query[nodes], key[nodes], value[nodes], options, batch, 1)
        tolerance = 1e-5 if dtype == torch.float32 else 3e-2
        torch.testing.assert_close(found.float(), expected[nodes], atol=tolerance, rtol=0)

    runs = [tree.paths[0][:-1], tree.paths[1][310:-1], tree.paths[3][:-1]]
    nodes = np.concatenate(runs)
    prefill = tiles.plan_prefill([0, 1, 3], list(map(len, runs)), width)
    check(nodes, [(prefill, 64)], np.ones_like(nodes), 1)
    prefixes = [slots[path[:-1]] for path in tree.paths]
    plan = tiles.plan_decode(prefixes, list(map(len, tree.paths)), range(4), width)
    assert plan.parts.max() >= 3 and {tile.queries for tile in plan.shared} == {2, 3}
    work = [([*plan.shared, tiles.Tile(*([0] * 6))], 64), (plan.private, 16)]
    check([path[-1] for path in tree.paths], work, plan.parts, tiles.MAX_PARTS)


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (AttentionLayer(4, 2, 128, 128, None, None, False), torch.bfloat16),
        (AttentionLayer(3, 1, 24, 16, 50, None, False), torch.float32),
        (AttentionLayer(1, 1, 16, 16, 20, 2.0, False), torch.float32),
        (AttentionLayer(2, 2, 16, 16, None, None, True), torch.float32),
    ],
)
def test_tree_attention_and_its_gradients_where_a_prompts_work_is_split(monkeypatch, layer, dtype):
    monkeypatch.setattr(tree_tiles, "MIN_STEPS", 2)
    if dtype == torch.float32:
        shape = tree_tiles.TileShape(32, 16, 4, 1)
        monkeypatch.setattr(tree_tiles, "tile_shapes", lambda *_: [shape] * 3)
    opening = [0] * (70 if dtype == torch.float32 else 270)
    tree = TokenTree.of([opening + [1] * 40, opening + [1] * 3 + [3] * 70, [*opening, 4], [5] * 9])
    inputs, options = checks.attention_inputs(layer, len(tree), dtype, torch.device(DEVICE))
    device = inputs[0].device
    found, again, expected = (
        checks.with_gradients([attention(*inputs[:3], options)], inputs)
        for attention in (
            *[FusedAttention(tree, [layer], dtype, device)] * 2,
            lambda *x: BlockedAttention(tree, device)(*(y.float() for y in x[:3]), x[3]).to(dtype),
        )
    )
    tolerance = 2e-5 if dtype == torch.float32 else 4e-2
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)
    assert all(map(torch.equal, found, again))


def test_the_device_draws_the_token_that_the_host_would():
    logits, rng = 3 * noise(12, 2500), np.random.default_rng(0)
    temperatures, uniforms = [1.0, 0.3, 0.0] * 4, rng.random(12)
    found = sampling.draw(logits, on_device(temperatures, torch.float32), on_device(uniforms))
    draws = [Draw(i, SamplingParams(temperature=temperatures[i]), uniforms[i]) for i in range(12)]
    tokens, logprobs = zip(*sample_tokens(logits, draws), strict=True)
    assert found[0].tolist() == list(tokens)
    assert found[1].tolist() == pytest.approx(logprobs, abs=1e-5)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_no_impossible_token_is_drawn_and_none_outside_the_vocabulary():
    logits = torch.full((8, 3500), -math.inf, device=DEVICE)
    logits[:6, [5, 1023, 1024, 3400]] = 0
    logits[6], logits[7, 9] = math.nan, math.inf
    uniforms = on_device([0, 0.24, 0.25, 0.5, 0.76, 1 - 2**-53, 0.5, 0.5])
    tokens, logprobs = sampling.draw(logits, logits.new_ones(8), uniforms)
    assert tokens[:6].tolist() == [5, 5, 1023, 1024, 3400, 3400]
    assert all(0 <= token < 3500 for token in tokens[6:].tolist())
    assert logprobs.isfinite().tolist() == [True] * 6 + [False] * 2


@pytest.mark.parametrize("reads", ["logprobs", "entropy", "both"])
@pytest.mark.parametrize(("scale", "softcap", "temperature"), [(1.0, None, 1.0), (0.5, 3.0, 0.7)])
def test_the_fused_head_gives_autograds_loss_and_gradients(
    monkeypatch, scale, softcap, temperature, reads
):
    monkeypatch.setattr(fused, "BLOCK", 128)
    shapes = (11, 8), (300, 8), (300,), (11, 2), (300, 2)
    inputs = [noise(*shape, seed=i).requires_grad_() for i, shape in enumerate(shapes)]
    hidden, weight, bias, low, up = inputs
    rows = np.array([3, 0, 1, 2, 3, 3, 10, 9, 8, 7, 6, 5, 4, 3])
    targets = np.array([7, 0, 299, 128, 7, 200, 1, 2, 3, 4, 5, 6, 127, 9])

    def gradients(logprobs, entropy):
        terms = {"logprobs": logprobs @ noise(14), "entropy": entropy @ noise(11)}
        loss = sum(terms.values()) if reads == "both" else terms[reads]
        return logprobs, entropy, *torch.autograd.grad(loss, inputs)

    logits = (hidden @ weight.T + bias + low @ up.T) * scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    logp = (logits / temperature).log_softmax(-1)
    expected = gradients(logp[rows, targets], -(logp.exp() * logp).sum(-1))
    two_rows = fused.FusedHead(chunk_bytes=2 * 300 * 4)  # six chunks, of which two are made again
    scores = Head(weight, bias, scale, softcap).score(
        hidden, rows, targets, temperature, (low, up), two_rows
    )
    torch.testing.assert_close(gradients(*scores), expected, atol=2e-5, rtol=1e-4)


def test_in_bfloat16_the_head_rounds_neither_logits_nor_a_confident_tokens_gradient():
    hidden, weight = (x.bfloat16().requires_grad_() for x in (noise(1, 64), noise(200, 64, seed=1)))
    exact = [x.detach().double().requires_grad_() for x in (hidden, weight)]
    logp = (exact[0] @ exact[1].T / 0.25).log_softmax(-1)[0]
    assert 0.995 < logp.max().exp() < 0.99999
    best, kernels = np.array([logp.argmax().item()]), fused.FusedHead(1 << 20)
    found = Head(weight).score(hidden, np.array([0]), best, 0.25, None, kernels)[0]
    assert found.item() == pytest.approx(logp.max().item(), abs=3e-5)
    (gradient,), (expected,) = map(torch.autograd.grad, (found, logp.max()), (hidden, exact[0]))
    assert (gradient - expected).norm() < 0.03 * expected.norm()


def test_the_fused_head_projects_a_batch_of_sequences():
    hidden, weight = noise(2, 3, 64).bfloat16(), noise(200, 64, seed=1).bfloat16()
    found = fused.FusedHead(1 << 20).project(hidden, weight, None)
    torch.testing.assert_close(found, hidden.float() @ weight.T.float(), atol=1e-4, rtol=1e-4)


def test_in_bfloat16_the_heads_gradient_is_summed_over_chunks_in_float32():
    d_logits, hidden, total = noise(9, 200).bfloat16(), noise(9, 64).bfloat16(), noise(200, 64)
    expected = total + d_logits.T.float() @ hidden.float()
    fused.FusedHead(1 << 20).add_weight_gradient(total, d_logits, hidden)
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(DEVICE != "cpu", reason="It needs no GPU, and a GPU's time is short.")
@pytest.mark.parametrize("shapes", ["few", pytest.param("all", marks=pytest.mark.slow)])
def test_every_kernel_compiles_for_ampere_ada_and_hopper_within_their_shared_memory(shapes):
    script = Path(__file__).with_name("ahead_of_time.py")
    output = subprocess.check_output(
        [sys.executable, script, *map(str, SHARED_MEMORY), shapes],
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    built = json.loads(output)
    launched = {"_store", "_attend", "_merge", "_sum_runs", "_pick", "_normalise", "_gradient"}
    on_trees = {"attend", "query_gradient", "key_gradient"}
    launched |= {"_copy_rows", "sum_terms", *on_trees}
    for chip, most in SHARED_MEMORY.items():
        own = [one for one in built if one["chip"] == chip]
        assert {one["kernel"] for one in own} == launched
        assert max(one["shared"] for one in own) <= most
    for one in built:
        if one["kernel"] == "_attend" and "float32" not in one["model"]:
            assert one["tensor_cores"] and one["prefetches"], one
        if one["kernel"] in on_trees:
            assert one["tensor_cores"], one
        if one["model"] == "Qwen3-1.7B":
            assert one["spilled"] <= 64, one  # bytes of a thread's registers
