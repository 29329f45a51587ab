"""`maintenance` and `quadruped`."""

import csv
import math

import numpy as np
import pytest
import torch
from PIL import Image

import etude
from etude import control
from etude.control.envs import go2
from etude.control.envs.dependencies import read_graph, seeded_graph
from etude.control.envs.maintenance import Maintenance
from etude.control.envs.quadruped import STANCE, Quadruped

GRAPH = "Component;Weight;Depends on;Strength\n=pump;3;;\nvalve;1;=pump;0,5\ntap;0;valve;0,4\n"


@pytest.fixture
def graph(tmp_path):
    (path := tmp_path / "graph.csv").write_text(GRAPH, encoding="utf-16")
    return path


def test_risk_ages_spreads_and_falls_with_a_service(graph):
    env = Maintenance(1, crews=2, days=2, graph=graph)
    env.reset(0)
    env.ages[0, :3] = torch.tensor([149.0, 74.0, 10.0])
    first = float(env.risk)
    one = env.step(torch.tensor([[3, 3]]))
    waited = 0.75 * (1 - math.exp(-1)) + 0.25 * (1 - math.exp(-(0.5**1.2) - 0.5))
    assert float(env.risk) == pytest.approx(waited) and not one.terminated
    two = env.step(torch.tensor([[0, 0]]))
    mean = (waited + 0.25 * (1 - math.exp(-((76 / 150) ** 1.2)))) / 2
    assert float(two.metrics["risk"]) == pytest.approx(mean) and two.terminated
    assert float(one.reward + two.reward) == pytest.approx(100 * (first - mean), abs=1e-4)


@pytest.mark.parametrize(
    ("separator", "written", "weights"),
    [
        (";", ["0,5", "2.300", "2,300", "1.000.000", "1.200,5"], [0.5, 2300, 2.3, 1e6, 1200.5]),
        (",", ["0.5", "2.300", "2,300", "1,200.5", "1 200"], [0.5, 2.3, 2300, 1200.5, 1200]),
        (",", ["1.125", "2"], [1.125, 2]),
    ],
)
def test_a_graphs_numbers_follow_its_decimal_mark(tmp_path, separator, written, weights):
    rows = [f'c{i}{separator}"{text}"' for i, text in enumerate(written)]
    (path := tmp_path / "graph.csv").write_text("\n".join([f"component{separator}weight", *rows]))
    assert read_graph(path).weights == weights


def test_spread_takes_the_strongest_path_even_round_a_cycle(tmp_path):
    rows = "component,depends_on,strength\n1,2,0.5\n2,3,0.5\n3,1,1\n1,3,0.1\n"
    (path := tmp_path / "graph.csv").write_text(rows)
    assert read_graph(path).spread().tolist() == [[1, 0.5, 0.25], [0.5, 1, 0.5], [1, 0.5, 1]]
    assert seeded_graph(337, 1) == seeded_graph(337, 1) != seeded_graph(337, 2)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("component,depends_on\na,b\n", "depends on 'b', which has no row"),
        ("component,weight\na,1\na,2\n", "different weight"),
        ("component,wieght\na,1\n", "Did you mean 'weight'"),
        ('component,weight\na,"1,500"\n', "plain number"),
        ("component;weight\na;1.500\n", "may have thousands or a fraction"),
        ("component,depends_on,strength\na,,\nb,a,30\n", "from 0 to 1"),
        ("name,weight\na,1\n", "no `component`"),
        ("component\n" + "".join(f"c{i}\n" for i in range(5001)), "over the limit"),
    ],
    ids=range(8),
)
def test_a_bad_graph_is_named(tmp_path, rows, message):
    (path := tmp_path / "graph.csv").write_text(rows)
    with pytest.raises(etude.InputError, match=message):
        read_graph(path)


def test_a_name_is_one_however_it_was_encoded_and_stray_ones_are_pointed_out(tmp_path, caplog):
    rows = "component,depends_on\nSüd 1,\nfan,Su\u0308d\u00a01\nFan,Süd  1\nTotal,\n"
    (path := tmp_path / "graph.csv").write_text(rows, encoding="utf-8")
    assert read_graph(path).edges.keys() == {(1, 0), (2, 0)}
    assert "nothing links to 'Total'." in caplog.text and "'fan' and 'Fan'" in caplog.text


def test_the_ranker_learns_to_beat_greedy(tmp_path):
    small = {"env": {"components": 60, "crews": 2, "days": 60}, "eval": {"episodes": 8}}
    run = control.train("maintenance", steps=25, out=tmp_path, quiet=True, **small)
    others = {name: row["env/risk"] for name, row in run.evals[-1]["baselines"].items()}
    assert run.evals[-1]["env/risk"] < others["greedy"] < others["nothing"]
    assert run.export(tmp_path / "policy.onnx").stat().st_size


def test_the_schedule_is_written_as_text(graph, tmp_path):
    control.evaluate(
        "maintenance", env={"graph": graph, "days": 4, "crews": 4}, out=tmp_path / "out"
    )
    with (tmp_path / "out/schedule.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [row["day"] for row in rows] == list("1234")
    for row in rows:  # untrained, all scores are equal
        assert {row[f"crew_{i}"] for i in "123"} == {"'=pump", "valve", "tap"}
    assert Image.open(tmp_path / "out/schedule.png").size == (1170, 780)


def test_the_go2_stands_on_pd_servos_and_only_walking_is_a_success(tmp_path):
    model = go2.load_model(None)
    assert model.actuator_biasprm[:, :3].tolist() == [[0, -20, -0.5]] * 12
    assert model.actuator_forcerange[:3, 1].tolist() == [23.7, 23.7, 45.43]
    still = {"sideways": (0, 0), "turn": (0, 0), "seconds": 2}
    for speed, success in ((0.0, 1), (0.5, 0)):
        env = Quadruped(2, forward=(speed, speed), **still)
        assert env.reset(0)["policy"].shape == (2, 45)
        steps = [env.step(torch.zeros(2, 12)) for _ in range(100)]
        assert [bool(s.truncated.all()) for s in steps] == [False] * 99 + [True]
        assert steps[-1].metrics["success"].tolist() == [success] * 2
        assert 0.24 < steps[-1].final_observation["critic"][0, -1] < 0.32
    control.evaluate("quadruped", eval={"episodes": 1}, env={"seconds": 1}, out=tmp_path)
    assert Image.open(tmp_path / "walk.gif").n_frames == 25


def test_the_go2_senses_in_its_own_frame_and_ends_when_it_falls():
    env = Quadruped(2)
    env.reset(0)
    half = math.sqrt(0.5)
    env._pose[:, 3:7] = [[half, 0, 0, half], [half, half, 0, 0]]  # turned left; on its right side
    env._pose[:, 2], env._motion[:, :3] = 1, [0, 1, 0]
    step = env.step(torch.from_numpy((env._pose[:, 7:] - STANCE) * 4).float())
    known = step.final_observation["critic"]
    np.testing.assert_allclose(known[0, 45:47] / 2, [1, 0], atol=0.02)
    np.testing.assert_allclose(known[:, 3:6], [[0, 0, -1], [0, -1, 0]], atol=0.02)
    assert step.terminated.tolist() == [False, True]
