"""reasoning-gym's generated tasks. Some of its scorers execute the answer, so all are sandboxed."""

import json
import pickle
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.errors import suggest
from etude.core.task import Message, Task
from etude.data.cells import nested
from etude.envs.seeded import FIRST_SEED, Count
from etude.system.user_code import need

SECONDS = 5
START_SECONDS = 120.0
SCORER = f"""
import json, os, pickle, signal, reasoning_gym

def score(name, options, payload):
    answer, entry = pickle.loads(bytes.fromhex(payload))
    dataset = reasoning_gym.create_dataset(name, size=1, seed=0, **json.loads(options))
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:  # what an answer does to its scorer ends with this process
        try:
            signal.alarm({SECONDS})
            for stream in (1, 2):
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
            os.write(writer, b"%r" % float(dataset.score_answer(answer, entry)))
        except Exception as error:
            os.write(writer, type(error).__name__.encode())
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    print(os.read(reader, 100).decode(errors="replace"))
    os.close(reader)
"""
"""The scorer's code. Its sandbox lasts for the run, since the library takes seconds to import."""


class ReasoningGym(Env):
    """A reasoning-gym data set, scored in a sandbox. Needs the reasoning-gym extra."""

    requires = ("prompt",)
    needs_sandbox = True

    def __init__(
        self,
        id: str,
        options: dict[str, Any] | None = None,
        train_tasks: Count = 1024,
        eval_tasks: Count = 128,
    ) -> None:
        self.gym = need("reasoning_gym", "reasoning-gym")
        self.id, self.options = id, options or {}
        self.counts = {"train": train_tasks, "eval": eval_tasks}
        known = self.gym.factory.DATASETS
        if id not in known:
            raise ValueError(f"reasoning-gym has no data set {id!r}. {suggest(id, known)}")

    @property
    def version(self) -> str:  # type: ignore[override]
        return f"reasoning-gym {version('reasoning-gym')}"

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        if size := self.counts[split]:
            dataset = self.gym.create_dataset(
                self.id, size=size, seed=FIRST_SEED[split], **self.options
            )
            yield from ({"id": f"{split}-{i}", **entry} for i, entry in enumerate(dataset))

    def validate(self, tasks: Sequence[Task]) -> None:
        self.gym.create_dataset(self.id, size=1, seed=0, **self.options)

    def solution(self, task: Task) -> str | None:
        return None if task.answer is None else f"<answer>{task.answer}</answer>"

    def reset(self, task: Task) -> list[Message]:
        metadata = nested(task.row.get("metadata", {}))
        self.entry = {"question": task.prompt, "answer": task.answer, "metadata": metadata}
        system = {"role": "system", "content": self.gym.utils.SYSTEM_PROMPTS["simple"]}
        return [system, *task.messages]

    async def step(self, action: Action) -> Step:
        answer = self.gym.utils.extract_answer(action.text)
        payload = pickle.dumps((answer, self.entry)).hex()
        call = f"score({self.id!r}, {json.dumps(self.options)!r}, {payload!r})"
        box = await self.sandbox(shared=ReasoningGym, memory_mb=2048)
        with self.waiting():
            result = await box.interpret(
                f"if 'score' not in dir(): exec({SCORER!r})\n{call}", START_SECONDS
            )
        if not result.ok and result.limit in (None, "sandbox"):  # perhaps by another's answer
            raise RuntimeError(f"reasoning-gym failed in the sandbox: {result.text(300)}")
        output = result.stdout.strip()
        metrics = {"answered": answer is not None}
        try:
            return Step(reward=float(output), done=True, metrics=metrics)
        except ValueError:  # the answer broke its scorer, or outran it
            return Step(
                done=True, metrics=metrics, info={"error": output or result.limit or "time"}
            )
