"""Tasks and environments that a tiny model can learn in seconds."""

import etude

TASKS = [{"prompt": f"Task {i}", "answer": "x"} for i in range(12)]
PAIRS = [{"prompt": f"Task {i}", "chosen": "yes", "rejected": "never"} for i in range(8)]


def lower_case(reply, task):
    return sum("a" <= character <= "z" for character in reply) / max(len(reply), 6)


class Twice(etude.Env):
    def step(self, action):
        return etude.Step(
            "Again.",
            reward=lower_case(action.text, None),
            done=action.messages[-2]["content"] == "Again.",
        )


def weights_of(run, policy="default"):
    folder = sorted((run.path / "checkpoints").iterdir())[-1] / policy
    paths = sorted(folder.glob("*model*.safetensors"))
    assert paths
    return b"".join(path.read_bytes() for path in paths)
