"""WebShop's published files: its products, their attributes, and the goals made from them."""

import itertools
import json
import random
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from etude.core.errors import InputError
from etude.data.cells import Row
from etude.envs.products import Product

UNPRICED, NO_LIMIT = 100.0, 1e6
LONGEST_ID = 10
LIMITS = range(10, 1000, 10)
SHUFFLE_SEED = 233
"""WebShop shuffles its goals by this seed, and its splits are ranges of the result."""


class Listing(Product):
    """A product as WebShop shows and indexes it. Its attributes are hidden from both."""

    @classmethod
    def of(cls, row: Row) -> Self:
        product = super().of(row)
        options = {
            name: [" | ".join(value.lower().strip().split("/")) for value in values]
            for name, values in product.options.items()
        }
        query, prices = product.query.lower().strip(), product.prices or [UNPRICED]
        return replace(product, query=query, prices=prices, options=options)

    def __str__(self) -> str:
        options = [f"{name}: {', '.join(values)}" for name, values in self.options.items()]
        return " ".join([self.name, self.description, *self.bullets[:1], *options])

    @property
    def price(self) -> float:
        """What it costs. WebShop draws that from its range at each start; here it is fixed."""
        return random.Random(self.asin).uniform(self.prices[0], self.prices[-1])


def on_sale(products: list[Listing]) -> list[Listing]:
    """The first product of each id. WebShop also leaves out the rows whose id is damaged."""
    first: dict[str, Listing] = {}
    for product in products:
        if product.asin != "nan" and len(product.asin) <= LONGEST_ID:
            first.setdefault(product.key, product)
    return list(first.values())


def by_asin(path: Path, kind: type, key: str) -> Mapping[str, Any]:
    """A file that has a `kind` for each product's id. `key` is the setting that names it."""
    try:
        found = _read(path, path.stat().st_mtime_ns)
    except (OSError, ValueError) as error:
        raise InputError(f"env.{key}: {path} cannot be read as JSON ({error}).") from error
    if not isinstance(found, dict) or not isinstance(next(iter(found.values()), None), kind):
        usual = "items_human_ins.json" if kind is list else "items_ins_v2.json"
        raise InputError(f"env.{key}: {path} is not laid out as WebShop's {usual} is.")
    return found


@lru_cache(maxsize=2)
def _read(path: Path, changed: int) -> Any:
    return json.loads(path.read_bytes())


def written_goals(product: Listing, entries: list[Row]) -> Iterator[dict[str, Any]]:
    """A task for each instruction that a person wrote, if it asks for an attribute."""
    for number, entry in enumerate(entries):
        if attributes := entry["instruction_attributes"]:
            text, options = entry["instruction"].strip("."), entry["instruction_options"]
            yield _goal(product, number, text, attributes, options, f"{product.asin}-{number}")


def generated_goals(product: Listing, entry: Row) -> Iterator[dict[str, Any]]:
    """A task for each combination of the product's options, if it has an instruction."""
    if entry.get("instruction") is None:
        return
    names = sorted(product.options)
    for number, values in enumerate(itertools.product(*(product.options[n] for n in names))):
        options = dict(zip(names, values, strict=True))
        wishes = ", and ".join(f"{name}: {value}" for name, value in options.items())
        text = entry["instruction"] + (f" with {wishes}" if wishes else "")
        yield _goal(product, number, text, entry["instruction_attributes"], options, product.asin)


def _goal(
    product: Listing, number: int, text: str, attributes: Any, options: Any, seed: str
) -> dict[str, Any]:
    """The highest price is the greater of two of the next four round ones."""
    above = LIMITS[bisect_right(LIMITS, product.price) :][:4]
    limit = max(random.Random(f"limit {seed}").sample(above, 2)) if len(above) > 1 else NO_LIMIT
    if limit != NO_LIMIT:
        text += f", and price lower than {limit:.2f} dollars"
    return {
        "id": f"{product.asin}-{number}",
        "instruction": text,
        "asin": product.asin,
        "instruction_attributes": attributes,
        "goal_options": options,
        "price_upper": limit,
    }
