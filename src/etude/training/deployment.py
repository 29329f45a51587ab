"""Choosing where a recipe's engines and episodes run. Importing this needs no torch."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from etude.engines.deployment import Deployment
from etude.envs.workload import Workload
from etude.rollout.context import Executor
from etude.rollout.groups import run_here, run_sft
from etude.rollout.preferences import PreferenceTokenizer
from etude.system.pickled_code import PickledCode
from etude.training.config import Recipe
from etude.workers.grant import WorkerGrant
from etude.workers.worker import WorkerSpec

if TYPE_CHECKING:
    from etude.training.policies import LoadedPolicy


def open_deployment(recipe: Recipe, stack: ExitStack, run_folder: Path | None = None) -> Deployment:
    """A recipe with a `[cluster]` joins it, until `stack` ends."""
    cluster = recipe.cluster
    if not cluster.address:
        return Deployment(run_folder)
    from etude.cluster.deployment import RayDeployment

    if recipe.sampler.base_url:  # its client needs no devices, and its weights come from rank 0's
        cluster = cluster.model_copy(update={"placement": "colocated", "samplers": 1})
    return RayDeployment(
        cluster,
        stack,
        run_folder,
        device=recipe.model.device,
        samplers=0 if cluster.colocated or recipe.algorithm.is_offline else cluster.sampler_count,
        sampler_gpus=recipe.sampler.gpus,
        group_size=recipe.rollout.group_size,
        retains_memory=not recipe.learner.activation_offload,
    )


def start_executor(
    recipe: Recipe,
    workload: Workload,
    policies: Mapping[str, "LoadedPolicy"],
    deployment: Deployment,
    stack: ExitStack,
    grant: WorkerGrant | None = None,
) -> Executor:
    """What plays the episodes: this process, or rollout workers that end with `stack`."""
    if recipe.algorithm.classifies:
        policy = policies[recipe.policy_of(workload.roles[0])]
        return PreferenceTokenizer(policy.tokenizer.pad_token_id)
    if recipe.algorithm.is_offline:
        return PreferenceTokenizer() if recipe.algorithm.prefers else run_sft
    if not recipe.rollout_workers:
        return run_here
    spec = WorkerSpec(
        PickledCode.of({part.name: part.env.origin for part in workload.parts}, "The environment"),
        recipe.roles,
        recipe.sandbox,
        [deployment.run_folder.absolute()] if deployment.run_folder else [],
        recipe.deterministic,
        recipe.rollout.timeout,
        {name: (policy.template, policy.max_context) for name, policy in policies.items()},
    )
    pool = deployment.start_workers(spec, recipe.rollout_workers, stack)
    if grant:
        pool.follow(grant)
    return pool.run
