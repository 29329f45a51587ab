"""One HTML file that needs no server: the same page, with the answers to its questions inside."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import permutations
from pathlib import Path
from typing import Any

from etude.core.errors import InputError
from etude.dashboard import assets, library, records
from etude.dashboard.filters import Filter
from etude.dashboard.pages import PageCache, Pages
from etude.dashboard.registry import Missing, RunRegistry
from etude.system import files

MAX_RUNS = 20
GROUPS = 3
"""Of each run, this many groups are shown from training, and as many from evaluation."""
MAX_COMPARED = 6
"""Each pair among this many of the newest evaluated runs is compared task by task."""


def write_report(folder: Path, dest: Path) -> None:
    if dest.is_dir() or (dest.exists() and b'data-mode="report"' not in dest.read_bytes()[:200]):
        raise InputError(f"{dest} exists, and is not a report. Name another file.")
    answers = _Answers(Pages(RunRegistry.under(folder), PageCache()))
    answers.gather()
    texts = assets.assets()
    scripts = [texts[name].replace("</script", "<\\/script") for name in ("plotly.js", "app.js")]
    head = f'<meta http-equiv="Content-Security-Policy" content="{assets.allowing(scripts)}">'
    data = files.to_json(answers.known).replace("<", "\\u003c")
    body = f'<script type="application/json" id="answers">{data}</script>'
    body += "".join(f"<script>{script}</script>" for script in scripts)
    files.write_text(
        dest, assets.page("report", f"{head}<style>{texts['style.css']}</style>", body)
    )


class _Answers:
    """Collects the answers to the requests that a report can make."""

    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self.known: dict[str, Any] = {}

    def gather(self) -> None:
        home = self._ask(self._pages.home)
        if not home["runs"] and not home["libraries"]:
            raise InputError(f"There is no run or skill library in {home['title']}.")
        if len(home["runs"]) > MAX_RUNS:
            home["notes"] += (f"These are the newest {MAX_RUNS} of {len(home['runs'])} runs.",)
            del home["runs"][MAX_RUNS:]
        for summary in home["runs"]:
            for step in self._ask(self._pages.run, run=summary["run"])["videos"][-1:]:
                with suppress(Missing):
                    self._ask(self._pages.video, run=summary["run"], step=step)
            if not summary["control"]:
                self._sample(summary["run"])
        evaluated = [run["run"] for run in home["runs"] if (run["best"] or {}).get("evaluated")]
        for a, b in permutations(evaluated[:MAX_COMPARED], 2):
            try:
                self._ask(self._pages.comparison, a=a, b=b)
            except InputError as error:
                self.known[_key("comparison", {"a": a, "b": b})] = {"error": str(error)}
        for name in home["libraries"]:
            whole = library.describe(self._pages.registry.library(name), most=None)
            self.known[_key("library", {"name": name})] = whole

    def _sample(self, run: str) -> None:
        pages = self._pages
        pages.cache.index(pages.registry.run(run)).refresh(None)
        rows = [*self._last_groups(run, evaluation=True), *self._last_groups(run, evaluation=False)]
        listing = pages.episodes(run, Filter()) | {"rows": rows, "before": None}
        self.known[_key("episodes", {"run": run})] = listing
        self.known[_key("matches", {"run": run})] = pages.matches(run, Filter())
        for task, evaluation in dict.fromkeys((row["task"], row["evaluation"]) for row in rows):
            played = self._ask(pages.task, run=run, task=task, evaluation=evaluation)
            del played["visits"][1:-1]
            for visit in played["visits"]:
                self._episode(run, visit)
        for row in rows:
            self._episode(run, row)
            address = {"run": run} | {key: row[key] for key in ("step", "evaluation", "group")}
            for role in self._ask(pages.group, **address)["roles"]:
                self._ask(pages.group, **address, role=role)

    def _last_groups(self, run: str, evaluation: bool) -> Iterator[dict[str, Any]]:
        """The rows of the newest groups, each of them whole."""
        location, kind = self._pages.registry.run(run), "evaluation" if evaluation else "training"
        wanted = Filter.model_validate({"kind": kind})
        groups: list[tuple[int, int]] = []
        for address, record in records.read(
            location, self._pages.cache.index(location).every(wanted)
        ):
            if record and (address["step"], record.group) not in groups:
                groups.append((address["step"], record.group))
                members = records.group_at(location, address["step"], evaluation, record.group)
                for line, member in reversed(list(members)):
                    yield address | {"line": line} | member.row()
                if len(groups) == GROUPS:
                    return

    def _episode(self, run: str, row: dict[str, Any]) -> None:
        with suppress(Missing):
            address = {key: row[key] for key in ("step", "evaluation", "line")}
            threads = self._ask(self._pages.episode, run=run, **address)["threads"]
            for name in (n for thread in threads for m in thread["messages"] for n in m["images"]):
                self._ask(self._pages.image, run=run, name=name)

    def _ask(self, page: Callable[..., Any], **query: Any) -> Any:
        key = _key(page.__name__, query)
        if key not in self.known:
            self.known[key] = page(**query)
        return self.known[key]


def _key(name: str, query: dict[str, Any]) -> str:
    """The key under which source.js looks a request's answer up."""
    pairs = sorted([key, str(value)] for key, value in query.items())
    return json.dumps([name, *pairs], separators=(",", ":"), ensure_ascii=False)
