"""WebShop's reward: the share of wishes that a purchase meets, times a factor for its kind.

It equals the benchmark's own on the same purchase, oddities included, so that scores compare.
"""

import re
import threading
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from etude.envs.products import Goal
from etude.envs.webshop.catalogue import NO_LIMIT, Listing

TAGGER = "en_core_web_sm"
ALIKE = 85
"""Two texts match if their fuzzy ratio, out of 100, is above this."""
COLOURS = re.sub("#.*", "", Path(__file__).with_name("colours.txt").read_text("utf-8")).split()
"""The benchmark's vocabulary. An option that holds one of these counts as the first it holds."""

_tagging = threading.Lock()


def score(
    goal: Goal, meant: Listing, product: Listing, attributes: Sequence[str], chosen: Iterable[str]
) -> float:
    """The reward for buying `product`, which has `attributes`, with the `chosen` options."""
    texts = [
        text.lower() for text in (product.name, " ".join(product.bullets), product.description)
    ]
    met = [
        _matches(wish, attributes) or any(wish in text for text in texts)
        for wish in goal.attributes
    ]
    wanted = goal.options.items() if isinstance(goal.options, Mapping) else goal.options
    values = list(map(_as_colour, chosen))
    met += [_matches(_as_colour(option), values) for option in wanted]
    met.append(product.price <= (goal.highest_price or NO_LIMIT))
    return sum(met) / len(met) * _kind_factor(product, meant)


@cache
def tagger() -> Any:
    """spaCy's English model. Raises ValueError if the extra or the model is missing."""
    try:
        import_module("thefuzz.fuzz")
        return import_module("spacy").load(TAGGER, exclude=["parser", "ner", "lemmatizer"])
    except (ImportError, OSError) as error:
        raise ValueError(
            "its reward needs spaCy and thefuzz. Run: pip install 'etude[webshop]' && "
            f"python -m spacy download {TAGGER}"
        ) from error


def _matches(wish: str, offered: Iterable[str]) -> bool:
    ratio = import_module("thefuzz.fuzz").token_set_ratio
    return any(ratio(text, wish) > ALIKE for text in offered)


def _as_colour(option: str | tuple[str, str]) -> str:
    """A name and value count as a colour only if one of the two is exactly that."""
    return next((colour for colour in COLOURS if colour in option), str(option))


def _kind_factor(product: Listing, meant: Listing) -> float:
    """How far it is the kind of thing that was meant, mostly by the nouns of the two titles."""
    nouns = _nouns(meant.name)
    shared = len({*nouns} & {*_nouns(product.name)}) / len(nouns) if nouns else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    is_near = product.query == meant.query or len(_categories(product) & _categories(meant)) > 1
    return 1.0 if is_near or shared > 0.2 else 0.5


def _categories(product: Listing) -> set[str]:
    return {name.strip() for name in product.category.split("\u203a")}


@lru_cache(maxsize=4096)
def _nouns(title: str) -> list[str]:
    with _tagging:
        return [token.text.lower() for token in tagger()(title) if token.pos_ in ("NOUN", "PROPN")]
