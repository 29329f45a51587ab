"""TRL samples and scores a batch. Etude must find the same advantages, loss and gradient in it."""

import pytest
import torch
import trl
from datasets import Dataset

from etude.algorithms.config import AlgorithmConfig
from etude.algorithms.episode_loss import EpisodeLoss
from etude.algorithms.traces import weigh
from etude.core.episode import Episode, Turn
from etude.learner.config import LearnerConfig
from etude.learner.local import LocalLearner
from etude.model.source import Source
from etude.optim.config import OptimizerConfig
from tests.algorithms.episodes import traces
from tests.tiny import load

REWARDS = [0.0, 1.0, 1.0, 3.0, 2.0, None, 0.5, 0.0]
ROWS = [{"prompt": prompt} for prompt in ("One", "Another") for _ in range(4)]
LONGEST = 6


def sampled_by_trl(tiny, tmp_path, kind="GRPO", rewards=REWARDS, **settings):
    config = getattr(trl, f"{kind}Config")(
        output_dir=tmp_path,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=LONGEST,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        **{"beta": 0.0, **settings},
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        str(tiny()), lambda **_: rewards, args=config, train_dataset=Dataset.from_list(ROWS)
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer, trainer._generate_and_score_completions([dict(row) for row in ROWS])


def as_traces(batch, config, rewards=REWARDS):
    episodes = []
    for i, reward in enumerate(rewards):
        prompt = batch["prompt_ids"][i][batch["prompt_mask"][i].bool()].tolist()
        reply = batch["completion_ids"][i][batch["completion_mask"][i].bool()].tolist()
        episodes.append(Episode(i // 4, {"agent": reward}))
        episodes[-1].add_turn(Turn("agent", "default", "", "stop"), prompt, reply)
    groups = traces([episodes[:4], episodes[4:]], config)
    flat = [trace for group in groups for trace in group]
    for trace, values in zip(flat, config.estimator()(groups), strict=True):
        trace.put("advantages", values)
    return groups, flat


@pytest.mark.parametrize(
    ("kind", "trl_settings", "algorithm", "factors"),
    [
        ("GRPO", {"scale_rewards": "none"}, "dr_grpo", [1] * 7),
        ("RLOO", {}, "rloo", [1] * 7),
        # TRL divides by the sample deviation, and Etude by the population's.
        ("GRPO", {}, "grpo", [(3 / 4) ** 0.5] * 4 + [(2 / 3) ** 0.5] * 3),
    ],
)
def test_advantages(tiny, tmp_path, kind, trl_settings, algorithm, factors):
    _, batch = sampled_by_trl(tiny, tmp_path, kind, **trl_settings)
    _, flat = as_traces(batch, AlgorithmConfig(name=algorithm))
    found = [t.inputs["advantages"][0] * factor for t, factor in zip(flat, factors, strict=True)]
    expected = [
        a for a, r in zip(batch["advantages"].tolist(), REWARDS, strict=True) if r is not None
    ]
    assert found == pytest.approx(expected, abs=5e-4)


@pytest.mark.parametrize(
    ("trl_settings", "algorithm"),
    [
        ({"loss_type": "grpo"}, {"aggregation": "sequence", "dual_clip": 0}),
        ({"loss_type": "dr_grpo"}, {"aggregation": "constant", "dual_clip": 0}),
        ({"loss_type": "dapo", "epsilon_high": 0.28, "delta": 3.0}, {"name": "dapo"}),
        ({"loss_type": "cispo", "epsilon_high": 5.0}, {"name": "cispo"}),
        (
            {"loss_type": "grpo", "importance_sampling_level": "sequence"},
            {"name": "gspo", "clip": 0.2, "anchor": "sampler", "dual_clip": 0},
        ),
        (
            {"loss_type": "dapo", "beta": 0.1, "use_bias_correction_kl": False},
            {"kl_weight": 0.1, "dual_clip": 0},
        ),
    ],
    ids=["grpo", "dr_grpo", "dapo", "cispo", "gspo", "k3"],
)
def test_losses_and_gradients(tiny, tmp_path, trl_settings, algorithm):
    rewards = [reward or 0.0 for reward in REWARDS]
    trainer, batch = sampled_by_trl(
        tiny, tmp_path, rewards=rewards, scale_rewards="none", **trl_settings
    )
    torch.manual_seed(0)
    batch["completion_mask"] *= torch.arange(LONGEST) < torch.randint(1, LONGEST + 1, (8, 1))
    batch["num_items_in_batch"] = batch["completion_mask"].sum()
    for name in ("old_per_token_logps", "ref_per_token_logps"):  # far enough to meet every clip
        batch[name] = -5.5 + torch.randn(8, LONGEST)
    expected = trainer._compute_loss(trainer.model, batch)
    expected.backward()

    config = AlgorithmConfig(divide_by_std=False, **algorithm)
    groups, flat = as_traces(batch, config, rewards)
    for i, trace in enumerate(flat):
        trace.put("sampled_logprobs", batch["old_per_token_logps"][i, : trace.size].numpy())
        trace.put("reference_logprobs", batch["ref_per_token_logps"][i, : trace.size].numpy())
    model = load(tiny())
    learner = LocalLearner(model, Source(str(tiny())), LearnerConfig(), OptimizerConfig())
    data = [trace.datum() for trace in weigh(groups, config.aggregation, LONGEST)]
    assert learner.forward_backward(data, 1.0, EpisodeLoss(config)).loss == pytest.approx(
        expected.item(), abs=1e-4
    )
    for name, parameter in trainer.model.named_parameters():
        found = model.net.get_parameter(name).grad.to_dense()
        torch.testing.assert_close(found, parameter.grad, atol=1e-4, rtol=1e-3)
