"""Reads a manual's examples, and does what they say in the working directory."""

import re
import shlex
import tomllib
from dataclasses import dataclass
from pathlib import Path

import etude
from etude.cli.main import app
from etude.runs.recipes import merge, validate
from etude.training.config import Recipe
from etude.training.stages import is_staged, split_stages

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
"""A local folder of this name wins over the hub's model."""


def run(command, *more):
    assert not app(shlex.split(" ".join([command, *more])), standalone_mode=False)


def evaluate_example(script, tiny, file="own.py"):
    """Plays the last environment that a script defines."""
    Path(file).write_text(script)
    name = re.findall(r"^(?:async def |def |class )?(\w+)(?:\(| =)", script, re.M)[-1]
    sees = "PIL" in script
    result = etude.evaluate(
        model=tiny("idefics3" if sees else "llama"),
        env=f"{file}:{name}",
        data=[{"prompt": "Go.", "answer": "red" if sees else "3"}],
        rollout={"max_tokens": 3},
        quiet=True,
    )
    assert result["unscored"] == 0 and result["turns"] >= 1


@dataclass
class Manual:
    root: Path

    def pages(self):
        return [self.root / "README.md", *sorted(self.root.glob("docs/*.md"))]

    def blocks(self, page, language="python"):
        return re.findall(rf"```{language}\n(.*?)```", (self.root / page).read_text(), re.S)

    def commands(self, page):
        """The arguments of each `etude` command."""
        text = "".join(self.blocks(page, "sh")).replace("\\\n", "").replace(" && ", "\n")
        return re.findall(r"^etude ([^#\n]*)", text, re.M)

    def run_commands(self, page):
        for command in self.commands(page):
            run(re.sub(r"steps=\d+", "steps=1", command))

    def run_script(self, page):
        (script,) = self.blocks(page)
        exec(script, {"__name__": "example"})
        assert Path("parity.onnx" if "control" in page else "my-model/model.safetensors").exists()

    def check_recipes(self):
        tables = [tomllib.loads(t) for page in self.pages() for t in self.blocks(page, "toml")]
        recipes = [merge({"env": {"name": "chat"}}, t) for t in tables if "project" not in t]
        checked = [split_stages(r, {}) if is_staged(r) else validate(r, Recipe) for r in recipes]
        assert len(checked) > 10

    def follow_the_readme_and_the_tutorial(self):
        self.run_commands("README.md")
        assert Path("capitals-model/model.safetensors").exists()
        text = (self.root / "docs/tutorial.md").read_text()
        for name, content in re.findall(r"as `([\w.]+)`[^`]*```\w+\n(.*?)```", text, re.S):
            Path(name).write_text(content)
        self.run_commands("docs/tutorial.md")
        assert Path("brief-model/model.safetensors").exists()
        assert etude.Run("runs/atlas").metrics[0]["unscored"] == 0

    def train_with_its_algorithm(self):
        Path("own.py").write_text(self.blocks("docs/algorithms.md")[0])
        trained = etude.train(
            env=lambda reply: len(set(reply)),
            data=[{"prompt": "Go."}],
            algorithm={"advantage": "own.py:advantage", "loss": "own.py:loss"},
            rollout={"max_tokens": 9},
            steps=1,
        )
        assert trained.metrics[0]["grad_norm"] > 0

    def use_the_service(self):
        found = {}
        for script in self.blocks("docs/service.md") + self.blocks("docs/apis.md"):
            exec(script, found)
        assert len(found["run"].metrics) == 2 and found["reply"].usage.completion_tokens
