"""WebShop's pages as text, and what `search[...]` and `click[...]` do on each."""

from collections.abc import Callable
from functools import partial

from etude.envs.corpus import Corpus
from etude.envs.webshop.catalogue import Listing

RESULTS, PER_PAGE = 50, 10
SEPARATOR = " [SEP] "


class Site:
    """One shopper's visit. Each method that shows a page sets its `texts` and its `links`."""

    def __init__(self, catalogue: Corpus[Listing], instruction: str) -> None:
        self.catalogue, self.instruction = catalogue, instruction
        self.texts: list[str] = []
        self.links: dict[str, Callable[[], None]] = {}
        self.found: list[Listing] = []
        self.page = 1
        self.chosen: dict[str, str] = {}
        self.bought: Listing | None = None
        self._home()

    @property
    def text(self) -> str:
        return SEPARATOR.join(text.strip() for text in self.texts if text)

    @property
    def actions(self) -> list[str]:
        """What the page offers. Only the first has a search box, though any takes a search."""
        return [f"click[{name}]" for name in self.links] or ["search[KEYWORDS]"]

    def act(self, verb: str, argument: str) -> bool:
        """Returns whether the action was valid. One that is not leaves the page as it was."""
        if verb == "search":
            self.found = self.catalogue.search(argument, RESULTS)
            self._results(1)
        elif link := self.links.get(argument.lower()):
            link()
        else:
            return False
        return True

    def _home(self) -> None:
        self.texts, self.links = ["WebShop", "Instruction:", self.instruction, "Search"], {}

    def _begin(self) -> None:
        self.texts, self.links = ["Instruction:", self.instruction], {}
        self._button("Back to Search", self._home)

    def _button(self, name: str, link: Callable[[], None]) -> None:
        self.texts.append(name)
        self.links[name.lower()] = link

    def _results(self, page: int) -> None:
        self.page, self.chosen = page, {}
        self._begin()
        self.texts.append(f"Page {page} (Total results: {len(self.found)})")
        if page > 1:
            self._button("< Prev", partial(self._results, page - 1))
        self._button("Next >", partial(self._results, page + 1))
        for product in self.found[(page - 1) * PER_PAGE : page * PER_PAGE]:
            self._button(product.asin, partial(self._product, product))
            self.texts += [product.name, _price_tag(product)]

    def _product(self, product: Listing) -> None:
        self._begin()
        self._button("< Prev", partial(self._results, self.page))
        for name, values in product.options.items():
            self.texts += [name, *values]
        self.texts += [product.name, f"Price: {_price_tag(product)}", "Rating: N.A."]
        self._button("Description", partial(self._detail, product, [product.description]))
        bullets = [f" {bullet}" for bullet in product.bullets or [""]]  # an empty one has its place
        self._button("Features", partial(self._detail, product, bullets))
        self._button("Reviews", partial(self._detail, product, []))
        self._button("Buy Now", partial(self._buy, product))
        for name, values in product.options.items():
            self.links |= {value: partial(self._choose, name, value) for value in values}

    def _detail(self, product: Listing, texts: list[str]) -> None:
        self._begin()
        self._button("< Prev", partial(self._product, product))
        self.texts += texts

    def _choose(self, name: str, value: str) -> None:
        self.chosen[name] = value

    def _buy(self, product: Listing) -> None:
        self.bought = product


def _price_tag(product: Listing) -> str:
    return " to ".join(f"${price}" for price in product.prices)
