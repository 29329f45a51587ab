"""The process that compares two LaTeX answers."""

import logging
import re
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from etude.graders.workers import serve

DIGITS = 60
UNIT = re.compile(
    r"(?<=[\d}])(?:\s|~|\\[,; ])*\\(?:text[a-z]*|mbox|mathrm)"
    r"\{(?![^}]*(?:thousand|illion|\bor\b))[A-Za-z ./]*\}(?:\^\{?\d\}?)?$"
    r"|(?<=[\d}]) +(?!thousand|[mb]illion)(?:[A-Za-z]{3,}|cm|mm|km|kg|ft|in)(?: [a-z]+)*$"
)


def equivalent(gold: str, answer: str) -> bool:
    golds, answers = _parse(gold), _parse(answer)
    if not golds or not answers or not verify(golds, answers, timeout_seconds=None):
        return False
    return _same_value(
        golds[0], answers[0], rounded=bool(re.search(r"\.\d{6}", gold + " " + answer))
    )


def _parse(answer: str) -> list[Any]:
    # math-verify's own removal of units takes the letters of 4ab and 3c for units too.
    usual = LatexExtractionConfig(boxed_match_priority=0)
    latex = [replace(usual, normalization_config=replace(usual.normalization_config, units=False))]
    boxed = f"\\boxed{{{UNIT.sub('', answer)}}}"
    parsed: list[Any] = parse(boxed, latex, extraction_mode="first_match", parsing_timeout=None)
    return parsed


def _same_value(gold: Any, answer: Any, rounded: bool) -> bool:
    """Whether two numbers are close. math-verify rounds, so to it all tiny numbers are equal."""
    if isinstance(gold, sympy.Tuple) and isinstance(answer, sympy.Tuple):
        return all(_same_value(a, b, rounded) for a, b in zip(gold, answer, strict=True))
    gold, answer = (v.rhs if isinstance(v, sympy.Eq) else v for v in (gold, answer))
    if not all(isinstance(v, sympy.Expr) and v.is_number for v in (gold, answer)):
        return True
    a, b = sympy.N(gold, DIGITS), sympy.N(answer, DIGITS)
    if not (a.is_finite and b.is_finite) or gold.atoms(sympy.UnevaluatedExpr) | answer.atoms(
        sympy.UnevaluatedExpr
    ):
        return True  # infinities, and percentages, which math-verify reads both ways
    return bool(abs(a - b) <= (1e-5 if rounded else 1e-14) * max(abs(a), abs(b)))


def _compare(gold: str, answer: str) -> bool:
    try:
        return equivalent(gold, answer)
    except (MemoryError, RecursionError, OverflowError, TypeError, ValueError):
        return False


if __name__ == "__main__":
    logging.disable()
    equivalent(r"\frac{x}{2}", "0.5x")  # the parser's first use is slow, and no reply's fault
    serve(_compare)
