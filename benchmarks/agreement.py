"""Do the graders agree with each benchmark's own checker? On files that you have downloaded.

python benchmarks/agreement.py mmlu-pro MMLU-Pro/eval_results/*.zip
python benchmarks/agreement.py spider test-suite-sql-eval PREDICTIONS.txt...  # needs sqlparse
python benchmarks/agreement.py asdiv nlu-asdiv-dataset/dataset/ASDiv.xml
python benchmarks/agreement.py humaneval HumanEval.jsonl
"""

import argparse
import json
import random
import re
import sys
import zipfile
from collections import Counter
from pathlib import Path
from string import ascii_uppercase
from xml.etree import ElementTree

from common import data_folder, print_row
from gold import grade

from etude.graders.choices import chosen
from etude.graders.math import shared_grader

SAMPLE = 1000
"""Replies of each model, for MMLU-Pro."""


def share(count, total):
    return f"{count:,} of {total:,} ({count / total:.2%})"


def mmlu_pro(files):
    """A published verdict is whether the row's `pred` is its `answer`."""
    tried, agreed = Counter(), Counter()
    for file in files:
        with zipfile.ZipFile(file) as archive:
            name = next(n for n in archive.namelist() if n.endswith(".json") and "MACOSX" not in n)
            rows = [row for row in json.loads(archive.read(name)) if isinstance(row, dict)]
        for row in random.Random(1).sample(rows, SAMPLE):
            reply = row.get("generated_text", row.get("model_outputs"))
            letter = chosen(reply, dict(zip(ascii_uppercase, row["options"], strict=False)))
            for kind in ("all", kind_of(reply)):
                tried[kind] += 1
                agreed[kind] += (letter == row["answer"]) == (row["pred"] == row["answer"])
    return [{"replies": kind, "agree": share(agreed[kind], tried[kind])} for kind in sorted(tried)]


def kind_of(reply):
    """By the benchmark's own pattern, whose first match it takes, and not by Etude's rules."""
    reply = reply.partition("\nQuestion:")[0]
    letters = set(re.findall(r"answer is \(?([A-J])\)?", reply))
    if not letters:
        return "its pattern finds no letter"
    if len(letters) > 1:
        return "several answers, one after another"
    if re.search(r"answer is \(?[A-J]\)?(?:,| and| or) ?\(?[A-J]\b", reply):
        return "several letters at once"
    return "one answer"


def spider(files):
    """Each file has one predicted query a line, in the order of Spider's dev.json."""
    sys.path.insert(0, str(files[0]))
    from exec_eval import eval_exec_match

    folder = data_folder() / "spider_dev"
    tasks = [json.loads(line) for line in (folder / "dev.jsonl").read_text().splitlines()]
    for file in files[1:]:
        queries = [line.partition("\t")[0] for line in file.read_text().splitlines()]
        rows = [task | {"reply": queries[task["id"]]} for task in tasks if task["gold_row_count"]]
        ours = [line["reward"] for line in grade("sql", rows)]
        result = {"predictions": file.name}
        for column, keeps in (("with --keep_distinct", True), ("without", False)):
            differing = []
            for row, reward in zip(rows, ours, strict=True):
                database = folder / "database" / row["db_id"] / f"{row['db_id']}.sqlite"
                theirs = eval_exec_match(
                    str(database), row["reply"], row["query"], False, keeps, False
                )
                if theirs != reward:
                    differing.append(row["id"])
            result[column] = share(len(rows) - len(differing), len(rows))
            result[f"differ, {column}"] = differing
        yield result


def asdiv(files):
    """It publishes no replies. A right one is the gold answer, and a wrong one has 1 added."""
    golds = [answer.text for answer in ElementTree.parse(files[0]).iter("Answer")]
    bare = [re.sub(r"\s*\([^\d()]*\)", "", gold).replace(";", ",") for gold in golds]
    worded = [re.sub(r"\(([^\d()]*)\)", r"\1", gold).replace(";", " and") for gold in golds]
    wrong = [re.sub(r"\d+", lambda n: str(int(n[0]) + 1), text, count=1) for text in bare]
    forms = {
        "boxed, without units": (1, [rf"\boxed{{{text}}}" for text in bare]),
        "in a sentence, with units": (1, [f"The answer is {t.rstrip('.')}." for t in worded]),
        "boxed and wrong": (
            0,
            [rf"\boxed{{{w if w != b else 'Other'}}}" for w, b in zip(wrong, bare, strict=True)],
        ),
    }
    for form, (right, replies) in forms.items():
        pairs = zip(replies, golds, strict=True)
        missed = [gold for reply, gold in pairs if shared_grader().grade(reply, gold) != right]
        yield {
            "reply": form,
            "agree": share(len(golds) - len(missed), len(golds)),
            "missed": missed,
        }


def humaneval(files):
    tasks = [json.loads(line) for line in files[0].read_text().splitlines()]
    lines = grade("code", [task | {"reply": task["canonical_solution"]} for task in tasks])
    missed = [line["id"] for line in lines if line["reward"] != 1]
    return [{"gold scores 1": share(len(tasks) - len(missed), len(tasks)), "missed": missed}]


def main():
    sets = {"mmlu-pro": mmlu_pro, "spider": spider, "asdiv": asdiv, "humaneval": humaneval}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("name", choices=sets)
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    for i, row in enumerate(sets[arguments.name](arguments.files)):
        print_row(row, header=i == 0)


if __name__ == "__main__":
    main()
