"""`etude env serve`: a recipe's environment, for trainers elsewhere."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import uvicorn

from etude.core.env import Env
from etude.core.errors import InputError
from etude.core.seeds import derive_seed
from etude.data.tasks import fingerprint
from etude.envs.reads import env_columns
from etude.envs.registry import load_environment
from etude.envs.remote.server import EnvServer
from etude.envs.workload import EnvPart, Workload, load_workload
from etude.rollout.event_loop import EpisodeLoop
from etude.runs.recipes import fixed_settings
from etude.system.http import address_of, listen, server_config
from etude.system.watchdog import watching
from etude.training.checks import check_playing
from etude.training.config import Recipe
from etude.training.replay import context_without_model
from etude.training.resources import RunResources
from etude.training.resume import resolved

MAX_TURNS = 1000


@dataclass(frozen=True)
class HostedEnv:
    """The network options of `etude env serve`."""

    host: str
    port: int
    token: str | None
    max_episodes: int
    idle_seconds: float
    message_mb: int
    tls_cert: Path | None = None
    tls_key: Path | None = None


def serve_env(recipe: Recipe, hosting: HostedEnv, announce: Callable[[str, EnvPart], None]) -> None:
    limits = {"max_turns": MAX_TURNS, "on_truncation": "keep"}  # a trainer applies its own
    recipe = recipe.changed(rollout=limits)
    part = _part(recipe)
    check_playing(recipe, Workload([part]), needs_policies=False)
    resources = RunResources(recipe)
    local_policies = {
        k: resources.policies[v] for k, v in recipe.roles.items() if v in resources.policies
    }
    if misplaced := recipe.roles.keys() - (local_policies.keys() - set(part.env.cls.roles)):
        raise InputError(
            f"roles.{min(misplaced)}: a server has policies only for roles that are asked, and "
            "only endpoints. Set it in the trainer's recipe."
        )
    server = EnvServer(
        Path(recipe.env.name).name,
        _version(recipe, part),
        context_without_model(recipe, resources, part, lambda role: (role, local_policies[role])),
        local_policies,
        part.env.declared("asks"),
        {"train": part.train, "eval": part.eval},
        hosting.token,
        hosting.max_episodes,
        hosting.idle_seconds,
        sorted(env_columns(part.env).reads),
    )
    config = server_config(
        server.app(),
        ws="websockets-sansio",
        ws_max_size=hosting.message_mb << 20,
        ws_ping_interval=None,  # a busy trainer is slow to answer, and expiry finds a dead one
        timeout_graceful_shutdown=5,
        ssl_certfile=hosting.tls_cert,
        ssl_keyfile=hosting.tls_key,
    )

    class ClosingServer(uvicorn.Server):
        async def shutdown(self, sockets: object = None) -> None:
            await super().shutdown([listener])
            await resources.close()

    with listen(hosting.host, hosting.port) as listener:
        announce(f"{'wss' if hosting.tls_cert else 'ws'}://{address_of(listener)}", part)
        with watching(recipe.rollout.timeout), asyncio.Runner(loop_factory=EpisodeLoop) as runner:
            runner.run(ClosingServer(config).serve([listener]))


def _version(recipe: Recipe, part: EnvPart) -> str:
    """A version that covers everything on the server that decides a reward."""
    settings = fixed_settings(resolved(recipe, Workload([part])))
    reward_settings = [
        (k, v)
        for k, v in settings.items()
        if re.match(r"(env|policies|roles|sandbox)\.(?!name)", k)
    ]
    digest = derive_seed(repr(reward_settings)) >> 31
    tasks = fingerprint([*part.train, *part.eval])
    return f"{part.env.version}, settings {digest:08x}, tasks {tasks[:8]}"


def _part(recipe: Recipe) -> EnvPart:
    """Load the environment. One with no tasks of its own plays those that clients send."""
    if recipe.env.parts:
        raise InputError("A server has one environment. Serve each part, and mix their addresses.")
    if recipe.env.data is None:
        env = load_environment(recipe.env)
        if env.cls.tasks is Env.tasks:
            return EnvPart(None, env, [], [], system_prompt=recipe.env.system_prompt)
    return load_workload(recipe.env, whole=True).parts[0]
