"""Warnings, from a run's logs, that it is learning nothing or not what it seems to.

The terminal and the dashboard run the same checks on the same logs. docs/health.md has the rules.
"""

from collections.abc import Mapping
from typing import Any

from etude.runs.folder import CONTROL, EVALUATION, RunFolder
from etude.runs.health.check import HealthCheck
from etude.runs.health.control import ControlHealth
from etude.runs.health.language import ON_PREFERENCES, EvaluationHealth, LanguageHealth
from etude.runs.health.preferences import PreferenceHealth
from etude.runs.measures import Rows
from etude.runs.recipes import read_table
from etude.runs.series import MetricColumns


def health_check(
    metrics: MetricColumns, evals: Rows, about: Mapping[str, Any], recipe: Mapping[str, Any]
) -> HealthCheck:
    """The checks for the kind of run that `about`, its run.json, names."""
    kinds = {CONTROL: ControlHealth, EVALUATION: EvaluationHealth}
    prefers = recipe.get("algorithm", {}).get("name") in ON_PREFERENCES
    trains = PreferenceHealth if prefers else LanguageHealth
    return kinds.get(str(about.get("kind")), trains)(metrics, evals, about, recipe)


def health_line(folder: RunFolder) -> str:
    """The health line of a stored run."""
    check = check_of(folder, folder.metrics(), folder.evals())
    return check.line(check.warnings())


def check_of(folder: RunFolder, metrics: Rows, evals: Rows) -> HealthCheck:
    recipe = read_table(folder.recipe_file)
    return health_check(MetricColumns(metrics), evals, folder.about(), recipe)
