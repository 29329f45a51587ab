"""The environment: a goal, the site's pages, and a reward for the purchase."""

import random
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from etude.core.env import Action, Env, Step
from etude.core.task import Task
from etude.envs.corpus import load_corpus
from etude.envs.products import GOAL_COLUMNS, Goal
from etude.envs.webshop import reward
from etude.envs.webshop.catalogue import (
    SHUFFLE_SEED,
    Listing,
    by_asin,
    generated_goals,
    on_sale,
    written_goals,
)
from etude.envs.webshop.site import Site

INSTRUCTION = (
    "Buy the product that the instruction describes, with the options that it asks for. End each "
    "reply with one action: search[KEYWORDS] or click[BUTTON]."
)
ACTION = re.compile(r"\b(search|click)\[(.+)\]", re.I)


class WebShop(Env):
    """The WebShop benchmark, with its pages, actions and reward. Needs the webshop extra."""

    requires = ("prompt", "asin")
    column_names = {"prompt": ("instruction", "instruction_text")}
    reads = GOAL_COLUMNS

    def __init__(
        self,
        products: Path,
        attributes: Path | None = None,
        instructions: Path | None = None,
        eval_tasks: NonNegativeInt = 500,
        unused_tasks: NonNegativeInt = 1000,
        list_actions: bool = True,
    ) -> None:
        self.catalogue = load_corpus(products, Listing.of, on_sale)
        self.attributes = by_asin(attributes, dict, "attributes") if attributes else {}
        self.instructions, self.list_actions = instructions, list_actions
        self.eval_tasks, self.unused_tasks = eval_tasks, unused_tasks
        self.moves: Counter[bool] = Counter()

    def tasks(self, split: str) -> list[dict[str, Any]]:
        """The benchmark's goals in its order: its test set, then its dev set, then the rest."""
        goals = list(self._goals())
        if len(goals) <= (first := self.eval_tasks + self.unused_tasks):
            raise ValueError(
                f"the files give {len(goals):,} goals, and env.eval_tasks and env.unused_tasks "
                f"take the first {first:,}. Lower those, or give env.instructions or "
                "env.attributes that are about these products"
            )
        random.Random(SHUFFLE_SEED).shuffle(goals)
        return goals[: self.eval_tasks] if split == "eval" else goals[first:]

    def validate(self, tasks: Sequence[Task]) -> None:
        if not self.attributes and not any(product.attributes for product in self.catalogue.items):
            raise ValueError(
                "the products have no attributes, which the reward reads. Set env.attributes to "
                "WebShop's items_ins_v2.json"
            )
        for task in tasks:
            self._goal_of(task)
        reward.tagger()

    def reset(self, task: Task) -> Step:
        self.goal, self.meant = self._goal_of(task)
        self.site = Site(self.catalogue, task.messages[-1]["content"])
        return Step(f"{INSTRUCTION}\n\n{self._page()}", metrics={"success": 0})

    def step(self, action: Action) -> Step:
        tagged = re.findall(r"<action>(.*?)</action>", action.text, re.S)
        written = ACTION.findall(tagged[-1] if tagged else action.text)
        self.moves[bool(written) and self.site.act(written[-1][0].lower(), written[-1][1])] += 1
        metrics = {"valid_actions": self.moves[True] / self.moves.total()}
        if (bought := self.site.bought) is None:
            return Step(self._page(), metrics=metrics)
        attributes = self.attributes.get(bought.asin, {}).get("attributes", bought.attributes)
        earned = reward.score(self.goal, self.meant, bought, attributes, self.site.chosen.values())
        return Step("Bought.", earned, done=True, metrics=metrics | {"success": earned == 1})

    def _page(self) -> str:
        actions = f"\n\nActions: {', '.join(self.site.actions)}" if self.list_actions else ""
        return self.site.text + actions

    def _goals(self) -> Iterator[dict[str, Any]]:
        written = self.instructions and by_asin(self.instructions, list, "instructions")
        for product in self.catalogue.items:
            if written:
                yield from written_goals(product, written.get(product.asin, []))
            else:
                yield from generated_goals(product, self.attributes.get(product.asin, {}))

    def _goal_of(self, task: Task) -> tuple[Goal, Listing]:
        """The task's goal, and the product that it describes."""
        goal = Goal.of(task.row)
        if (meant := self.catalogue.by_key.get(goal.asin.lower())) is None:
            raise ValueError(f"task {task.id} asks for {goal.asin}, which is not in env.products")
        if not goal.attributes:
            raise ValueError(f"task {task.id} has no `instruction_attributes` to score it by")
        return goal, meant
