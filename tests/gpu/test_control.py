"""Control on a GPU: no wait for the device while playing or learning, and the update's graph."""

import pytest
import torch
from gymnasium import spaces

from etude import control
from etude.control.config import ControlRecipe
from etude.control.envs.registry import EnvFactory
from etude.control.loop import policy_for
from etude.control.networks import MLP, chunks_for
from etude.control.ppo import PPO
from etude.control.rollout import RolloutCollector
from etude.optim import devices, graphs
from tests.control.toys import Legs
from tests.gpu.emulation import Watch
from tests.tiny import DEVICE

aten = torch.ops.aten
INDEXING = (aten.index, aten.index_put, aten.index_put_)


@pytest.fixture(autouse=True)
def graphs_here(monkeypatch):
    monkeypatch.setattr(devices, "has_graphs", lambda device: True)


class Chooser(control.BatchEnv):
    """Numbers and masked choices. Its mask is of floats, which have to be checked."""

    action_space = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiDiscrete([2, 3])])

    def __init__(self, num_envs, device):
        self.num_envs, self.device = num_envs, device

    def reset(self, seed=0):
        rows = torch.randn(self.num_envs, 5, device=self.device)
        return {"policy": rows, "action_mask": torch.ones_like(rows)}

    def step(self, actions):
        seen, reward = self.reset(), actions[0][:, 0] + actions[1][:, 1]
        ends = seen["policy"][:, :2] > 1
        return control.Transition(seen, reward, ends[:, 0], ends[:, 1], seen, {"gain": reward})


class Peeking(torch.nn.Linear):
    def forward(self, rows):
        return super().forward(rows if rows.abs().max() < 100 else rows / 100)


def parts(make, length=5, actor=None, schedule="adaptive", epochs=2, **top):
    recipe = ControlRecipe(
        env={"name": "own"},
        rollout={"envs": 7},
        policy={"hidden": [8, 8], "actor": actor and "own"},
        algorithm={"epochs": epochs, "minibatches": 2, "value_clip": 0.2, "entropy_weight": 0.01},
        optimizer={"schedule": schedule, "std_space": "linear"},
        steps=4,
        **top,
    )
    env = EnvFactory(recipe, make).make(torch.device(DEVICE))
    policy, first = policy_for(env, recipe, {"actor": actor})
    policy.to(DEVICE)
    return RolloutCollector(env, policy, length, first), PPO(policy, recipe), recipe


def learn(*arguments, **keys):
    rollout, ppo, recipe = parts(*arguments, **keys)
    rows = []
    for step in (1, 2, 3):
        rollout.collect()
        rows.append(ppo.update(rollout.batch(recipe.algorithm), step))
        rollout.normalise()
    return ppo, rows


def waits(watch):
    """Reads, copies from the host's memory, and indexing by flags, which counts them first."""
    found = list(watch.waits)
    for function, arguments, _, output in watch.work:
        kind = getattr(function, "overloadpacket", None)
        flags = kind in INDEXING and any(getattr(x, "dtype", 0) is torch.bool for x in arguments[1])
        if flags or kind is aten.lift_fresh:
            found.append((function, output))
    return found


@pytest.mark.parametrize("make", [Legs, Chooser])
def test_neither_a_step_nor_a_minibatch_waits_for_the_device(make):
    def count(length, epochs):
        rollout, ppo, recipe = parts(make, length, epochs=epochs, cuda_graph=False)
        storage = rollout.actor.data_ptr()
        with Watch().everything() as playing:
            rollout.collect()
        assert rollout.actor.data_ptr() == storage
        batch = rollout.batch(recipe.algorithm)
        with Watch().everything() as learning:
            ppo.update(batch, 1)
        return len(waits(playing)), waits(learning)

    checks, reads = count(1, 1)  # of the whole rollout; of the metrics
    assert count(6, 3) == (checks, reads) and checks <= 2 and reads == ["tolist"]


@pytest.mark.skipif(DEVICE != "cuda", reason="CUDA itself reports the waits.")
@pytest.mark.parametrize("make", [Legs, Chooser])
def test_cuda_sees_no_wait_in_a_step(make, monkeypatch):
    rollout = parts(make)[0]
    monkeypatch.setattr(rollout, "_check", lambda taken: None)
    with graphs._refusing_host_syncs():
        rollout.collect()
    assert rollout.rewards.any()


@pytest.mark.parametrize(
    ("make", "keys"),
    [(Legs, {}), (Chooser, {"schedule": "linear"}), (Chooser, {"actor": torch.nn.Linear})],
)
def test_replaying_the_graph_learns_what_the_plain_update_does(make, keys, caplog, monkeypatch):
    monkeypatch.setattr(MLP, "is_wide", lambda *_: make is Legs)  # so that all three passes run
    plain, expected = learn(make, cuda_graph=False, **keys)
    calls, differentiate = [], PPO.differentiate
    monkeypatch.setattr(PPO, "differentiate", lambda *both: calls.append(0) or differentiate(*both))
    graphed, found = learn(make, **keys)
    assert "Going on" not in caplog.text
    assert len(calls) <= 4 * (3 if DEVICE == "cuda" else 2)  # only the first update runs Python
    torch.testing.assert_close(graphed.optimizer.tensors, plain.optimizer.tensors)
    assert found == [pytest.approx(row, rel=1e-3, abs=1e-6) for row in expected]


def test_away_from_a_cpu_a_robots_networks_take_whole_minibatches_in_plain_products():
    with torch.device("meta"):
        actor, rows = MLP([45, 512, 256, 128, 12], "elu", None), torch.empty(24_576, 45)
    assert actor.is_wide(len(rows)) and chunks_for(rows) == 1


@pytest.mark.parametrize("fault", ["waits", "does nothing", "ignores its inputs"])
def test_a_graph_that_fails_its_check_gives_way_to_the_plain_update(fault, caplog, monkeypatch):
    keys = {"actor": Peeking} if fault == "waits" else {}
    plain, _ = learn(Legs, cuda_graph=False, **keys)

    def capture(pool, step, rewind):
        step()
        learned = [tensor.clone() for tensor in made[0].tensors]
        if fault == "does nothing":
            return lambda: None
        return lambda: [a.copy_(b) for a, b in zip(made[0].tensors, learned, strict=True)]

    made, init = [], PPO.__init__
    monkeypatch.setattr(PPO, "__init__", lambda p, *a: init(p, *a) or made.append(p.optimizer))
    if fault != "waits":
        monkeypatch.setattr(graphs.GraphPool, "capture", capture)
    fallen, _ = learn(Legs, **keys)
    assert caplog.text.count("Going on without a CUDA graph") == 1
    torch.testing.assert_close(fallen.optimizer.tensors, plain.optimizer.tensors)
