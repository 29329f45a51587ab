"""Small environments whose right answers are known."""

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

from etude import control
from etude.control.config import ControlRecipe
from etude.control.envs.registry import EnvFactory
from etude.control.loop import policy_for
from etude.control.rollout import RolloutCollector

MIXED = spaces.Dict(
    {
        "push": spaces.Box(np.array([-1, 2.0]), np.array([1, 2.1]), dtype=np.float64),
        "pick": spaces.Tuple(
            [
                spaces.Discrete(3, start=-1),
                spaces.MultiDiscrete([[2, 5], [1, 3]], start=[[10, -2], [0, 7]]),
                spaces.MultiBinary([2, 2]),
            ]
        ),
    }
)
QUICK = {"quiet": True, "eval": {"every": 0}, "rollout": {"envs": 8, "length": 16}}


class Match(gymnasium.Env):
    """One step: answer a sign that is hidden in an observation near 1,000."""

    observation_space = spaces.Box(990, 1010, (1,))
    action_space = MIXED

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = self.np_random.choice([-1, 1])
        return np.array([1000 + 0.1 * self.sign], np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action)
        one, grid, bits = action["pick"]
        right = [one == self.sign, grid[0, 1] == 2 * self.sign, bits[1, 0] == (self.sign > 0)]
        reward = sum(right) + (action["push"][0] * self.sign > 0.3)
        return np.zeros(1, np.float32), reward, True, False, {}


class Masked(control.BatchEnv):
    """Three of 1,400 actions are allowed, and the first of them pays."""

    action_space = spaces.Discrete(1400)

    def __init__(self, num_envs, closed: int = -1):
        self.num_envs, self.closed = num_envs, closed

    def reset(self, seed=0):
        self.first = torch.randint(2, (self.num_envs, 1)) * 700
        self.mask = torch.zeros(self.num_envs, 1400, dtype=torch.bool)
        self.mask.scatter_(1, self.first + torch.tensor([5, 60, 699]), True)
        self.mask[torch.arange(self.num_envs) == self.closed] = False
        return {"side": self.first / 700, "action_mask": self.mask}

    def step(self, actions):
        assert self.mask.gather(1, actions[:, None]).all()
        reward = (actions == self.first[:, 0] + 5).float()
        return control.Transition(self.reset(), reward, torch.ones(self.num_envs, dtype=torch.bool))


class Faulty(control.BatchEnv):
    """Counts its steps. At the 50th, `fault(transition)` takes the place of the right one."""

    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, num_envs, fault):
        self.num_envs, self.fault, self.count = num_envs, fault, 0

    def reset(self, seed):
        return {"policy": torch.randn(self.num_envs, 3), "critic": torch.randn(self.num_envs, 4)}

    def step(self, actions):
        assert not actions.isnan().any()
        self.count += 1
        never = torch.zeros(self.num_envs, dtype=torch.bool)
        right = control.Transition(self.reset(0), -actions.abs().sum(1), never, never.clone())
        return (self.fault(right) or right) if self.count == 50 else right


class Legs:
    """An rsl_rl environment with a simulator's habits: it writes over all that it hands out.

    An episode times out after 4 actions, each of which pays for being near the goal.
    """

    num_actions, max_episode_length, dt, render_mode = 1, 4, 0.02, "rgb_array"

    def __init__(self, num_envs, device):
        self.num_envs, self.device, self.extras = num_envs, device, {}
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.int32, device=device)
        self.state, self.reward, self.last = (
            torch.zeros(num_envs, *shape, device=device) for shape in ((2,), (), (1,))
        )
        self.picture = np.zeros((8, 8, 3), np.uint8)

    def reset(self):
        self.episode_length_buf.zero_()
        self.last.zero_()  # made in a step, so in inference mode
        self.state[:, 0].uniform_()
        self.state[:, 1].zero_()

    def get_observations(self):
        return {"policy": self.state[:, :1], "critic": self.state}

    def step(self, actions):
        self.last = actions.clone()
        self.reward.copy_(-(actions[:, 0] - self.state[:, 0]).abs())
        self.episode_length_buf += 1
        done = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf.masked_fill_(done, 0)
        self.state[:, 0].uniform_()
        self.state[:, 1] = self.episode_length_buf
        self.extras["time_outs"] = done.float()
        self.extras["log"] = {"Curriculum/level": 3, "phase": "walking"}
        self.extras["episode"] = {"miss": -self.reward.mean()}
        return self.get_observations(), self.reward, done.long(), self.extras

    def render(self):
        self.picture += 60
        return self.picture


def rollout_of(make, length=4, envs=2, policy=None, **tables):
    table = {"env": {"name": "own"}, "rollout": {"envs": envs}, "policy": policy or {}}
    recipe = ControlRecipe(**table, **tables)
    env = EnvFactory(recipe, make).make(torch.device("cpu"))
    built, first = policy_for(env, recipe, {})
    return RolloutCollector(env, built, length, first), recipe
