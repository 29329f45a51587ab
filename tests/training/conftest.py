import pytest

import etude
from tests.training.toys import TASKS, lower_case


@pytest.fixture
def train(tiny, tmp_path):
    def run(out="run", model=None, rollout=None, **settings):
        defaults = {"env": lower_case, "data": TASKS, "steps": 2, "optimizer": {"lr": 1e-2}}
        return etude.train(
            model={"name": tiny(), **(model or {})},
            rollout={"max_tokens": 6, "max_context": 256, **(rollout or {})},
            out=tmp_path / out,
            quiet=True,
            **{**defaults, **settings},
        )

    return run
