"""Products and shoppers' goals, read from WebShop's files or from plain tables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from etude.data.cells import Row, find, listed, nested

WANTED_ATTRIBUTES = ("instruction_attributes", "attributes")
WANTED_OPTIONS = ("instruction_options", "goal_options")
GOAL_COLUMNS = (*WANTED_ATTRIBUTES, *WANTED_OPTIONS, "options")
"""A shop keeps these out of its prompt. A row's `options` are its product's, and are not read."""


@dataclass(frozen=True)
class Product:
    asin: str
    name: str
    query: str
    """The search that it was collected by."""
    category: str
    prices: list[float]
    """Its price, the two ends of a range, or nothing."""
    options: dict[str, list[str]]
    attributes: list[str]
    description: str
    bullets: list[str]

    @classmethod
    def of(cls, row: Row) -> Self:
        asin, name = find(row, ["asin", "id"]), find(row, ["name", "title"])
        if asin is None or (name is None and "name" not in row):
            raise ValueError("a product needs an `asin` and a `name`")
        offered = nested(find(row, ["options", "customization_options"])) or {}
        return cls(
            str(asin),
            str(name or ""),
            str(find(row, ["query"]) or ""),
            str(find(row, ["product_category"]) or ""),
            prices_in(find(row, ["pricing", "price"])),
            {
                key.lower(): [str(v["value"] if isinstance(v, Mapping) else v) for v in values]
                for key, values in offered.items()
                if values is not None
            },
            texts_in(find(row, ["attributes"])),
            " ".join(texts_in(find(row, ["description", "full_description"]))),
            texts_in(find(row, ["bulletpoints", "small_description"])),
        )

    def __str__(self) -> str:
        return " ".join([self.name, *self.attributes, self.details])

    @property
    def key(self) -> str:
        return self.asin.lower()

    @property
    def details(self) -> str:
        return " ".join(text.strip() for text in [self.description, *self.bullets] if text)


@dataclass(frozen=True)
class Goal:
    """What a task's instruction asks for."""

    asin: str
    """The product that it describes."""
    attributes: list[str]
    options: list[str] | dict[str, str]
    """Values, in a person's instruction; values by their names, in a generated one."""
    highest_price: float | None

    @classmethod
    def of(cls, row: Row) -> Self:
        options = nested(find(row, WANTED_OPTIONS))
        if isinstance(options, Mapping):  # a table pads it with the other rows' names
            options = {name: str(value) for name, value in options.items() if value is not None}
        limits = prices_in(find(row, ["price_upper"]))
        return cls(
            str(find(row, ["asin"])),
            texts_in(find(row, WANTED_ATTRIBUTES)),
            options if isinstance(options, dict) else texts_in(options),
            limits[0] if limits else None,
        )


def texts_in(cell: Any) -> list[str]:
    return list(map(str, listed(cell)))


def prices_in(cell: Any) -> list[float]:
    """The price in a cell, or the two ends of a range."""
    found = re.findall(r"\d[\d,]*(?:\.\d+)?", " ".join(texts_in(cell)))
    return [float(price.replace(",", "")) for price in found[:2]]
