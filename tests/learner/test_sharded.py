"""Real ranks give what one process does, for each kind of parallelism."""

import json
import sys
import time
from contextlib import ExitStack
from functools import cache
from itertools import chain
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from etude.core.engines import Branch, Datum
from etude.core.tree import TokenTree
from etude.learner import checkpoint
from etude.learner.packing import partition
from etude.model.weights import read_trained
from tests import trees
from tests.learner.ranks import exercise, learner_of
from tests.servers import running
from tests.tiny import DEVICE, save_model

pytestmark = [pytest.mark.parity, pytest.mark.xdist_group("ranks")]

LAYOUTS = {
    "fsdp": {},
    "hsdp": {"replicas": 2},
    "tensor": {"tensor": 2},
    "context": {"context": 2},
}
RECOMPUTED = {"learner": {"activation_checkpointing": True}}
KINDS = {
    "llama": ("llama", {"values": True}),
    "lora": ("qwen3", {"model": {"lora_rank": 3}, "optimizer": "muon", **RECOMPUTED}),
    "muon": ("qwen3_moe", {"optimizer": "muon"}),
}
TWO = {
    f"{layout}-{kind}": (family, case | {"layout": LAYOUTS[layout]})
    for layout in LAYOUTS
    for kind, (family, case) in KINDS.items()
} | {
    "tensor-biases": (
        "phi",
        {"layout": {"tensor": 2}, "model": {"lora_rank": 2, "lora_targets": ["dense"]}},
    ),
    "tensor-biases-trained": ("phi", {"layout": {"tensor": 2}}),
    "tensor-unplanned-norms": ("glm4_moe", {"layout": {"tensor": 2}}),
    "context-sinks": ("gpt_oss", {"layout": {"context": 2}}),
    "context-odd-heads": ("odd", {"layout": {"context": 2}, **RECOMPUTED}),
    "fsdp-vision": ("idefics3", {}),
    "fsdp-bfloat16": ("llama", {"model": {"dtype": "bfloat16"}, "values": True}),
    "tensor-bfloat16-lora": (
        "qwen3",
        {"model": {"dtype": "bfloat16", "lora_rank": 2}, "layout": {"tensor": 2}},
    ),
    "tensor-resumed": ("llama", {"layout": {"tensor": 2}, "values": True, "start": True}),
}
FOUR = {
    "hsdp-and-shards": ("llama", {"layout": {"replicas": 2}, "values": True, "start": True}),
    "tensor-and-shards": ("qwen3", {"layout": {"tensor": 2}, "optimizer": "muon"}),
    "tensor-and-context": ("qwen3", {"layout": {"tensor": 2, "context": 2}}),
}


@pytest.fixture(scope="module")
def results(tiny, tmp_path_factory):
    """`results(size)` is the cases, and the folder that so many ranks have filled."""
    root, done = tmp_path_factory.mktemp("ranks"), {}
    odd = save_model(root / "odd", num_attention_heads=3, num_key_value_heads=1, hidden_size=33)
    exercise(learner_of({"model": {"name": str(tiny())}, "values": True}), list, root / "start")

    def of(size):
        if DEVICE == "cuda" and torch.cuda.device_count() < size:
            pytest.skip(f"this needs {size} GPUs")
        if size not in done:
            cases = {
                name: case
                | {
                    "model": {
                        "name": str(odd if family == "odd" else tiny(family)),
                        **case.get("model", {}),
                    }
                }
                | ({"start": str(root / "start")} if "start" in case else {})
                for name, (family, case) in {2: TWO, 4: FOUR}[size].items()
            }
            (folder := root / str(size)).mkdir()
            (folder / "cases.json").write_text(json.dumps(cases))
            done[size] = cases, folder
            command, here = [sys.executable, "-m", "tests.learner.ranks"], Path(__file__).parents[2]
            with ExitStack() as stack:
                ranks = [
                    stack.enter_context(running(*command, r, size, folder, cwd=here))
                    for r in range(size)
                ]
                while None in (ends := [rank.poll() for rank in ranks]) and not any(ends):
                    time.sleep(0.2)
        return done[size]

    return of


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    """`one_process(case)` is a learner, what it showed and its checkpoint, whatever the layout."""

    @cache
    def run(settings):
        case, folder = json.loads(settings), tmp_path_factory.mktemp("alone")
        learner = learner_of(case)
        if "start" in case:
            learner.load(Path(case["start"]))
        return learner, exercise(learner, list, folder), folder

    return lambda case: run(json.dumps(case | {"layout": None}, sort_keys=True))


def distance(found, expected):
    """The largest relative error of any tensor that is not itself rounding."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(value.norm() for value in expected.values())
    return max(
        (found[k].cpu() - v.cpu()).norm() / v.norm().clamp(min=floor).cpu()
        for k, v in expected.items()
    )


@pytest.mark.parametrize(
    "name", [*TWO, *(pytest.param(name, marks=pytest.mark.slow) for name in FOUR)]
)
def test_ranks_give_the_gradient_the_weights_and_the_checkpoint_of_one_process(
    results, one_process, name
):
    cases, folder = results(2 if name in TWO else 4)
    case, found = cases[name], torch.load(folder / f"{name}.pt")
    alone, expected, checkpoint_alone = one_process(case)
    exact = "bfloat16" not in name
    assert distance(found["gradients"][0], expected["gradients"][0]) < (1e-5 if exact else 0.1)
    # The second follows a step, and Muon's iteration magnifies the rounding in a gradient.
    limit = 0.2 if not exact else 1e-3 if case.get("optimizer") else 1e-5
    assert distance(found["gradients"][1], expected["gradients"][1]) < limit
    assert found["norms"] == pytest.approx(expected["norms"], rel=limit)
    for key in ("reference", "after"):
        torch.testing.assert_close(found[key], expected[key], rtol=limit, atol=0)
    assert not torch.allclose(found["reference"], found["after"], rtol=1e-4)
    assert distance(found["sent"], expected["sent"]) < limit
    assert distance(read_trained(folder / name), read_trained(checkpoint_alone)) < limit
    assert (
        distance(*(dict(checkpoint.read_state(path)) for path in (folder / name, checkpoint_alone)))
        < limit
    )
    alone.load(folder / name)


def test_an_optimisers_state_is_split_over_files(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "FILE_BYTES", 100)
    state = {f"p{i}": torch.randn(10) for i in range(5)}
    checkpoint.write_state(state.items(), tmp_path)
    assert len(list(tmp_path.iterdir())) == 3
    torch.testing.assert_close(dict(checkpoint.read_state(tmp_path)), state)


@given(trees.branches(most=12), st.integers(1, 5))
def test_every_episode_goes_to_one_rank(branches, dp_size):
    shares = partition([Datum([branch]) for branch in branches], dp_size)
    assert len(shares) == dp_size and sorted(chain(*shares)) == list(range(len(branches)))


def test_ranks_get_whole_groups_and_even_work():
    lengths = {1: 300, 2: 100, 3: 100, 4: 100}
    data = [
        Datum([Branch([task] * n + [i] * 3, [n + 2])])
        for i in range(5, 9)
        for task, n in lengths.items()
    ]
    sizes = [
        len(TokenTree.of([data[i].branches[0].tokens[:-1] for i in share]))
        for share in partition(data, 2)
    ]
    assert sizes == [308, 324] and partition([], 2) == [[], []]
