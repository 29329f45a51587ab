"""Shopping with tools, in a catalogue such as WebShop's. `webshop` is the benchmark itself."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.task import Task
from etude.data.retrieval import words
from etude.envs.corpus import load_corpus
from etude.envs.products import GOAL_COLUMNS, Goal, Product, texts_in

RESULTS = 5
SHOWN_CHARACTERS = 1200
OTHER_KIND = 0.1
"""What is left of the reward for a product of another kind than the one that was meant."""


class Shop(Env):
    """Find and buy the product that an instruction describes, in WebShop's format."""

    requires = ("prompt", "asin")
    reads = GOAL_COLUMNS

    def __init__(self, products: Path) -> None:
        self.catalogue = load_corpus(products, Product.of)

    def validate(self, tasks: Sequence[Task]) -> None:
        known = {product.asin for product in self.catalogue.items}
        for task in tasks:
            if (asin := Goal.of(task.row).asin) not in known:
                raise ValueError(f"task {task.id} asks for {asin}, which is not in env.products")

    def reset(self, task: Task) -> Step:
        self.goal = Goal.of(task.row)
        return Step(task.messages, metrics={"success": 0})  # or one that never buys would not count

    def tools(self) -> list[Callable[..., Any]]:
        return [self.search, self.view, self.buy]

    def search(self, query: str) -> str:
        """Find products by keywords."""
        found = self.catalogue.search(query, RESULTS)
        return "\n".join(map(_line, found)) or "Nothing was found."

    def view(self, asin: str) -> str:
        """Read about a product, and see its options."""
        product = self._product(asin)
        options = [f"{name}: {', '.join(own)}" for name, own in product.options.items() if own]
        return "\n".join([_line(product), product.details[:SHOWN_CHARACTERS], *options])

    def buy(self, asin: str, options: dict[str, str] | None = None) -> Step:
        """Buy a product, with a value for each option that matters. This ends your shopping."""
        product, chosen = self._product(asin), options or {}
        if len({name.lower() for name in chosen}) < len(chosen):
            raise ValueError("an option is given twice")
        for name, value in chosen.items():
            if _plain(value) not in map(_plain, product.options.get(name.lower(), ())):
                raise ValueError(f"{asin} has no {name} {value!r}")
        reward = self._reward(product, {_plain(value) for value in chosen.values()})
        return Step("Bought.", reward, done=True, metrics={"success": reward == 1})

    def step(self, action: Action) -> Step:
        return Step(done=True)

    def _product(self, asin: str) -> Product:
        if (product := self.catalogue.by_key.get(asin.strip().lower())) is None:
            raise ValueError(f"there is no product {asin!r}")
        return product

    def _reward(self, product: Product, chosen: set[str]) -> float:
        """The share of the wishes that are met: attributes, options and a highest price."""
        goal, target = self.goal, self._product(self.goal.asin)
        text = f" {_plain(str(product))} "
        met = [product is target or f" {_plain(wish)} " in text for wish in goal.attributes]
        met += [_plain(option) in chosen for option in texts_in(goal.options)]
        if goal.highest_price:
            met.append(bool(product.prices) and product.prices[0] <= goal.highest_price)
        if not met:
            return float(product is target)
        same_kind = product is target or _kinds(product) & _kinds(target)
        return sum(met) / len(met) * (1.0 if same_kind else OTHER_KIND)


def _line(product: Product) -> str:
    price = f" (${product.prices[0]:.2f})" if product.prices else ""
    return f"{product.asin}: {product.name}{price}"


def _kinds(product: Product) -> set[str]:
    return {product.query, product.category} - {""}


def _plain(text: str) -> str:
    return " ".join(words(str(text)))
