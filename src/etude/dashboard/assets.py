"""The page itself. It is plain scripts, so that it needs no build and can be put in one file."""

import base64
import hashlib
import json
from collections.abc import Iterable
from functools import cache
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

from etude.runs.measures import WITHIN_A_RUN

SCRIPTS = (
    *("dom", "numbers", "patch", "source", "charts"),
    *("videos", "runs", "compare", "episodes", "tree", "skills", "jobs", "app"),
)
POLICY = (
    "default-src 'none'; style-src 'self' 'unsafe-inline'; img-src data:; base-uri 'none'; "
    "form-action 'none'; script-src "
)
"""Plotly writes styles inline. No script runs but those that are named after this."""


@cache
def assets() -> dict[str, str]:
    static, plotly = files("etude.dashboard") / "static", find_spec("plotly")
    assert plotly and plotly.origin
    charts = Path(plotly.origin).parent / "package_data/plotly.min.js"
    ranking = (measure for measure in WITHIN_A_RUN if measure.sign)
    measures = [{"key": m.key, "ends": m.interval_key, "beside": m.beside} for m in ranking]
    scripts = [(static / f"{name}.js").read_text("utf-8") for name in SCRIPTS]
    scripts.insert(SCRIPTS.index("jobs"), f"const MEASURES = {json.dumps(measures)};")
    return {
        "style.css": (static / "style.css").read_text("utf-8"),
        "plotly.js": charts.read_text("utf-8"),
        "app.js": "\n".join(scripts),
    }


def page(mode: str, head: str, body: str) -> str:
    template = (files("etude.dashboard") / "static/index.html").read_text("utf-8")
    return template.format(mode=mode, head=head, body=body)


@cache
def digest(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def allowing(scripts: Iterable[str]) -> str:
    """A content security policy that lets only these inline scripts run."""
    return POLICY + " ".join(f"'sha256-{digest(script)}'" for script in scripts)
