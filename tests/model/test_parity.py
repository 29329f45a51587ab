"""The tree gives the numbers that plain transformers gives, one sequence at a time."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from etude.core.engines import Branch
from etude.core.tree import TokenTree
from etude.model import parity
from etude.model.attention import blocked
from etude.model.attention.interface import IMPLEMENTATION
from etude.model.cpu import layers as cpu_layers
from etude.model.cpu.backend import CpuAttention
from etude.model.cpu.layers import RotaryAttention, fuse_attention
from etude.model.mlp import GatedMLP
from etude.optim.torch_private import has_onednn
from tests import trees
from tests.tiny import DEVICE, SHARED, UNSHARED, load, plain_scores, save_model, stock

pytestmark = pytest.mark.parity


@cache
def pair(folder):
    return load(folder), stock(folder)


def assert_same(model, net, branches, temperature):
    model.zero_grad()
    net.zero_grad()
    found = torch.stack(model(branches, temperature)[:2]).cpu()
    plain = [torch.stack(plain_scores(net, b.tokens, b.targets, temperature)) for b in branches]
    expected = torch.cat(plain, dim=1)
    torch.testing.assert_close(found, expected, atol=5e-5, rtol=1e-5)

    pull = torch.randn(found.shape, generator=torch.Generator().manual_seed(0))
    (found * pull).sum().backward()
    (expected * pull).sum().backward()
    largest = max(p.grad.norm() for p in net.parameters() if p.grad is not None)
    for name, parameter in net.named_parameters():
        if parameter.grad is not None:
            error = (model.net.get_parameter(name).grad.cpu() - parameter.grad).norm()
            assert error <= 1e-4 * parameter.grad.norm() + 1e-6 * largest, name


@pytest.mark.parametrize("family", SHARED)
@settings(max_examples=15)
@given(trees.branches(), st.sampled_from([1.0, 0.7]), st.sampled_from([3, 7, 1024]))
def test_log_probs_entropy_and_gradients_on_random_trees(tiny, family, branches, temperature, rows):
    model, net = pair(tiny(family))
    assert model.shares_prefixes
    with pytest.MonkeyPatch.context() as patch:  # small trees must cross blocks and chunks too
        patch.setattr(blocked, "MAX_ROWS", rows)
        patch.setattr(model.backend, "mixer_call_cost", rows - 3)
        patch.setattr(model.backend.head, "chunk_logits", rows * 272)
        assert_same(model, net, branches, temperature)


@pytest.mark.parametrize("family", ["llama", "phi"])
@pytest.mark.skipif(DEVICE != "cpu", reason="Only a CPU uses it.")
def test_onednn_gives_the_same_numbers(tiny, monkeypatch, family):
    if not has_onednn():
        pytest.skip("this torch has no oneDNN")
    monkeypatch.setattr(cpu_layers, "ONEDNN_MIN_WORK", 1)
    monkeypatch.setattr(cpu_layers, "onednn_is_faster", lambda device: True)
    branches = [Branch([1, 2, 3, 4, 5, 6], [3, 4, 5]), Branch([1, 2, 3, 7, 8], [3, 4])]
    assert_same(load(tiny(family)), stock(tiny(family)), branches, 0.7)


def test_a_large_tree_at_the_real_block_sizes(tiny):
    rng = np.random.default_rng(0)
    stem = rng.integers(0, 250, 300).tolist()
    tokens = [stem[:cut] + rng.integers(0, 250, 90).tolist() for cut in (300, 300, 120, 299)]
    assert_same(*pair(tiny("gemma3_text")), [Branch(t, range(100, len(t))) for t in tokens], 1.0)


@pytest.mark.parametrize("family", UNSHARED)
def test_a_model_that_the_tree_cannot_serve_runs_unshared_and_says_so(tiny, family, caplog):
    model = load(tiny(family))
    assert not model.shares_prefixes
    assert "runs unshared" in caplog.text
    branches = [Branch([5, 6, 7, 8, 9], [2, 3, 4]), Branch([5, 6, 7, 1, 2, 3], [3, 5])]
    assert_same(model, stock(tiny(family)), branches, 0.8)
    assert model(branches, 1.0)[2] == 4 + 5


def test_the_numbers_catch_a_hybrid_that_its_configuration_does_not_reveal(
    tiny, monkeypatch, caplog
):
    monkeypatch.setattr(parity, "wrap_mixers", lambda decoder: None)
    assert not load(tiny("lfm2")).shares_prefixes
    assert "differ from its own" in caplog.text


def test_a_model_that_mixes_tokens_beside_attention_is_caught(tiny, caplog):
    model = load(tiny("granite"))
    model.net.set_attn_implementation("sdpa")
    model.shares_prefixes = False
    layer = model.net.model.layers[0].mlp
    layer.register_forward_hook(lambda _, __, output: output + 0.01 * output.cumsum(1))
    parity.enable_sharing(model)
    assert not model.shares_prefixes
    assert "differ from its own" in caplog.text


@pytest.mark.parametrize("mixes", [0.0, 0.3])
def test_in_bfloat16_a_models_own_rounding_is_told_from_a_fault(tmp_path, mixes):
    model = load(
        save_model(tmp_path, num_hidden_layers=24, initializer_range=0.5), dtype="bfloat16"
    )
    model.net.set_attn_implementation("sdpa")
    model.shares_prefixes = False
    norm = model.net.model.norm
    norm.register_forward_hook(lambda _, __, output: output + mixes * output.cumsum(1))
    parity.enable_sharing(model)
    assert model.shares_prefixes == (not mixes)


@pytest.mark.parametrize("family", SHARED)
def test_every_family_shares_in_bfloat16(tiny, family):
    assert load(tiny(family), dtype="bfloat16").shares_prefixes


@pytest.mark.parametrize("family", ["qwen3_next", "qwen3_moe"])
def test_a_deep_mixture_shares_although_rounding_changes_its_routes(tmp_path, family):
    layers = {"num_hidden_layers": 24, "layer_types": None, "num_experts": 32}
    assert load(save_model(tmp_path, family, **layers), dtype="bfloat16").shares_prefixes


def test_an_unknown_output_head_is_left_to_the_model(tiny):
    model, net = load(tiny("phi")), stock(tiny("phi"))

    def sharpen(module, inputs, output):
        output.logits = output.logits * 2

    model.net.set_attn_implementation("sdpa")
    model.shares_prefixes = False
    for each in (model.net, net):
        each.register_forward_hook(sharpen)
    parity.enable_sharing(model)
    assert not model.has_linear_head
    assert_same(model, net, [Branch([1, 2, 3, 4], [2, 3])], 0.7)


@pytest.mark.skipif(DEVICE != "cpu", reason="On CUDA the compiler fuses it.")
def test_only_an_mlp_that_is_the_usual_gated_one_is_fused(tiny):
    assert isinstance(pair(tiny())[0].net.model.layers[0].mlp, GatedMLP)
    assert not isinstance(pair(tiny("gemma2"))[0].net.model.layers[0].mlp, GatedMLP)


@pytest.mark.skipif(DEVICE != "cpu", reason="Only a CPU's are replaced.")
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_the_usual_attention_layers_are_fused(tiny, family):
    layers = pair(tiny(family))[0].net.model.layers
    assert [type(layer.self_attn) for layer in layers] == [RotaryAttention] * 2


def test_an_attention_layer_that_does_more_than_its_name_says_is_kept(tiny):
    net = stock(tiny())
    net.set_attn_implementation(IMPLEMENTATION)
    odd = net.model.layers[0].self_attn
    odd.register_forward_hook(lambda _, __, output: (output[0] * 1.001, None))
    fuse_attention(net)
    assert net.model.layers[0].self_attn is odd
    assert isinstance(net.model.layers[1].self_attn, RotaryAttention)


@pytest.mark.parametrize("threads", [3, 4, 16])
def test_gradients_do_not_depend_on_how_threads_share_attention(tiny, monkeypatch, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    branches = [Branch([*range(20), *range(i, i + 15)], range(18, 35)) for i in (30, 60)]
    assert_same(*pair(tiny()), branches, 1.0)


def test_each_distinct_token_is_computed_once(tiny):
    branches = [Branch([1, 2, 3, 4, last], [3, 4]) for last in (5, 6, 7)] + [
        Branch([1, 2, 9, 9], [3])
    ]
    assert pair(tiny())[0](branches, 1.0)[2] == 5


def test_masks_grow_with_a_block_and_its_depth_not_with_the_tree():
    tree = TokenTree.of([[7] * 50 + [i] * 200 for i in range(100, 200)])
    nodes = np.arange(len(tree))
    planned = blocked.plan_blocks(tree, nodes, nodes, CpuAttention.costs, torch.device("cpu"))
    entries = sum(block.view(None, 1, torch.float32)[1].numel() for block in planned)
    assert entries < len(tree) * 400 < len(tree) ** 2 / 50


def test_bfloat16_stays_near_float32(tmp_path):
    folder = save_model(tmp_path, "qwen3", initializer_range=0.05)
    branches = [Branch([1, 2, 3, 4, 5, 6], [2, 4, 5]), Branch([1, 2, 3, 9, 8], [3, 4])]
    half = load(folder, dtype="bfloat16")
    assert half.shares_prefixes and half.device.type == DEVICE
    full = load(folder)
    found, expected = half(branches, 1.0)[0], full(branches, 1.0)[0]
    torch.testing.assert_close(found, expected, atol=0.03, rtol=0)
    (found.sum() + expected.sum()).backward()
    for rounded, exact in zip(
        half.layers[0].parameters(), full.layers[0].parameters(), strict=True
    ):
        assert rounded.grad.dtype == torch.bfloat16
        assert (rounded.grad - exact.grad).norm() <= 0.05 * exact.grad.norm()
