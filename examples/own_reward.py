"""Your own file and reward function: python examples/own_reward.py"""

from pathlib import Path

import etude


def reward(reply: str, task: etude.Task) -> float:
    """The right capital, and the shorter the better."""
    return float(task["answer"].lower() in reply.lower()) - len(reply) / 100


run = etude.train(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    env=reward,
    data=Path(__file__).with_name("capitals.csv"),
    steps=10,
    rollout={"max_tokens": 16},
    out="runs/own-reward",
)
print([round(row["reward"], 2) for row in run.metrics])
