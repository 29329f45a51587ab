import pytest
import torch

from etude.optim import devices
from etude.optim.config import OptimizerConfig


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"warmup_steps": 2}, [0.5, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "decay_steps": 2, "final_lr_ratio": 0.2}, [1, 0.6, 0.2, 0.2]),
        ({"schedule": "cosine", "warmup_steps": 1}, [1, 1, 0.75, 0.25]),
    ],
)
def test_schedules_by_hand(settings, expected):
    config = OptimizerConfig(lr=1, **settings)
    assert [config.rate(step, 4, lora=False) for step in (1, 2, 3, 4)] == pytest.approx(expected)


def test_the_default_rate_depends_on_lora():
    assert (OptimizerConfig().peak(lora=False), OptimizerConfig().peak(lora=True)) == (2e-5, 2e-4)


def test_a_device_that_fails_its_check_gives_way_to_the_cpu(caplog):
    assert devices.choose("cuda:99") == (torch.device("cpu"), torch.float32)
    assert "cuda:99 failed the start-up check" in caplog.text
