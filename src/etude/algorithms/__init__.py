"""From scored groups to per-token advantages, and the losses that read them.

Importing a module registers the estimators and losses that it defines, so each is imported here.
Recipes are read through this package, so these modules must not import torch.
"""

from etude.algorithms import distillation, estimators, losses, preferences  # noqa: F401
