"""The functions that generated repositories are made of, and the bugs that each may have."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Function:
    name: str
    parameters: str
    purpose: str
    body: str
    bugs: list[tuple[str, str]]
    """Right text, and the wrong text that may replace it."""
    examples: list[tuple[str, Any]]
    """Arguments and results. The first is in the issue, and every bug gets it wrong."""

    def source(self, bug: tuple[str, str] = ("", "")) -> str:
        lines = [f'"""{self.purpose}"""', *self.body.replace(*bug).split("\n")]
        return f"def {self.name}({self.parameters}):\n" + "".join(f"    {line}\n" for line in lines)


FUNCTIONS = {
    "train": [
        Function(
            "mean",
            "values",
            "The average of a list.",
            "return sum(values) / len(values)",
            [("/ len", "// len"), ("len(values)", "(len(values) + 1)")],
            [("[1, 2]", 1.5), ("[2, 3, 3, 3]", 2.75), ("[4]", 4)],
        ),
        Function(
            "clamp",
            "value, low, high",
            "The nearest number in a range.",
            "return max(low, min(value, high))",
            [("min(value", "max(value"), ("max(low", "min(low")],
            [("12, 0, 10", 10), ("-3, 0, 10", 0), ("4, 1, 9", 4)],
        ),
        Function(
            "total_up_to",
            "n",
            "The sum of 1 to n.",
            "return sum(range(1, n + 1))",
            [("n + 1", "n"), ("range(1", "range(2")],
            [("4", 10), ("1", 1), ("10", 55)],
        ),
        Function(
            "initials",
            "name",
            "Each word's first letter, in capitals.",
            'return "".join(word[0].upper() for word in name.split())',
            [("[0]", "[-1]"), ("upper", "lower")],
            [("'red fox'", "RF"), ("'one two three'", "OTT")],
        ),
        Function(
            "evens",
            "values",
            "Only the even numbers.",
            "return [v for v in values if v % 2 == 0]",
            [("== 0", "== 1"), ("% 2", "% 3")],
            [("[1, 2, 3, 4]", [2, 4]), ("[8, 9, 10]", [8, 10])],
        ),
        Function(
            "largest",
            "values, count",
            "The highest few, highest first.",
            "return sorted(values, reverse=True)[:count]",
            [("True", "False"), ("[:count]", "[count:]")],
            [("[3, 9, 5], 2", [9, 5]), ("[1, 2], 1", [2])],
        ),
        Function(
            "count_words",
            "text",
            "How often each word comes.",
            "counts = {}\nfor word in text.split():\n"
            "    counts[word] = counts.get(word, 0) + 1\nreturn counts",
            [("word, 0", "word, 1"), ("+ 1", "- 1")],
            [("'a b a'", {"a": 2, "b": 1}), ("'x'", {"x": 1})],
        ),
        Function(
            "discounted",
            "price, percent",
            "The price after a discount.",
            "return price - price * percent / 100",
            [("price - ", "price + "), ("100", "10")],
            [("200, 10", 180), ("50, 50", 25)],
        ),
    ],
    "eval": [
        Function(
            "chunks",
            "items, size",
            "The list cut into pieces.",
            "return [items[i : i + size] for i in range(0, len(items), size)]",
            [("range(0", "range(1"), ("i + size", "i + 1")],
            [("[1, 2, 3], 2", [[1, 2], [3]]), ("[1, 2, 3, 4], 3", [[1, 2, 3], [4]])],
        ),
        Function(
            "is_palindrome",
            "text",
            "Whether it reads the same backwards, in any case.",
            "text = text.lower()\nreturn text == text[::-1]",
            [("lower", "strip"), ("==", "!=")],
            [("'Noon'", True), ("'moon'", False), ("'Level'", True)],
        ),
        Function(
            "spread",
            "values",
            "The highest less the lowest.",
            "return max(values) - min(values)",
            [(" - ", " + "), ("max(", "sum(")],
            [("[4, 9, 6]", 5), ("[2, 2]", 0)],
        ),
        Function(
            "to_seconds",
            "minutes, seconds",
            "A duration in seconds.",
            "return minutes * 60 + seconds",
            [("60", "100"), ("+ sec", "- sec")],
            [("2, 5", 125), ("1, 1", 61)],
        ),
    ],
}
"""No function is in both splits."""
