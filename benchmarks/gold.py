"""Do the graders pay for gold answers, and only for them? `etude env grade` on whole data sets.

python benchmarks/gold.py
"""

import argparse
import json
import random
import tempfile
from pathlib import Path

from common import data_folder, measure, print_row

from etude.graders.math_answers import gold_answer

SETS = {
    "GSM8K test": ("math", "gsm8k/test.jsonl", "answer", gold_answer),
    "MATH-500 rows": ("math", "math500/test.jsonl", "solution", gold_answer),
    "MBPP": ("code", "mbpp/mbpp.jsonl", "code", str),
    "MBPP, sanitised": ("code", "mbpp/sanitized-mbpp.json", "code", str),
    "Spider": ("sql", "spider_dev/dev.jsonl", "query", str),
}
"""The environment, the file, the column with a gold reply, and what makes two answers differ."""


def grade(env, rows):
    settings = [f"env.databases={data_folder() / 'spider_dev/database'}"] * (env == "sql")
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch) / "rows.json").write_text(json.dumps(rows))
        output, _, _ = measure("-m", "etude", "env", "grade", env, file, *settings)
    return [json.loads(line) for line in output.splitlines()]


def check(name):
    env, file, column, answer = SETS[name]
    text, rng = (data_folder() / file).read_text(encoding="utf-8"), random.Random(0)
    rows = json.loads(text) if file.endswith(".json") else list(map(json.loads, text.splitlines()))
    golds = grade(env, [row | {"reply": row[column]} for row in rows])
    swapped = []
    for row in rows:  # for SQL, from the same database, or it would not even run
        near = [other for other in rows if other.get("db_id") == row.get("db_id")]
        others = (
            o for o in rng.sample(near, len(near)) if answer(o[column]) != answer(row[column])
        )
        swapped += [row | {"reply": other[column]} for other in [next(others, None)] if other]
    tries = [line for line in grade(env, swapped) if line["reward"] is not None]
    return {
        "data": name,
        "gold scores 1": f"{sum(line['reward'] == 1 for line in golds)} of {len(rows)}",
        "scores 0": [line["id"] for line in golds if line["reward"] == 0],
        "unscored": sum(line["reward"] is None for line in golds),
        "another's gold scores 1": f"{sum(line['reward'] == 1 for line in tries)} of {len(tries)}",
        "in tasks": [line["id"] for line in tries if line["reward"] == 1],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", help=f"from {', '.join(SETS)}; default all")
    for i, name in enumerate(parser.parse_args().sets or SETS):
        print_row(check(name), header=i == 0)


if __name__ == "__main__":
    main()
