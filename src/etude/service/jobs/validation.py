"""Turns a user's recipe into the one that runs, refusing whatever could reach the service's host.

A key that is not listed here is refused. A file must be in the job's upload, a model or an endpoint
must be one that the admin allows, and Python needs the right to run code.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from etude.algorithms.config import AlgorithmConfig
from etude.control.config import ControlRecipe
from etude.core.errors import InputError
from etude.core.seeds import derive_seed
from etude.core.settings import Refers, Settings, explain
from etude.data import limits
from etude.engines.config import LOCAL
from etude.envs import registry
from etude.envs.config import OneEnv
from etude.envs.remote.wire import is_address
from etude.model.config import DEFAULT_POLICY, ModelConfig
from etude.rollout.config import RolloutConfig
from etude.runs.recipes import validate
from etude.runs.references import Reference, map_items, rewrite
from etude.service.config import ServiceConfig
from etude.service.errors import HttpError
from etude.service.jobs import bundle
from etude.service.planner import Resources
from etude.service.schemas import ADDRESS_KEYS, ON_CLIENT, JobSpec
from etude.skills.config import SkillsConfig
from etude.system import user_code
from etude.training.config import Recipe
from etude.training.stages import is_staged

UNRESTRICTED = ("curriculum", "optimizer", "learner", "eval", "checkpoint")
"""Tables that hold no path, code or address."""
ALLOWED = {
    "model": {"name", "frozen", "lora_rank", "lora_alpha", "lora_targets", "dtype", "base_url"}
    | {"chat_template", "chat_template_kwargs", "image_kwargs", "retries", "concurrency"}
    | {"compile", "script", "past", "pool_size", "pool_every", "quantization"},
    "env": {"name", "parts", "weight", "system_prompt", "eval_fraction", "skills"}
    | {"reward_models", "judges"},
    "sampler": {"backend", "cache_gb", "max_batch", "gpus", "transfer", "quantization"},
    "cluster": {"address", "placement", "learners", "samplers", "env_workers", "transfer"}
    | {"tensor_parallel", "context_parallel", "replicas", "learner_gpu", "sampler_gpu"}
    | {"expert_parallel", "pipeline_parallel"},
    "sandbox": {"path", "seconds", "memory_mb", "processes", "disk_mb", "output_kb", "queue"},
    "logging": {"tensorboard"},
    "rollout": set(RolloutConfig.model_fields) - {"workers"},
    "algorithm": set(AlgorithmConfig.model_fields),
    "": {"steps", "seed", "deterministic", "policies", "roles", *UNRESTRICTED},
}
HINTS = dict.fromkeys(("data", "eval_data", "columns"), " Tasks go in the upload.") | {
    "workers": " Ask for them with --workers."
}
BUILT_IN_NETWORKS = ("etude.control.envs.maintenance:Ranker",)


@dataclass
class _Validator:
    """Resolves the files and code that any kind of job names against its upload."""

    spec: JobSpec
    config: ServiceConfig
    uploaded: Collection[str]
    folder: Path
    """Where the upload will be unpacked."""

    def _file(self, name: Any, key: str) -> str:
        if not (isinstance(name, str) and bundle.is_inside(name) and name in self.uploaded):
            raise HttpError(403, f"{key} = {name!a:.200} is not a file in the job's upload.")
        return str(self.folder / name)

    def _code(self, name: str, key: str) -> Any:
        if not self.spec.runs_code:
            raise HttpError(403, f"{key} names Python to import, which needs --upload.")
        return self._resolve(name)

    def _resolve(self, value: Any) -> Any:
        """Makes a value absolute if it names something in the upload. Nothing is refused."""
        if not isinstance(value, str):
            return value
        code = user_code.split_name(value)
        file = code[0] if code else value
        return f"{self.folder}/{value}" if "/" in file and file in self.uploaded else value


@dataclass
class RecipeValidator(_Validator):
    """Validates a job that trains, evaluates or samples a language model."""

    find_model: Callable[[str, str], str]
    """Returns the hub id or folder of a model, given its name and its policy's."""

    def __post_init__(self) -> None:
        limits.check_row(self.spec.recipe, "The recipe")
        if is_staged(self.spec.recipe):
            raise InputError("A job is one stage of a recipe. Submit each as RECIPE@STAGE.")
        self._requested = validate(self.spec.recipe, Recipe)

    @property
    def gpus_needed(self) -> int:
        recipe = self._requested
        cluster = recipe.cluster
        if not cluster.address:
            return recipe.sampler.gpus if recipe.local_models else 0
        if cluster.colocated or recipe.algorithm.is_offline:
            return cluster.learners
        return cluster.learners + cluster.sampler_count * recipe.sampler.gpus

    def recipe(self, resources: Resources) -> Recipe:
        requested = self._requested
        policies = {DEFAULT_POLICY: requested.model, **requested.policies}
        parts: Mapping[str, OneEnv] = requested.env.parts or {"": requested.env}
        _check_keys(requested, ALLOWED[""] | ALLOWED.keys(), "")
        for name in ("rollout", "sampler", "cluster", "sandbox", "logging"):
            _check_keys(getattr(requested, name), ALLOWED[name], f"{name}.")
        for name, policy in policies.items():
            _check_keys(policy, ALLOWED["model"], _policy_prefix(name))
        for name, part in parts.items():
            self._check_env(part, _part_prefix(name))

        table = rewrite(requested.model_dump(), Recipe, self._resolve_reference)
        for name, policy in policies.items():
            section = table["model"] if name == DEFAULT_POLICY else table["policies"][name]
            section |= self._model_keys(name, policy, resources)
        for name, part in parts.items():
            section = table["env"]["parts"][name] if name else table["env"]
            if not (self.spec.client or self.spec.runs_code):
                section |= self._file_arguments(part, _part_prefix(name))
            if part.skills.retrieval != "bm25":
                embedding = self.find_model(part.skills.embedding, DEFAULT_POLICY)
                section["skills"]["embedding"] = embedding
            for key, model in part.reward_models.items():
                prefix = f"{_part_prefix(name)}reward_models.{key}."
                _check_keys(model, type(model).model_fields.keys() - {"revision", "device"}, prefix)
                # Another job's checkpoint is copied to a folder of this name.
                copy = f"reward-{derive_seed(prefix):x}"
                section["reward_models"][key]["name"] = self.find_model(model.name, copy)
                if not resources.gpus:
                    section["reward_models"][key]["device"] = "cpu"
        if self.spec.client:
            self._check_client(len(parts))
        if requested.sampler.backend == "vllm":
            table["sampler"]["venv"] = self.config.vllm_venv
        table["cluster"] |= self._cluster_keys(resources)
        if self.spec.workers:
            least = self.spec.workers[0]
            self._check_workers(least, resources.cpus)
            if self.config.ray:  # The cores that the job borrows are the cluster's.
                table["cluster"]["env_workers"] = least
            else:
                table["rollout"]["workers"] = least
        return validate(table, Recipe)

    def _resolve_reference(self, reference: Reference) -> Any:
        kind, key, value = reference.kind, reference.key, reference.value
        if kind is Refers.FILE:
            return self._file(value, key)
        if kind is Refers.MODEL:
            return value  # `recipe` looks up those that are used.
        if kind is Refers.IMAGE and key.startswith("sandbox."):
            return value  # `_check_keys` has let only the default through.
        if kind not in (Refers.CODE, Refers.ARGUMENT):
            raise HttpError(403, f"{key} may not be set in a job.")
        if key.startswith("env."):  # `_check_env` has passed it. Code could read any file anyway.
            return map_items(self._resolve, value) if self.spec.runs_code else value
        if key.startswith("algorithm.") and not user_code.is_code(value):
            return value
        return self._code(value, key)

    def _model_keys(self, policy: str, config: ModelConfig, resources: Resources) -> dict[str, Any]:
        """The keys of a policy that the service sets."""
        if config.script or config.past:
            return {}
        if config.base_url is None:
            keys = {"name": self.find_model(config.name, policy)}
            return keys if resources.gpus else keys | {"device": "cpu"}
        variable = self.config.key_variables.get(config.base_url.rstrip("/"))
        if variable is None:
            prefix = _policy_prefix(policy)
            raise HttpError(403, f"{prefix}base_url is not an endpoint that the admin allows.")
        return {"api_key_env": variable or None}

    def _check_env(self, config: OneEnv, prefix: str) -> None:
        arguments = config.model_extra or {}
        _check_keys(config, ALLOWED["env"] | arguments.keys(), prefix)
        if self.spec.client:
            has_more = arguments or config.reward_models or config.judges
            if config.name != ON_CLIENT or has_more or config.skills != SkillsConfig():
                raise InputError(f"For a client's environment, [env] is only name = {ON_CLIENT!r}.")
            return
        allowed = self.spec.runs_code or config.name in self.config.environments
        if is_address(config.name) or not allowed:
            raise HttpError(
                403,
                f"{prefix}name = {config.name!a:.200} may not run here. Play it on your own "
                "machine with `etude submit --here`, or use --upload if you may.",
            )
        if not self.spec.runs_code and (keys := sorted(ADDRESS_KEYS & arguments.keys())):
            raise HttpError(403, f"{prefix}{keys[0]} may not be set without --here or --upload.")

    def _file_arguments(self, config: OneEnv, prefix: str) -> dict[str, str]:
        """Checks an offered environment's arguments, and resolves those that it takes as paths."""
        arguments = dict(config.model_extra or {})
        model = registry.settings_of(registry.find(config.name))
        types = {str(field.alias): field.annotation for field in model.model_fields.values()}
        try:
            model.model_validate(arguments)
        except ValidationError as error:
            raise InputError(explain(error, types, prefix)) from None
        return {
            name: self._file(value, prefix + name)
            for name, value in arguments.items()
            if value is not None and _holds_path(types[name])
        }

    def _check_client(self, parts: int) -> None:
        if self._requested.algorithm.is_offline or self._requested.cluster.env_workers:
            raise InputError(
                "sft and cluster.env_workers need the environment on the service. Name one that it "
                "allows, or use --upload."
            )
        has_tasks = all(bundle.tasks_file(i, "train") in self.uploaded for i in range(parts))
        if not has_tasks or len(self.spec.client) != parts:
            raise InputError("Each part of a client's environment needs its description and tasks.")

    def _check_workers(self, least: int, cpus: float) -> None:
        if self.spec.client or self._requested.algorithm.is_offline:
            raise InputError(
                "--workers is for episodes that are played on the service, and not for sft or an "
                "environment on your machine."
            )
        if self._requested.cluster.env_workers:
            raise InputError("Give --workers or cluster.env_workers, not both.")
        if least > 4 * max(cpus, 1):
            raise InputError("The least of --workers may be at most 4 for each of the job's CPUs.")

    def _cluster_keys(self, resources: Resources) -> dict[str, Any]:
        cluster, cpus = self._requested.cluster, resources.cpus
        max_workers = 4 * max(cpus, 1)
        if cluster.address not in (None, LOCAL):
            raise HttpError(403, "cluster.address is the admin's to set. Leave it out.")
        if cluster.env_workers > max_workers:
            raise InputError("cluster.env_workers may be at most 4 for each of the job's CPUs.")
        address = self.config.ray or cluster.address
        if not address:
            return {}
        workers = cluster.learners + (0 if cluster.colocated else cluster.sampler_count)
        if workers > max_workers:
            raise InputError(f"{workers} learners and samplers need more than {cpus:g} CPUs.")
        return {"address": address, "cpus": int(cpus / workers * 100) / 100 or 0.01}


@dataclass
class ControlRecipeValidator(_Validator):
    """Validates a control job."""

    gpus_needed = 1

    def recipe(self, resources: Resources) -> ControlRecipe:
        limits.check_row(self.spec.recipe, "The recipe")
        requested = validate(self.spec.recipe, ControlRecipe)
        name = requested.env.name
        if self.spec.client:
            raise InputError("A control job's environment runs on the service, not on a client.")
        if self.spec.workers:
            raise InputError("A control job has no rollout workers. Leave out --workers.")
        if requested.logging.wandb or requested.device != "auto":
            raise HttpError(403, "logging.wandb and device may not be set in a job.")
        if not (self.spec.runs_code or name in self.config.control_environments):
            raise HttpError(403, f"env.name = {name!a:.200} may not run here without --upload.")
        table = rewrite(requested.model_dump(), ControlRecipe, self._resolve_reference)
        return validate(table | {"device": "auto" if resources.gpus else "cpu"}, ControlRecipe)

    def _resolve_reference(self, reference: Reference) -> Any:
        key, value = reference.key, reference.value
        if reference.kind is Refers.CODE:
            if key == "env.name" or value in BUILT_IN_NETWORKS:
                return self._resolve(value)
            return self._code(value, key)
        if self.spec.runs_code:
            return map_items(self._resolve, value)
        if key.endswith(".model"):  # MuJoCo's XML can include any other file.
            raise HttpError(403, f"{key} may not be set without --upload.")

        def number_or_file(item: Any) -> Any:
            """Any text could be a path, so it must name a file in the upload."""
            return item if isinstance(item, int | float | None) else self._file(item, key)

        return map_items(number_or_file, value)


def _policy_prefix(name: str) -> str:
    return "model." if name == DEFAULT_POLICY else f"policies.{name}."


def _part_prefix(name: str) -> str:
    return f"env.parts.{name}." if name else "env."


def _check_keys(settings: Settings, allowed: Collection[str], prefix: str) -> None:
    """Refuses any key that is not `allowed`, unless it has its default value."""
    for key, field in type(settings).model_fields.items():
        if key not in allowed and getattr(settings, key) != field.default:
            raise HttpError(403, f"{prefix}{key} may not be set in a job.{HINTS.get(key, '')}")


def _holds_path(annotation: Any) -> bool:
    return annotation is Path or any(map(_holds_path, get_args(annotation)))
