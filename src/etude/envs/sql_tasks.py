"""Easy text-to-SQL tasks, each on a small table of its own."""

import random
from collections.abc import Iterator
from typing import Any

TABLES = {
    "train": [
        ("staff", "city", "Oslo Lima Rome", "salary", "age"),
        ("books", "genre", "crime poetry travel", "pages", "price"),
        ("cars", "colour", "red blue green", "speed", "weight"),
        ("pets", "kind", "cat dog fish", "age", "weight"),
        ("films", "country", "Peru Japan Italy", "minutes", "budget"),
        ("players", "team", "Lions Hawks Bears", "goals", "height"),
        ("hotels", "town", "Bath York Leeds", "rooms", "price"),
        ("songs", "style", "jazz rock folk", "plays", "seconds"),
    ],
    "eval": [
        ("ships", "port", "Cork Bari Kiel", "crew", "length"),
        ("plants", "soil", "clay sand peat", "height", "cost"),
        ("students", "club", "chess drama art", "score", "credits"),
    ],
}
"""A table, its column of labels, those labels, and two columns of numbers. No table is in both."""
QUESTIONS = [
    ("How many {t} have the {c} '{v}'?", "SELECT COUNT(*) FROM {t} WHERE {c} = '{v}'"),
    ("What are the names of the {t} with {x} above {n}?", "SELECT name FROM {t} WHERE {x} > {n}"),
    ("What is the highest {x} among the {t}?", "SELECT MAX({x}) FROM {t}"),
    (
        "What is the total {x} of the {t} with the {c} '{v}'?",
        "SELECT SUM({x}) FROM {t} WHERE {c} = '{v}'",
    ),
    ("How many {t} have {x} below {n}?", "SELECT COUNT(*) FROM {t} WHERE {x} < {n}"),
    ("What is the average {x} of the {t}?", "SELECT AVG({x}) FROM {t}"),
    ("List the names of the {t} by {x}, lowest first.", "SELECT name FROM {t} ORDER BY {x}"),
    ("What is the {x} of the one named '{who}'?", "SELECT {x} FROM {t} WHERE name = '{who}'"),
]
NAMES = ["Ada", "Bo", "Cy", "Di", "Ed", "Flo", "Gus", "Hal", "Ida", "Jo", "Kit", "Lu", "Max", "Ned"]
COUNTS = {"train": 1024, "eval": 128}


def generate(split: str) -> Iterator[dict[str, Any]]:
    rng = random.Random(split)
    for i in range(COUNTS[split]):
        table, column, labels, *numbers = rng.choice(TABLES[split])
        values = rng.sample(range(10, 100), 2 * len(NAMES))
        rows = [
            (name, rng.choice(labels.split()), *values[2 * j : 2 * j + 2])
            for j, name in enumerate(NAMES)
        ]
        which, row = rng.randrange(2), rng.choice(rows)
        middle = rng.choice(sorted(values[which::2])[3:-3])
        words = {
            "t": table,
            "c": column,
            "v": row[1],
            "x": numbers[which],
            "n": middle,
            "who": row[0],
        }
        question, query = (text.format(**words) for text in QUESTIONS[i % len(QUESTIONS)])
        script = (
            f"CREATE TABLE {table} (name TEXT, {column} TEXT, {numbers[0]} INT, {numbers[1]} INT); "
            f"INSERT INTO {table} VALUES {', '.join(map(repr, rows))};"
        )
        yield {"id": f"{split}-{i}", "question": question, "query": query, "database_sql": script}
