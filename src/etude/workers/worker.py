"""A rollout worker: the environments, sandboxes and chat templates of a run, in another process.

A local process, a Ray actor and a client of the service each hold one, and call it on their event
loop. It keeps nothing between episodes, so one that dies is simply replaced.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle

from etude.chat.template import ChatTemplate
from etude.core.episode import Episode
from etude.core.policy import ChatPolicy
from etude.envs.config import OneEnv
from etude.envs.private import task_files
from etude.envs.registry import Definition, load_environment
from etude.envs.workload import EnvPart
from etude.model.config import DEFAULT_POLICY
from etude.rollout.context import RolloutContext
from etude.rollout.groups import run_here
from etude.rollout.policies.model import ModelPolicy
from etude.rollout.remote import Call, EpisodeRequest, PolicyClient, SamplerClient
from etude.rollout.resources import SharedResources
from etude.sandbox.config import SandboxConfig
from etude.sandbox.pool import Sandboxes, require_isolation
from etude.system.files import to_json
from etude.system.pickled_code import PickledCode

Envs = Mapping[str | None, tuple[OneEnv, Definition | None]]
"""Each part's settings, and the object that defines it if a name does not."""


@dataclass
class RolloutWorker:
    parts: Mapping[str | None, EnvPart]
    roles: Mapping[str, str]
    """The recipe's `[roles]`, for those that an environment only asks: no request casts them."""
    sandboxes: Sandboxes
    lockstep: bool
    templates: Mapping[str, tuple[ChatTemplate, int]] = field(default_factory=dict)
    """The template and context limit of each policy whose prompts are rendered here."""

    def __post_init__(self) -> None:
        self._resources = SharedResources()
        self._reported_adapted: set[str] = set()

    async def play(self, call: Call, request: EpisodeRequest) -> list[Episode]:
        """Play or score what `request` asks for. `call` reaches the trainer's `PolicyServer`."""

        def policy_for_role(role: str) -> tuple[str, ChatPolicy]:
            name = request.cast.get(role) or self.roles.get(role, DEFAULT_POLICY)
            if name not in self.templates:
                return name, PolicyClient(call, request.number, role)
            template, max_context = self.templates[name]
            sampler = SamplerClient(call, request.number, role)
            return name, ModelPolicy(template, sampler, max_context, not request.evaluates)

        part = self.parts[request.part]
        ctx = RolloutContext(
            part.env.make,
            part.env.cls,
            policy_for_role,
            request.config,
            request.sampling,
            part.system_prompt,
            part.name,
            self.sandboxes,
            self._resources,
            self.lockstep,
            evaluates=request.evaluates,
        )
        episodes = await run_here(ctx, request.task, request.seed, request.group)
        # A checkpoint's template must cover every conversation that was trained on.
        for name, (template, _) in self.templates.items():
            if template.adapted and name not in self._reported_adapted:
                await call("template_adapted", name)
                self._reported_adapted.add(name)
        return episodes

    async def play_for_pickling(self, call: Call, request: EpisodeRequest) -> list[Episode]:
        """`play`, with any `info` that cannot be pickled turned into its JSON."""
        episodes = await self.play(call, request)
        for episode in episodes:
            for turn in episode.turns:
                try:
                    if turn.info:
                        cloudpickle.loads(cloudpickle.dumps(turn.info))
                except Exception:  # it would take a whole batch of messages with it
                    turn.info = json.loads(to_json(turn.info))
        return episodes

    async def close(self) -> None:
        await self._resources.close()
        await self.sandboxes.close()


@dataclass(frozen=True)
class WorkerSpec:
    """What is sent to another process, for it to build a `RolloutWorker`."""

    pickled_envs: PickledCode
    """`Envs`, with the user's modules that they come from."""
    roles: Mapping[str, str]
    sandbox: SandboxConfig
    private: Sequence[Path]
    """What sandboxes must not see, beside the task files."""
    lockstep: bool
    timeout: float
    templates: Mapping[str, tuple[ChatTemplate, int]]

    def build(self, envs: Envs) -> RolloutWorker:
        """`envs` are `pickled_envs`, once the files that they name are on this machine."""
        parts = {}
        for name, (config, definition) in envs.items():
            env = load_environment(config, definition)
            if env.declared("needs_sandbox"):
                require_isolation(self.sandbox)
            parts[name] = EnvPart(name, env, [], [], system_prompt=config.system_prompt)
        private = [*self.private, *task_files([config for config, _ in envs.values()])]
        sandboxes = Sandboxes(private, **dict(self.sandbox))
        return RolloutWorker(parts, self.roles, sandboxes, self.lockstep, self.templates)
