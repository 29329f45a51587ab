"""Preferences, reward models and top-k distillation on two ranks learn what one process does."""

import json

import pytest

import etude
from tests.cluster import project
from tests.tiny import save_model
from tests.training.toys import PAIRS

pytestmark = pytest.mark.cluster
cli = project.cli
DISTILL = ["algorithm.name=distill", "policies.teacher.name=./other", "rollout.max_tokens=4"]


@pytest.mark.parametrize(
    ("keys", "layout"),
    [
        (["algorithm.name=kto"], "replicas=1"),
        (["algorithm.name=dpo"], "tensor_parallel=2"),
        (["algorithm.name=reward"], "pipeline_parallel=2"),
        (["algorithm.name=reward"], "context_parallel=2"),
        (["algorithm.name=reward", "model.lora_rank=2"], "replicas=1"),
        ([*DISTILL, "algorithm.loss=forward_kl"], "context_parallel=2"),
        ([*DISTILL, "algorithm.loss=reverse_kl"], "pipeline_parallel=2"),
        ([*DISTILL, "algorithm.loss=reverse_kl"], "replicas=1"),
    ],
    ids=str,
)
def test_two_ranks_learn_what_one_process_does(tmp_path, cli, keys, layout):
    save_model(tmp_path / "model", tie_word_embeddings=True)
    save_model(tmp_path / "other", seed=1)
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PAIRS))
    (tmp_path / "recipe.toml").write_text(
        "steps = 3\ndeterministic = true\nmodel.name = './model'\nenv.data = 'rows.jsonl'\n"
        "optimizer.lr = 1e-3\nrollout.tasks_per_step = 3\n"
    )
    cli("train", "recipe.toml", *keys, "--out", "alone")
    cli("train", "recipe.toml", *keys, "cluster.learners=2", f"cluster.{layout}", "--out", "ranks")
    alone, ranks = (etude.Run(tmp_path / name).metrics for name in ("alone", "ranks"))
    for key in ("loss", "grad_norm"):
        expected = [row[key] for row in alone]
        assert [row[key] for row in ranks] == pytest.approx(expected, rel=2e-3)
