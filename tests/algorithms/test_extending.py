"""A copy of the package gains a loss exactly as the manual says, and an estimator likewise."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import etude

MANUAL = Path(__file__).parents[2] / "docs" / "algorithms.md"
ESTIMATOR = '''
from etude.algorithms.estimators import Estimator, register_estimator

@register_estimator("best")
class Best(Estimator):
    compares = True
    prize: float = 1.0
    """The best episode's advantage."""

    def __call__(self, groups):
        return [self.prize * (t.reward == max(o.reward for o in g)) for g in groups for t in g]
'''
CHECK = """
import math, sys, types
from etude import InputError
from etude.runs.recipes import to_toml, validate
from etude.training.config import Recipe

def recipe(**algorithm):
    return validate({"env": {"name": "qa"}, "algorithm": algorithm}, Recipe)

def refusal(**algorithm):
    try:
        recipe(**algorithm)
    except InputError as error:
        return str(error)

assert recipe(loss="soft_clip").algorithm.softness == 0.5
assert "algorithm.softness has no effect with the loss 'clip'" in refusal(softness=1)
assert "algorithm.clip has no effect" in refusal(loss="soft_clip", clip=0.1)
assert "greater than 0" in refusal(loss="soft_clip", softness=0)
assert "Did you mean 'soft_clip'" in refusal(loss="softclip")
assert "algorithm.prize has no effect" in refusal(prize=2)
chosen = recipe(loss="soft_clip", softness=2, advantage="best", prize=3)
assert "softness = 2.0" in to_toml(chosen) and chosen.algorithm.compares
group = [types.SimpleNamespace(reward=reward) for reward in (0, 1)]
assert chosen.algorithm.estimator()([group]) == [0, 3]
assert "torch" not in sys.modules

import torch
from etude.algorithms.episode_loss import EpisodeLoss
from etude.core.engines import Scores

ones = torch.ones(1)
inputs = {"sampled_logprobs": (ones / 6).log(), "advantages": ones, "weights": ones}
loss = EpisodeLoss(chosen.algorithm)(Scores((ones / 2).log(), ones), inputs)  # a ratio of 3
assert math.isclose(loss, -1 - 2 * math.tanh(1), rel_tol=1e-6)
"""


def test_a_loss_or_an_estimator_with_its_own_key_takes_one_file_and_one_line(tmp_path):
    section = MANUAL.read_text().partition("## Adding one to Etude")[2]
    loss, line = re.findall(r"```python\n(.*?)```", section, re.S)
    package = shutil.copytree(Path(etude.__file__).parent, tmp_path / "etude") / "algorithms"
    (package / "soft_clip.py").write_text(loss)
    (package / "best.py").write_text(ESTIMATOR)
    with (package / "__init__.py").open("a") as file:
        file.write(line + line.replace("soft_clip", "best"))
    subprocess.run([sys.executable, "-c", CHECK], cwd=tmp_path, check=True)
