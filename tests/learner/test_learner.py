import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.multiprocessing.reductions import StorageWeakRef

import etude
from etude.core.engines import Branch, Datum
from etude.core.tree import TokenTree
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.learner.packing import pack
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from tests import trees
from tests.tiny import load, plain_scores, save_model, stock

pytestmark = pytest.mark.parity

EPISODES = [
    [Branch([1, 2, 3, 4, 5, 6], [3, 4, 5])],
    [Branch([1, 2, 3, 7, 8], [3, 4]), Branch([1, 2, 9, 9, 9, 9], [5])],
    [Branch([4, 4, 4], [2])],
    [Branch([1, 2, 3, 4, 5, 6], [3, 4, 5])],
]
DATA = [
    Datum(branches, {"weights": np.full(sum(len(b.targets) for b in branches), w, np.float32)})
    for branches, w in zip(EPISODES, (1.0, -2.0, 0.5, 0.25), strict=True)
]


def loss(scores, inputs):
    """Not linear in an episode's log-probs, so an episode split over two passes would show."""
    return (scores.logprobs * inputs["weights"]).mean() ** 2


def learner_of(folder, config=None, optimizer=None, **model):
    config, optimizer = LearnerConfig(**config or {}), OptimizerConfig(**optimizer or {})
    return LocalLearner(load(folder, **model), Source(str(folder)), config, optimizer, True)


def plain_loss(net):
    total = 0
    for datum in DATA:
        logprobs = torch.cat([plain_scores(net, b.tokens, b.targets)[0] for b in datum.branches])
        total += (logprobs * torch.tensor(datum.inputs["weights"])).mean() ** 2
    return total


@pytest.mark.parametrize("family", ["llama", "gpt2", "lfm2"])
@pytest.mark.parametrize(
    "config",
    [{}, {"micro_batch_tokens": 1}, {"micro_batch_tokens": 8}, {"activation_checkpointing": True}],
)
def test_the_gradient_is_the_same_however_the_batch_is_cut(tiny, family, config):
    learner, net = learner_of(tiny(family), config), stock(tiny(family))
    result = learner.forward_backward(DATA, 1.0, loss)
    expected = plain_loss(net)
    expected.backward()
    assert result.loss == pytest.approx(expected.item(), rel=1e-5)
    assert [len(values) for values in result.logprobs] == [3, 3, 1, 3]
    for name, parameter in net.named_parameters():
        found = learner.model.net.get_parameter(name).grad.cpu()
        torch.testing.assert_close(found, parameter.grad, atol=2e-3, rtol=1e-3)


def test_checkpointing_keeps_far_fewer_activations(tiny):
    def kept(on):
        learner, sizes = learner_of(tiny(), {"activation_checkpointing": on}), []
        hooks = (lambda x: sizes.append(x.numel()) or x, lambda x: x)

        def loss(scores, _):
            sizes.append(None)  # the forward pass is over
            return scores.logprobs.sum()

        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            learner.forward_backward([Datum([Branch([3] * 500, [499])])], 1.0, loss)
        return sum(sizes[: sizes.index(None)])

    assert kept(True) < kept(False) / 5


def test_offloaded_activations_leave_memory_and_give_the_same_gradient(tiny):
    def run(**config):
        learner, outputs, alive = learner_of(tiny(), config), [], []
        learner.model.net.model.layers[0].register_forward_hook(
            lambda _, __, output: outputs.append(StorageWeakRef(output.untyped_storage()))
        )

        def loss(scores, _):
            alive.append(not outputs[0].expired())
            return scores.logprobs.sum()

        tokens = list(range(250)) * 4
        learner.forward_backward([Datum([Branch(tokens, range(1, 1000))])], 1.0, loss)
        return alive[0], [p.grad.to_dense() for p in learner.model.trainable().values()]

    (kept, expected), (held, found) = (
        run(activation_checkpointing=True),
        run(activation_offload=True),
    )
    assert kept and not held
    torch.testing.assert_close(found, expected)


def test_expert_load_is_what_the_router_chose_even_when_layers_are_recomputed(tiny):
    tokens = list(range(40))
    routed = stock(tiny("qwen3_moe"))(torch.tensor([tokens[:-1]]), output_router_logits=True)
    expected = [
        r.topk(2).indices.flatten().bincount(minlength=4).tolist() for r in routed.router_logits
    ]
    learner = learner_of(tiny("qwen3_moe"), {"activation_checkpointing": True})
    data = [Datum([Branch(tokens, [39])])] * 2
    result = learner.forward_backward(data, 1.0, lambda scores, _: scores.logprobs.sum())
    assert result.expert_tokens.tolist() == expected


def test_steps_equal_torchs_adamw_with_clipping(tiny):
    learner = learner_of(tiny(), optimizer={"max_grad_norm": 0.5, "eps": 1e-4})
    net = stock(tiny())
    adamw = torch.optim.AdamW(net.parameters(), lr=1e-3, weight_decay=0, eps=1e-4)
    for _ in range(3):
        learner.forward_backward(DATA, 1.0, loss)
        plain_loss(net).backward()
        norm = torch.nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        assert learner.step(1e-3) == pytest.approx(norm.item(), rel=1e-4)
        adamw.step()
        adamw.zero_grad()
    for name, parameter in net.named_parameters():
        found = learner.model.net.get_parameter(name).cpu()
        torch.testing.assert_close(found, parameter, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_lora_leaves_frozen_weights_and_the_reference_as_they_were(tiny, family):
    learner = learner_of(tiny(family), {"activation_checkpointing": True}, lora_rank=4)
    frozen = {n: p.clone() for n, p in learner.model.named_parameters() if "lora_" not in n}
    before = learner.forward(DATA, 1.0).logprobs[0]
    learner.forward_backward(DATA, 1.0, loss)
    learner.step(1e-2)
    assert all(torch.equal(learner.model.get_parameter(name), p) for name, p in frozen.items())
    assert np.abs(learner.forward(DATA, 1.0).logprobs[0] - before).max() > 1e-3
    np.testing.assert_allclose(
        learner.forward(DATA, 1.0, reference=True).logprobs[0], before, atol=1e-6
    )


@pytest.mark.parametrize(
    ("family", "model"),
    [
        ("llama", {}),
        ("qwen3_moe", {}),
        ("llama", {"lora_rank": 2}),
        ("llama", {"dtype": "bfloat16"}),
    ],
)
def test_a_loaded_learner_goes_on_as_the_saved_one_does(tiny, tmp_path, family, model):
    first, second = (learner_of(tiny(family), **model) for _ in range(2))
    first.forward_backward(DATA, 1.0, loss)
    first.step(1e-3)
    first.save(tmp_path)
    second.load(tmp_path)
    for learner in (first, second):
        learner.forward_backward(DATA, 1.0, loss)
        learner.step(1e-3)
    exact = (
        {"atol": 0, "rtol": 0} if first.model.device.type == "cpu" else {"atol": 2e-3, "rtol": 0.01}
    )
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict(), **exact)


def test_master_weights_keep_updates_that_bfloat16_would_round_away(tiny, tmp_path):
    learner = learner_of(tiny(), dtype="bfloat16")
    before = learner.model.net.model.norm.weight.detach().float().cpu()
    learner.forward_backward(DATA, 1.0, loss)
    learner.step(1e-5)
    learner.save(tmp_path)
    assert torch.equal(learner.model.net.model.norm.weight.float().cpu(), before)
    moved = (stock(tmp_path).model.norm.weight - before).abs()
    assert moved.median().item() == pytest.approx(1e-5, rel=0.05)


def test_a_non_finite_gradient_changes_no_weight(tiny):
    learner = learner_of(tiny())
    before = {name: value.clone() for name, value in learner.model.state_dict().items()}
    learner.forward_backward(DATA, 1.0, lambda scores, _: scores.logprobs.sum() * math.inf)
    with pytest.raises(etude.RunError, match="not finite"):
        learner.step(1e-3)
    torch.testing.assert_close(learner.model.state_dict(), before, atol=0, rtol=0)


@given(trees.branches(most=12), st.integers(1, 60))
def test_micro_batches_hold_every_episode_once_within_the_budget(branches, budget):
    batches = pack([Datum([branch]) for branch in branches], budget)
    assert sorted(i for batch in batches for i in batch.members) == list(range(len(branches)))
    for batch in batches:
        fed = [branches[i].tokens[: branches[i].targets[-1]] for i in batch.members]
        assert len(TokenTree.of(fed)) == batch.tokens
        assert batch.tokens <= budget or len(batch.members) == 1


def test_micro_batches_are_cut_between_groups():
    data = [
        Datum([Branch([task] * 100 + [i] * 6, [105])]) for i in range(4, 8) for task in (1, 2, 3)
    ]
    assert sum(batch.tokens for batch in pack(data, 230)) == 3 * (100 + 4 * 5)


@pytest.mark.parametrize("opening", [250, 400])
def test_a_prefix_that_fills_a_pass_is_still_computed_once(tmp_path, monkeypatch, opening):
    monkeypatch.setattr("etude.learner.memory.MAX_TOKENS", 256)
    save_model(tmp_path, num_hidden_layers=12)
    targets = [opening + 5]
    data = [Datum([Branch([3] * opening + [i] * 6, targets)]) for i in range(4, 7)]
    found = []
    for config in ({}, {"micro_batch_tokens": 256}, {"activation_checkpointing": False}):
        learner = learner_of(tmp_path, config)
        result = learner.forward_backward(data, 1.0, lambda scores, _: scores.logprobs.sum())
        found.append((result.tokens_computed, learner.step(0.0)))
    assert [tokens for tokens, _ in found] == [opening + 3 * 5, *[3 * (opening + 5)] * 2]
    assert found[0][1] == pytest.approx(found[1][1], rel=1e-3)


def running_out(learner, limit):
    """A device on which a backward pass fails halfway when it has over `limit` tokens."""
    sizes = []

    def fail(gradient):
        sizes.append(gradient.shape[1])
        if sizes[-1] > limit():
            raise torch.OutOfMemoryError

    def watch(layer, inputs, output):
        output.register_hook(fail)

    learner.model.layers[0].register_forward_hook(watch)
    return sizes


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_out_of_memory_shrinks_the_micro_batch_and_counts_no_gradient_twice(tiny, dtype, caplog):
    roomy, tight = (learner_of(tiny(), dtype=dtype) for _ in range(2))
    for learner in (roomy, tight):
        learner.forward_backward(DATA[:1], 1.0, loss)  # what was gathered before must survive
    sizes = running_out(tight, lambda: 9)
    tight._recompute_factor = 1.0
    expected, found = (learner.forward_backward(DATA, 1.0, loss) for learner in (roomy, tight))
    assert sizes[0] > 9 and "goes on with micro-batches of" in caplog.text
    tolerance = 1e-4 if dtype == "float32" else 3e-2
    assert found.loss == pytest.approx(expected.loss, rel=tolerance)
    for name, master in roomy._optimizer.masters.items():
        error = (tight._optimizer.masters[name].grad - master.grad).norm()
        assert error <= tolerance * master.grad.norm(), name
    sizes.clear()
    tight.forward_backward(DATA, 1.0, loss)
    assert max(sizes) <= 9


def test_one_episode_that_does_not_fit_is_recomputed_then_offloaded_then_refused(tiny, caplog):
    learner = learner_of(tiny())
    running_out(learner, lambda: 99 if learner._offloads_from <= 5 else 0)
    learner.forward_backward(DATA[:1], 1.0, loss)
    assert [record.args for record in caplog.records] == [
        ("micro-batches of 3 tokens",),
        ("the activations of 5 tokens or more offloaded",),
    ]
    running_out(learner, lambda: 0)
    with pytest.raises(torch.OutOfMemoryError):
        learner.forward_backward(DATA, 1.0, loss)
    assert (learner.token_budget, learner._offloads_from) == (3, 5)  # what did not help is undone


def test_shrinking_ends_when_episodes_are_too_small_to_be_parted(tiny):
    learner = learner_of(tiny())
    running_out(learner, lambda: 0)
    with pytest.raises(torch.OutOfMemoryError):
        learner.forward_backward([Datum([Branch([1, 2], [1])])] * 2, 1.0, lambda s, _: s.entropy[0])


def test_a_loss_may_change_its_inputs_in_place(tiny):
    def doubling(scores, inputs):
        return (scores.logprobs * inputs["weights"].mul_(2)).mean() ** 2

    learner = learner_of(tiny())
    found, plain = (learner.forward_backward(DATA, 1.0, own).loss for own in (doubling, loss))
    assert found == pytest.approx(4 * plain)


def test_layers_are_not_recomputed_to_share_a_few_tokens():
    data = [Datum([Branch([1] * 10 + [i] * 101, [110])]) for i in range(4, 12)]
    assert [batch.tokens for batch in pack(data, 410, recompute_factor=5)] == [410, 410]
