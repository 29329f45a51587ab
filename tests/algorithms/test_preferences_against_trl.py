"""TRL and a whole Etude run read the same rows, and must find the same loss and gradient."""

import pytest
import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl.experimental.sdpo.loss_utils import compute_topk_self_distillation_loss
from trl.trainer.distillation_trainer import _chunked_divergence_loss

import etude
from etude.learner.local import LocalLearner
from etude.training import preferences
from tests.tiny import CHATML, make_tokenizer, save_model, stock

TEMPLATE = CHATML.replace("<|im_end|>\n", "<|im_end|>")
"""TRL also trains on what follows a reply's stop token, which no model ever samples."""
TEXTS = [
    ("One?", "a", "bcd"),
    ("Two, then?", "efgh i", "j"),
    ("3", "kl", "km"),
    ("Four", "n", "op"),
]
PAIRS = [
    {
        "prompt": [{"role": "user", "content": prompt}],
        "chosen": [{"role": "assistant", "content": chosen}],
        "rejected": [{"role": "assistant", "content": rejected}],
    }
    for prompt, chosen, rejected in TEXTS
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model, and another of its shape."""
    root = tmp_path_factory.mktemp("pair")
    folders = [save_model(root / str(seed), seed=seed) for seed in range(2)]
    for folder in folders:
        make_tokenizer(TEMPLATE).save_pretrained(folder)
    return [str(folder) for folder in folders]


@pytest.fixture
def first_step(monkeypatch, tmp_path):
    """Runs Etude for one step. Returns the run, and the gradient that it would have applied."""

    def run(**settings):
        gradients = {}

        def step(learner, lr):
            gradients.update(
                {k: p.grad.to_dense().clone() for k, p in learner.model.trainable().items()}
            )
            return 0.0

        monkeypatch.setattr(LocalLearner, "step", step)
        settings = {"rollout": {"tasks_per_step": 4}, "steps": 1, "quiet": True} | settings
        return etude.train(out=tmp_path / "run", **settings), gradients

    return run


def by_trl(kind, model, rows, tmp_path, reference=None, **settings):
    config = getattr(trl, f"{kind}Config")(
        output_dir=tmp_path / "trl",
        per_device_train_batch_size=len(rows),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        **settings,
    )
    extra = {"ref_model": AutoModelForCausalLM.from_pretrained(reference)} if reference else {}
    data = Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")(model, args=config, train_dataset=data, **extra)
    trainer.model.train()
    loss = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return trainer, loss


def assert_same(run, gradients, loss, net):
    assert run.metrics[0]["loss"] == pytest.approx(loss.item(), rel=1e-5, abs=1e-6)
    expected = {k.replace("score", "value_head"): p.grad for k, p in net.named_parameters()}
    assert expected.keys() == gradients.keys()
    ours, theirs = (torch.cat([g[k].flatten() for k in expected]) for g in (gradients, expected))
    assert theirs.norm() > 1e-3 and (ours - theirs).norm() <= 1e-5 * theirs.norm()


@pytest.mark.parametrize(
    ("name", "loss_type"), [("dpo", "sigmoid"), ("dpo_norm", "sigmoid_norm"), ("ipo", "ipo")]
)
def test_dpo_and_its_variants(models, first_step, tmp_path, name, loss_type):
    model, reference = models
    trainer, loss = by_trl(
        "DPO", model, PAIRS, tmp_path, reference, loss_type=[loss_type], beta=0.3
    )
    run, gradients = first_step(
        model={"name": model},
        policies={"reference": {"name": reference}},
        algorithm={"name": name, "beta": 0.3},
        data=PAIRS,
    )
    assert_same(run, gradients, loss, trainer.model)


@pytest.mark.parametrize("order", [1, -1], ids=["one way", "the other"])
def test_kto(models, first_step, tmp_path, monkeypatch, order):
    model, reference = models[::order]  # the estimate of the KL is above 0 in one order only
    sides = zip(PAIRS, ["chosen", "rejected", "chosen", "chosen"], strict=True)
    rows = [{"prompt": p["prompt"], "completion": p[s], "label": s == "chosen"} for p, s in sides]
    weights = {"desirable_weight": 0.7, "undesirable_weight": 2.0}
    trainer, loss = by_trl("KTO", model, rows, tmp_path, reference, **weights)
    places = [rows.index({key: row[key] for key in rows[0]}) for row in trainer.train_dataset]
    mismatched = preferences._mismatched
    monkeypatch.setattr(  # each shuffles the batch in its own way
        preferences,
        "_mismatched",
        lambda traces, limit: mismatched(
            sorted(traces, key=lambda trace: places.index(trace.episode.task_id)), limit
        ),
    )
    run, gradients = first_step(
        model={"name": model},
        policies={"reference": {"name": reference}},
        algorithm={"name": "kto", **weights},
        data=rows,
    )
    assert_same(run, gradients, loss, trainer.model)
    assert run.metrics[0]["baseline_kl"] == pytest.approx(
        trainer._metrics["train"]["kl"][0], abs=1e-4
    )


def test_a_reward_model(models, first_step, tmp_path):
    torch.manual_seed(0)
    start = tmp_path / "classifier"
    AutoModelForSequenceClassification.from_pretrained(models[0], num_labels=1).save_pretrained(
        start
    )
    make_tokenizer(TEMPLATE).save_pretrained(start)
    rows = [row | {"margin": 0.25 * i} for i, row in enumerate(PAIRS)]
    trainer, loss = by_trl("Reward", str(start), rows, tmp_path, center_rewards_coefficient=0.1)
    run, gradients = first_step(
        model={"name": start}, algorithm={"name": "reward", "center_weight": 0.1}, data=rows
    )
    assert_same(run, gradients, loss, trainer.model)


@pytest.mark.parametrize(
    ("name", "top_k"),
    [("forward_kl", 1024), ("reverse_kl", 1024), ("forward_kl", 5), ("reverse_kl", 5)],
)
def test_distillation(models, first_step, name, top_k):
    run, gradients = first_step(
        model={"name": models[0]},
        policies={"teacher": {"name": models[1]}},
        algorithm={"name": "distill", "loss": name, "top_k": top_k},
        data=[{"prompt": prompt} for prompt, *_ in TEXTS],
        rollout={"tasks_per_step": 2, "group_size": 2, "max_tokens": 4},
    )
    student, teacher = nets = [stock(folder) for folder in models]
    states = [[], []]
    for episode in run.episodes(1):
        (tokens,), (turn,) = episode["branches"], episode["turns"]
        for net, found in zip(nets, states, strict=True):
            hidden = net.model(torch.tensor([tokens])).last_hidden_state[0]
            found.append(hidden[turn["start"] - 1 : -1])
    own, taught = torch.cat(states[0]), torch.cat(states[1]).detach()
    heads = student.lm_head.weight, teacher.lm_head.weight.detach()
    if top_k == 1024:  # all the vocabulary
        beta, mask = float(name == "reverse_kl"), torch.ones(1, len(own))
        loss = _chunked_divergence_loss(own[None], taught[None], *heads, mask, beta)[0]
    else:  # TRL takes the top of its first argument, and the KL from that to its second
        logits = [own @ heads[0].T, taught @ heads[1].T][:: 1 if name == "reverse_kl" else -1]
        loss = compute_topk_self_distillation_loss(
            *logits, distillation_topk=top_k, distillation_alpha=1.0, distillation_add_tail=True
        ).mean()
    loss.backward()
    assert_same(run, gradients, loss, student)
