"""From a user's recipe to the one that runs. A key that is not listed here is refused."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import ValidationError

from etude.algorithms.config import AlgorithmConfig
from etude.core.errors import InputError
from etude.core.settings import Settings, explain
from etude.data import limits
from etude.engines.config import LOCAL
from etude.envs import registry
from etude.envs.config import OneEnv
from etude.envs.remote.wire import is_address
from etude.model.config import DEFAULT_POLICY, ModelConfig
from etude.runs.recipes import validate
from etude.service.config import ServiceConfig
from etude.service.errors import Refusal
from etude.service.jobs import bundle
from etude.service.planner import Size
from etude.service.schemas import ON_CLIENT, JobSpec
from etude.skills.config import SkillsConfig
from etude.rollout.config import RolloutConfig
from etude.system import user_code
from etude.training.config import Recipe

OPEN = ("curriculum", "optimizer", "learner", "eval", "checkpoint")
"""Tables that hold no path, code or address."""
ALLOWED = {
    "model": {"name", "frozen", "lora_rank", "lora_alpha", "lora_targets", "dtype", "base_url"}
    | {"chat_template", "chat_template_kwargs", "image_kwargs", "retries", "concurrency"}
    | {"compile", "script", "past", "pool_size", "pool_every"},
    "env": {"name", "parts", "weight", "system_prompt", "eval_fraction", "skills"},
    "sampler": {"backend", "cache_gb", "max_batch", "gpus"},
    "cluster": {"address", "placement", "learners", "samplers", "env_workers", "transfer"}
    | {"tensor_parallel", "context_parallel", "replicas", "learner_gpu", "sampler_gpu"},
    "sandbox": {"path", "seconds", "memory_mb", "processes", "disk_mb", "output_kb", "queue"},
    "logging": {"tensorboard"},
    "rollout": set(RolloutConfig.model_fields) - {"workers"},
    "algorithm": set(AlgorithmConfig.model_fields),
    "": {"steps", "seed", "deterministic", "policies", "roles", *OPEN},
}
HERE = "Play it on your own machine with `etude submit --here`, or use --upload if you may."


@dataclass
class Submission:
    """What any kind of job may name."""

    spec: JobSpec
    config: ServiceConfig
    uploaded: Collection[str]
    folder: Path
    """Where the upload will be unpacked."""

    def _file(self, name: Any, key: str) -> str:
        if not (isinstance(name, str) and bundle.is_inside(name) and name in self.uploaded):
            raise Refusal(403, f"{key} = {name!a:.200} is not a file in the job's upload.")
        return str(self.folder / name)

    def _code(self, name: str, key: str) -> str:
        if not self.spec.runs_code:
            raise Refusal(403, f"{key} names Python to import, which needs --upload.")
        return str(self._anchored(name))

    def _anchored(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._anchored, value))
        file = (user_code.split_name(value) or [value])[0] if isinstance(value, str) else ""
        return f"{self.folder}/{value}" if "/" in file and file in self.uploaded else value


@dataclass
class RecipeValidator(Submission):
    find_model: Callable[[str, str], str]
    """From a model's name and its policy's."""

    def __post_init__(self) -> None:
        limits.check_row(self.spec.recipe, "The recipe")
        self.asked = validate(self.spec.recipe, Recipe)

    @property
    def engines(self) -> int:
        """How many GPUs it would use."""
        recipe, cluster = self.asked, self.asked.cluster
        if not cluster.address:
            return recipe.sampler.gpus * bool(recipe.local_models)
        apart = not cluster.colocated and not recipe.algorithm.is_sft
        return cluster.learners + apart * cluster.sampler_count * recipe.sampler.gpus

    def recipe(self, size: Size) -> Recipe:
        asked, table = self.asked, self.asked.model_dump()
        _only(asked, ALLOWED[""] | ALLOWED.keys(), "")
        for name in ("rollout", "sampler", "cluster", "sandbox", "logging"):
            _only(getattr(asked, name), ALLOWED[name], f"{name}.")
        for name, policy in {DEFAULT_POLICY: asked.model, **asked.policies}.items():
            own = table["model"] if name == DEFAULT_POLICY else table["policies"][name]
            own |= self._model(name, policy)
            if policy.is_local and not (policy.past or size.gpus):
                own["device"] = "cpu"
        for key in ("advantage", "loss"):
            if user_code.is_code(name := table["algorithm"][key] or ""):
                table["algorithm"][key] = self._code(name, f"algorithm.{key}")
        parts: Mapping[str, OneEnv] = asked.env.parts or {"": asked.env}
        for name, part in parts.items():
            own = table["env"]["parts"][name] if name else table["env"]
            own |= self._env(part, where := f"env.parts.{name}." if name else "env.")
            own["skills"] |= self._skills(part.skills, where + "skills.")
        self._check_tasks(len(parts))
        if asked.sampler.backend == "vllm":
            table["sampler"]["venv"] = self.config.vllm_venv
        table["cluster"] |= self._cluster(size)
        return validate(table, Recipe)

    def _model(self, policy: str, config: ModelConfig) -> dict[str, Any]:
        where = "model." if policy == DEFAULT_POLICY else f"policies.{policy}."
        _only(config, ALLOWED["model"], where)
        if config.script or config.past:
            return {"script": config.script and self._code(config.script, where + "script")}
        if config.base_url is None:
            template = config.chat_template and self._file(
                config.chat_template, where + "chat_template"
            )
            return {"name": self.find_model(config.name, policy), "chat_template": template}
        if (variable := self.config.key_variables.get(config.base_url.rstrip("/"))) is None:
            raise Refusal(403, f"{where}base_url is not an endpoint that the admin allows.")
        return {"api_key_env": variable or None}

    def _env(self, config: OneEnv, where: str) -> dict[str, Any]:
        given, runs_code = dict(config.model_extra or {}), self.spec.runs_code
        _only(config, ALLOWED["env"] | given.keys(), where)
        if self.spec.client:
            if config.name != ON_CLIENT or given or config.skills != SkillsConfig():
                raise InputError(f"For a client's environment, [env] is only name = {ON_CLIENT!r}.")
            return {}
        if is_address(config.name) or not (runs_code or config.name in self.config.environments):
            raise Refusal(403, f"{where}name = {config.name!a:.200} may not run here. {HERE}")
        if runs_code:  # it could read any file anyway
            return {k: self._anchored(v) for k, v in (given | {"name": config.name}).items()}
        model = registry.settings_of(registry.find(config.name))
        fields = {str(field.alias): field.annotation for field in model.model_fields.values()}
        try:
            model.model_validate(given)
        except ValidationError as error:
            raise InputError(explain(error, fields, where)) from None
        paths = (key for key in given if given[key] is not None and _holds_path(fields[key]))
        return {key: self._file(given[key], where + key) for key in paths}

    def _skills(self, config: SkillsConfig, where: str) -> dict[str, Any]:
        own = {"library": config.library and self._file(config.library, where + "library")}
        if config.retrieval == "bm25":
            return own
        return own | {"embedding": self.find_model(config.embedding, DEFAULT_POLICY)}

    def _check_tasks(self, parts: int) -> None:
        spec = self.spec
        if spec.client and (self.asked.algorithm.is_sft or self.asked.cluster.env_workers):
            raise InputError(
                "sft and cluster.env_workers need the environment on the service. Name one that it "
                "allows, or use --upload."
            )
        has_tasks = all(bundle.tasks_file(i, "train") in self.uploaded for i in range(parts))
        if spec.client and not (has_tasks and len(spec.client) == parts):
            raise InputError("Each part of a client's environment needs its description and tasks.")

    def _cluster(self, size: Size) -> dict[str, Any]:
        cluster = self.asked.cluster
        if cluster.address not in (None, LOCAL):
            raise Refusal(403, "cluster.address is the admin's to set. Leave it out.")
        if cluster.env_workers > 4 * max(size.cpus, 1):
            raise InputError("cluster.env_workers may be at most 4 for each of the job's CPUs.")
        if not (address := self.config.ray or cluster.address):
            return {}
        workers = cluster.learners + (not cluster.colocated) * cluster.sampler_count
        if workers > 4 * max(size.cpus, 1):
            raise InputError(f"{workers} learners and samplers need more than {size.cpus:g} CPUs.")
        return {"address": address, "cpus": int(size.cpus / workers * 100) / 100 or 0.01}


def _only(settings: Settings, allowed: Collection[str], where: str) -> None:
    for key, field in type(settings).model_fields.items():
        if key not in allowed and getattr(settings, key) != field.default:
            mend = " Tasks go in the upload." if key in ("data", "eval_data", "columns") else ""
            raise Refusal(403, f"{where}{key} may not be set in a job.{mend}")


def _holds_path(annotation: Any) -> bool:
    return annotation is Path or any(map(_holds_path, get_args(annotation)))
