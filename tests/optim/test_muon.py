import torch
from torch import nn

from etude.optim.config import OptimizerConfig
from etude.optim.optimizer import Optimizer, orthogonalised
from tests.tiny import load


def test_steps_equal_those_of_torchs_muon_and_adamw():
    torch.manual_seed(0)
    start = {"wide": torch.randn(8, 24), "tall": torch.randn(24, 8), "table": torch.randn(5, 8)}
    weights, peer_weights = (
        {k: nn.Parameter(v.clone()) for k, v in start.items()} for _ in range(2)
    )
    config = OptimizerConfig(name="muon", weight_decay=0.1, max_grad_norm=0)
    optimizer = Optimizer(weights, config, hidden_matrices=["wide", "tall"])
    shared = {"lr": 0.01, "weight_decay": 0.1}
    peers = [
        torch.optim.Muon(
            [peer_weights["wide"], peer_weights["tall"]], adjust_lr_fn="match_rms_adamw", **shared
        ),
        torch.optim.AdamW([peer_weights["table"]], **shared),
    ]
    for _ in range(3):
        for name, value in start.items():
            weights[name].grad = torch.randn_like(value)
            peer_weights[name].grad = weights[name].grad.clone()
        optimizer.step(0.01)
        for peer in peers:
            peer.step()
    for name, value in start.items():  # torch's rounds are in bfloat16
        assert (weights[name] - peer_weights[name]).norm() < 0.04 * (
            peer_weights[name] - value
        ).norm()


def test_each_expert_is_made_orthogonal_alone():
    stack = torch.randn(3, 16, 4, generator=torch.Generator().manual_seed(0))
    stack[1] *= 1e-6
    stack[2] = 0
    found = orthogonalised(stack)
    assert ((torch.linalg.svdvals(found[:2]) - 0.95).abs() < 0.3).all() and not found[2].any()


def test_embeddings_heads_and_vectors_are_left_to_adamw(tiny):
    names = load(tiny("gpt_oss")).hidden_matrices()
    assert any("experts.gate_up_proj" in name for name in names)
    assert not any(word in name for name in names for word in ("embed", "head", "norm", "bias"))
