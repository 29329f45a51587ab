"""Each town wants one colour of label, and only the answer to a guess says which."""

import random
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from etude.core.env import Action, Env, Step
from etude.core.seeds import derive_seed
from etude.core.task import Message, Task
from etude.envs.seeded import Count

COLOURS = ["red", "blue", "green", "yellow", "white", "black"]
THINGS = ["books", "tea", "shoes", "soap", "seeds", "tools", "maps", "wool"]
SYLLABLES = [first + last for first in "bdklmnprstvz" for last in ("a", "en", "il", "o", "ur")]
OPENING = [
    ("system", "Answer with one colour."),
    ("user", "Which colour are the labels for Dover? I am sending it rice."),
    ("assistant", "white"),
]


class Parcels(Env):
    """Guess a town's colour of label. Its tasks share that rule, so a skill can carry it over."""

    requires = ("prompt", "answer", "town")

    def __init__(
        self,
        train_tasks: Count = 2000,
        eval_tasks: Count = 200,
        parcels: Annotated[int, Field(ge=1, le=len(THINGS))] = 3,
    ) -> None:
        if train_tasks + eval_tasks > 50_000:
            raise ValueError("train_tasks and eval_tasks may add up to at most 50,000")
        self.counts, self.parcels = {"train": train_tasks, "eval": eval_tasks}, parcels

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        """A hash gives each town to one split."""
        rng, towns = random.Random(split), set[str]()
        while len(towns) < self.counts[split]:
            town = "".join(rng.choices(SYLLABLES, k=3)).capitalize()
            if town not in towns and (derive_seed(town) % 2 == 0) == (split == "eval"):
                towns.add(town)
                colour = rng.choice(COLOURS)
                for thing in rng.sample(THINGS, self.parcels):
                    prompt = f"Which colour are the labels for {town}? I am sending it {thing}."
                    yield {
                        "id": f"{town}-{thing}",
                        "prompt": prompt,
                        "answer": colour,
                        "town": town,
                    }

    def reset(self, task: Task) -> list[Message]:
        self.town, self.colour = task["town"], str(task.answer)
        return [{"role": role, "content": text} for role, text in OPENING] + task.messages

    def step(self, action: Action) -> Step:
        named = set(re.findall(r"[a-z]+", action.text.lower())) & {*COLOURS, self.colour}
        right = named == {self.colour}
        feedback = f"{'Yes' if right else 'No'}.\nThe labels for {self.town} are {self.colour}."
        return Step(feedback, float(right), done=True)
