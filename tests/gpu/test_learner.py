"""The CUDA learner gives the flat model's loss and gradients."""

from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from etude.core.engines import Branch, Datum
from etude.model.cuda import layers
from etude.model.cuda.checks import require_close
from tests import trees
from tests.gpu.emulation import Watch
from tests.gpu.models import EXACT, FUSED_DTYPE, graphs_compiled
from tests.learner.test_learner import DATA, learner_of, loss
from tests.model.test_parity import assert_same
from tests.tiny import HYBRIDS, SHARED, load, plain_scores, save_model, stock

QUICK = ["qwen3", "gemma3_text", "gemma2", "gpt_oss"]


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    root = tmp_path_factory.mktemp("wide")
    shape = {"head_dim": 16, "hidden_size": 64, "initializer_range": 0.15 if EXACT else 0.05}
    if not EXACT:  # all of them, or rounding would change which are chosen
        shape["num_experts_per_tok"] = 4
    return cache(lambda family: save_model(root / family, family, **shape))


@cache
def pair(folder):
    return load(folder, dtype=FUSED_DTYPE), stock(folder)


def assert_flat(model, net, branches):
    """Log-probs, entropy and every gradient. In bfloat16, to within its rounding."""
    if EXACT:
        return assert_same(model, net, branches, 0.7)
    plain = [torch.stack(plain_scores(net, b.tokens, b.targets, 0.7)) for b in branches]
    results = []
    for scores, owner in (
        (torch.stack(model(branches, 0.7)[:2]), model.net),
        (torch.cat(plain, 1), net),
    ):
        gradients = torch.autograd.grad(
            scores.sum(), list(owner.parameters()), materialize_grads=True
        )
        results.append([scores.cpu(), torch.cat([g.flatten() for g in gradients]).cpu()])
    return require_close(*results, torch.bfloat16, slack=4)


def marks_of(family):
    if family in QUICK:
        return []
    is_dense = family not in HYBRIDS and "moe" not in family
    return [pytest.mark.slow] if is_dense else [pytest.mark.slow, pytest.mark.on_gpu]


@pytest.mark.parametrize("family", [pytest.param(f, marks=marks_of(f)) for f in SHARED])
@settings(max_examples=4)
@given(trees.branches(4))
def test_log_probs_entropy_and_gradients_on_random_trees(wide, family, branches):
    model, net = pair(wide(family))
    kernels = {"attention": "fused", "head": "fused", "layers": "eager"}
    assert model.backend.kernels == kernels | ({"mixers": "shared"} if family in HYBRIDS else {})
    assert_flat(model, net, branches)


def test_scoring_the_reference_and_training_round_alike_before_the_weights_move(wide):
    learner = learner_of(wide("qwen3"), dtype="bfloat16", lora_rank=4)
    compiled = graphs_compiled()
    passes = [learner.forward(DATA, 1.0, reference) for reference in (False, True)]
    trained = np.concatenate(learner.forward_backward(DATA, 1.0, loss).logprobs)
    assert all(np.array_equal(np.concatenate(one.logprobs), trained) for one in passes)
    assert graphs_compiled() == compiled and learner.model.backend.kernels["layers"] == "compiled"


def growing(length):
    return [
        Branch([1] * length + [i, 3, 4], [length, length + 2]) for i in (5, 6, 7)[: length % 3 + 1]
    ]


@pytest.mark.parametrize(
    ("family", "kinds", "lengths"),
    [
        ("qwen3", 1, (2, 61, 63)),
        pytest.param("gemma3_text", 2, (2, 61, 63), marks=pytest.mark.slow),
        pytest.param("gemma2", 2, (2, 130, 253), marks=pytest.mark.slow),
    ],
)
def test_one_compiled_graph_serves_each_kind_of_layer_at_every_size(wide, family, kinds, lengths):
    torch.compiler.reset()
    learner, net = learner_of(wide(family), dtype=FUSED_DTYPE), stock(wide(family))
    assert learner.model.backend.kernels["layers"] == "compiled"
    learner = learner_of(wide(family), dtype=FUSED_DTYPE)  # a second policy needs none either
    compiled, model = graphs_compiled(), load(wide(family), dtype=FUSED_DTYPE)
    model.backend.prepare_training(model)
    for length in lengths:
        assert_flat(model, net, growing(length))
    assert graphs_compiled() == compiled
    graphs = torch._dynamo.eval_frame._debug_get_cache_entry_list(layers._forward)
    assert len(graphs) == kinds


def test_compiled_lora_layers_may_be_recomputed_or_offloaded(wide):
    gradients, compiled = [], None
    for config in ({}, {"activation_checkpointing": True}, {"activation_offload": True}):
        learner = learner_of(wide("qwen3"), config, dtype=FUSED_DTYPE, lora_rank=4)
        assert learner.model.backend.kernels["layers"] == "compiled"
        compiled = compiled or graphs_compiled()
        for _ in range(2):  # the first puts back each layer's compiled forward
            learner.forward_backward(
                [Datum([Branch([3] * 300, [299])])], 1.0, lambda s, _: s.entropy.sum()
            )
        gradients.append([p.grad for p in learner.model.trainable().values()])
        assert isinstance(learner.model.layers[0].forward, layers.CompiledForward)
    assert graphs_compiled() == compiled
    for found in gradients[1:]:
        require_close(found, gradients[0], getattr(torch, FUSED_DTYPE))


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_host_waits_at_the_end_of_a_pass_and_not_for_each_episode(wide, family):
    learner = learner_of(wide(family), {"micro_batch_tokens": 9}, dtype=FUSED_DTYPE, compile=False)

    def waits(data):
        with Watch().everything() as watch:
            learner.forward_backward(data, 1.0, loss)
        return watch.waits

    more = [Datum([Branch([i] * 6, [3, 4, 5])], DATA[0].inputs) for i in range(8)]
    assert waits(more) == waits(DATA[:1])
    assert len(waits(more)) <= 3
