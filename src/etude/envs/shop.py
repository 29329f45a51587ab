"""Shopping from an instruction: search, look, and buy. It reads WebShop's files."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.task import Task
from etude.data.cells import Row, find, listed, nested
from etude.data.retrieval import words
from etude.envs.corpus import load_corpus

RESULTS = 5
SHOWN_CHARACTERS = 1200
OTHER_KIND = 0.1
"""What is left of the reward for a product of another kind than the one that was meant."""


@dataclass(frozen=True)
class Product:
    asin: str
    name: str
    kinds: frozenset[str]
    price: float | None
    options: dict[str, list[str]]
    attributes: list[str]
    description: str

    @classmethod
    def of(cls, row: Row) -> "Product":
        asin, name = find(row, ["asin", "id"]), find(row, ["name", "title"])
        if asin is None or name is None:
            raise ValueError("a product needs an `asin` and a `name`")
        offered = nested(find(row, ["options", "customization_options"])) or {}
        parts = ["description", "full_description"], ["bulletpoints", "small_description"]
        return cls(
            str(asin),
            str(name),
            frozenset(
                str(kind) for key in ("query", "product_category") if (kind := find(row, [key]))
            ),
            _price(find(row, ["pricing", "price"])),
            {
                key.lower(): [str(v["value"] if isinstance(v, Mapping) else v) for v in values]
                for key, values in offered.items()
                if values
            },
            _listed(find(row, ["attributes"])),
            " ".join(text.strip() for names in parts for text in _listed(find(row, names))),
        )

    def __str__(self) -> str:
        return " ".join([self.name, *self.attributes, self.description])

    @property
    def key(self) -> str:
        return self.asin.lower()

    @property
    def line(self) -> str:
        return f"{self.asin}: {self.name}" + ("" if self.price is None else f" (${self.price:.2f})")

    def has(self, attribute: str) -> bool:
        return f" {_plain(attribute)} " in f" {_plain(str(self))} "


class Shop(Env):
    """Find and buy the product that an instruction describes, in WebShop's format."""

    requires = ("prompt", "asin")
    reads = (
        "attributes",
        "options",
        "instruction_attributes",
        "instruction_options",
        "goal_options",
    )

    def __init__(self, products: Path) -> None:
        self.catalogue = load_corpus(products, Product.of)

    def validate(self, tasks: Sequence[Task]) -> None:
        known = {product.asin for product in self.catalogue.items}
        for task in tasks:
            if (asin := str(find(task.row, ["asin"]))) not in known:
                raise ValueError(f"task {task.id} asks for {asin}, which is not in env.products")

    def reset(self, task: Task) -> Step:
        self.goal = task.row
        return Step(task.messages, metrics={"success": 0})  # or one that never buys would not count

    def tools(self) -> list[Callable[..., Any]]:
        return [self.search, self.view, self.buy]

    def search(self, query: str) -> str:
        """Find products by keywords."""
        found = self.catalogue.search(query, RESULTS)
        return "\n".join(product.line for product in found) or "Nothing was found."

    def view(self, asin: str) -> str:
        """Read about a product, and see its options."""
        product = self._product(asin)
        options = [f"{name}: {', '.join(values)}" for name, values in product.options.items()]
        return "\n".join([product.line, product.description[:SHOWN_CHARACTERS], *options])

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
        target = self._product(str(find(self.goal, ["asin"])))
        attributes = _listed(find(self.goal, ["instruction_attributes", "attributes"]))
        options = _listed(find(self.goal, ["instruction_options", "goal_options"]))
        met = [product is target or product.has(attribute) for attribute in attributes]
        met += [_plain(option) in chosen for option in options]
        if max_price := _price(find(self.goal, ["price_upper"])):
            met.append(product.price is not None and product.price <= max_price)
        if not met:
            return float(product is target)
        same_kind = product is target or product.kinds & target.kinds
        return sum(met) / len(met) * (1.0 if same_kind else OTHER_KIND)


def _plain(text: str) -> str:
    return " ".join(words(str(text)))


def _listed(value: Any) -> list[str]:
    return list(map(str, listed(value)))


def _price(value: Any) -> float | None:
    """The price in a cell. Of a range, the first."""
    found = re.search(r"\d[\d,]*(\.\d+)?", " ".join(_listed(value)))
    return float(found[0].replace(",", "")) if found else None
