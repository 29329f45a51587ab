"""A micro-batch's branches as arrays: one token tree, and what is scored after its nodes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from etude.core.engines import UNKNOWN_EXPERT, Branch, TopK
from etude.core.images import Image
from etude.core.tree import Ints, TokenTree
from etude.model.masks import RowMasks
from etude.optim import devices

_HASHES = np.append(np.random.default_rng(0).integers(1 << 63, size=1 << 15), 0)
"""A random number for each expert. The last, for an unknown one, changes no key."""


def inputs_of(branch: Branch) -> Ints:
    """The tokens that go through the model."""
    return np.asarray(branch.tokens[: branch.targets[-1]], dtype=np.int64)


def sharing_keys(branch: Branch) -> Ints:
    """A key for each input. Branches share nodes for as long as their keys are equal.

    A node has one route, so branches whose replayed routes differ part there.
    """
    tokens = inputs_of(branch)
    if branch.routes is None:
        return tokens
    by_layer = _HASHES[branch.routes[: len(tokens)]].sum(-1)  # the experts' order does not matter
    keys: Ints = tokens + by_layer @ (_HASHES[: by_layer.shape[1]] | 1)
    return keys


@dataclass(frozen=True)
class TreeBatch:
    """Each entry of `targets` is scored after that entry of `nodes`.

    The branches' own targets come first, then the candidates that they were drawn from, and last
    the branches' `top_ids`.
    """

    tree: TokenTree
    nodes: Ints
    targets: Ints
    size: int
    """How many targets the branches have."""
    owners: Ints
    """For each candidate, the index of its target."""
    images: list[Image]
    routes: NDArray[np.int16] | None
    """By node."""
    masks: RowMasks | None = None
    """For each entry of `targets`, if any branch was held to a format."""
    top_k: TopK | None = None

    @classmethod
    def of(cls, branches: Sequence[Branch], shares_prefixes: bool = True) -> Self:
        keys = [sharing_keys(branch) for branch in branches]
        if not shares_prefixes:
            for number, sequence in enumerate(keys):
                keys[number] = np.full_like(sequence, number)
        tree = TokenTree.of(keys)
        tokens = np.empty_like(tree.tokens)
        routes = None
        for branch, path in zip(branches, tree.paths, strict=True):
            tokens[path] = inputs_of(branch)
            if branch.routes is not None:
                if routes is None:
                    shape = len(tree), *branch.routes.shape[1:]
                    routes = np.full(shape, UNKNOWN_EXPERT, np.int16)
                routes[path] = branch.routes[: len(path)]

        nodes = np.concatenate(
            [path[np.asarray(b.targets) - 1] for b, path in zip(branches, tree.paths, strict=True)]
        )
        targets = [b.labels or [b.tokens[i] for i in b.targets] for b in branches]
        candidates = [kept for b in branches for kept in b.candidates or [()] * len(b.targets)]
        owners = np.repeat(np.arange(len(nodes)), list(map(len, candidates)))
        top_ids = [b.top_ids.ravel() for b in branches if b.top_ids is not None]
        widths = np.repeat([b.top_count for b in branches], [len(b.targets) for b in branches])
        own = np.arange(len(nodes))
        entries = np.concatenate([own, owners, np.repeat(own, widths if top_ids else 0)])
        masks = None
        if any(branch.masks for branch in branches):
            masks = RowMasks.of([m for b in branches for m in b.masks or [b""] * len(b.targets)])
            masks = masks[entries]
        return cls(
            replace(tree, tokens=tokens),
            nodes[entries],
            np.concatenate([np.fromiter(chain(*targets, *candidates), np.int64), *top_ids]),
            len(nodes),
            owners,
            [image for branch in branches for image in branch.images],
            routes,
            masks,
            branches[0].top_k,
        )

    def among_candidates(self, logprobs: Tensor) -> Tensor:
        """From the log-probs of all `targets`, those of the branches' own among their candidates.

        A target with no candidates was drawn from the whole vocabulary.
        """
        if not len(self.owners):
            return logprobs
        of_targets, of_candidates = logprobs.split([self.size, len(self.owners)])
        owners = devices.upload(self.owners, logprobs.device)
        zeros = torch.zeros_like(of_targets)
        top = zeros.scatter_reduce(0, owners, of_candidates.detach(), "amax", include_self=False)
        total = zeros.index_add(0, owners, (of_candidates - top[owners]).exp())
        normalised: Tensor = of_targets - top - total.clamp(min=1).log()
        return normalised
