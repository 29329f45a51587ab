"""One HTML file that needs no server: the same page, with the answers to its questions inside."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.dashboard import site
from etude.dashboard.index import Filter
from etude.dashboard.pages import Memory, Pages
from etude.dashboard.shelf import Missing, Shelf
from etude.runs import files

MOST_RUNS, GROUPS = 20, 3
"""The newest runs are shown; and of each, this many groups from training and from evaluation."""


def write_report(folder: Path, dest: Path) -> None:
    if dest.is_dir() or (dest.exists() and b'data-mode="report"' not in dest.read_bytes()[:200]):
        raise InputError(f"{dest} exists, and is not a report. Name another file.")
    answers = _Answers(Pages(Shelf.under(folder), Memory()))
    answers.gather()
    assets = site.assets()
    scripts = [assets[name].replace("</script", "<\\/script") for name in ("plotly.js", "app.js")]
    head = f'<meta http-equiv="Content-Security-Policy" content="{site.allowing(scripts)}">'
    data = files.to_json(answers.known).replace("<", "\\u003c")
    body = f'<script type="application/json" id="answers">{data}</script>'
    body += "".join(f"<script>{script}</script>" for script in scripts)
    files.write_text(dest, site.page("report", f"{head}<style>{assets['style.css']}</style>", body))


class _Answers:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self.known: dict[str, Any] = {}

    def gather(self) -> None:
        home = self._ask(self._pages.home)
        if not home["runs"] and not home["libraries"]:
            raise InputError(f"There is no run or skill library in {home['title']}.")
        if len(home["runs"]) > MOST_RUNS:
            home["notes"] += (f"These are the newest {MOST_RUNS} of {len(home['runs'])} runs.",)
            del home["runs"][MOST_RUNS:]
        for summary in home["runs"]:
            self._ask(self._pages.run, run=summary["run"])
            if not summary["control"]:
                self._sample(summary["run"])
        for name in home["libraries"]:
            self._ask(self._pages.library, name=name)["before"] = None

    def _sample(self, run: str) -> None:
        pages, rows = self._pages, []
        pages.memory.index(pages.shelf.run(run)).refresh(None)
        for kind in ("evaluation", "training"):
            listing = pages.episodes(run, Filter(kind=kind))
            groups = list(dict.fromkeys((row["step"], row["group"]) for row in listing["rows"]))
            rows += [
                row for row in listing["rows"] if (row["step"], row["group"]) in groups[:GROUPS]
            ]
        self.known[_key("episodes", {"run": run})] = listing | {"rows": rows, "before": None}
        for task, evaluation in dict.fromkeys((row["task"], row["evaluation"]) for row in rows):
            played = self._ask(pages.task, run=run, task=task, evaluation=evaluation)
            del played["visits"][1:-1]
            for visit in played["visits"]:
                self._episode(run, visit)
        for row in rows:
            self._episode(run, row)
            where = {"run": run} | {key: row[key] for key in ("step", "evaluation", "group")}
            for role in self._ask(pages.group, **where)["roles"]:
                self._ask(pages.group, **where, role=role)

    def _episode(self, run: str, row: dict[str, Any]) -> None:
        with suppress(Missing):
            where = {key: row[key] for key in ("step", "evaluation", "line")}
            threads = self._ask(self._pages.episode, run=run, **where)["threads"]
            for name in (n for thread in threads for m in thread["messages"] for n in m["images"]):
                self._ask(self._pages.image, run=run, name=name)

    def _ask(self, page: Callable[..., Any], **query: Any) -> Any:
        if (key := _key(page.__name__, query)) not in self.known:
            self.known[key] = page(**query)
        return self.known[key]


def _key(name: str, query: dict[str, Any]) -> str:
    """As source.js makes it."""
    pairs = sorted([key, str(value)] for key, value in query.items())
    return json.dumps([name, *pairs], separators=(",", ":"), ensure_ascii=False)
