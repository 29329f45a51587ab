"""Which split a file, a sheet or a data set's part belongs to, by its name."""

import re
from collections.abc import Sequence

TRAIN = "train"
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test", "heldout")
"""In order of preference."""
SYNONYMS = {
    "training": TRAIN,
    "trainval": TRAIN,
    "validate": "validation",
    "evaluation": "eval",
    "evals": "eval",
    "testing": "test",
    "tests": "test",
    "holdout": "heldout",
}


def splits_named(name: str) -> list[str]:
    """The splits that the words of one name stand for, in order."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    spaced = re.sub(r"train[\W_]*(val[\W_]*)?test[\W_]*splits?|human[\W_]*eval", " ", spaced)
    spaced = re.sub(r"(held|hold)[\W_]+out", r"\1out", spaced)
    words = (re.sub(r"(data)?(sets?|split)?$", "", word) for word in re.findall("[a-z]+", spaced))
    splits = (SYNONYMS.get(word, word) for word in words)
    return [split for split in splits if split in (TRAIN, *EVAL_SPLITS)]


def splits_of(paths: Sequence[Sequence[str]]) -> list[str]:
    """Each path's split, or "". The innermost of its parts that names a split decides.

    If no path is for training by its name, those that name no split are.
    """
    common = set(paths[0]).intersection(*paths)  # a name that all have tells none apart
    named = []
    for parts in paths:
        inside_out = (splits_named(part) for part in reversed(parts) if part not in common)
        named.append(next(filter(None, inside_out), []))
    splits = [names[-1] if names else "" for names in named]
    if TRAIN in splits:
        return splits
    # With nothing better to train on, `train_val` is for training.
    return [TRAIN if not names or TRAIN in names else names[-1] for names in named]
