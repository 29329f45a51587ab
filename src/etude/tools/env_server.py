"""`etude env serve`: a recipe's environment, for trainers elsewhere."""

import asyncio
import re
import ssl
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
from etude.system.http import BACKLOG, address_of, listen
from etude.system.watchdog import watching
from etude.training.checks import check_playing
from etude.training.config import Recipe
from etude.training.replay import modelless_stage
from etude.training.resources import RunResources
from etude.training.resume import resolved

MAX_TURNS = 1000


@dataclass(frozen=True)
class HostedEnv:
    host: str
    port: int
    token: str | None
    max_episodes: int
    idle_seconds: float
    message_mb: int
    tls_cert: Path | None = None
    tls_key: Path | None = None


def serve_env(recipe: Recipe, hosting: HostedEnv, announce: Callable[[str, EnvPart], None]) -> None:
    trainers = {"max_turns": MAX_TURNS, "on_truncation": "keep"}  # a trainer applies its own
    recipe = recipe.changed(rollout=trainers)
    part = _part(recipe)
    check_playing(recipe, Workload([part]), casts=False)
    shared = RunResources(recipe)
    own = {k: shared.policies[v] for k, v in recipe.roles.items() if v in shared.policies}
    for role in recipe.roles.keys() - (own.keys() - set(part.env.cls.roles)):
        raise InputError(
            f"roles.{role}: a server casts only roles that are asked, and only to endpoints. "
            "Cast it in the trainer's recipe."
        )
    server = EnvServer(
        Path(recipe.env.name).name,
        _version(recipe, part),
        modelless_stage(recipe, shared, part, lambda role: (role, own[role])),
        own,
        part.env.declared("asks"),
        {"train": part.train, "eval": part.eval},
        hosting.token,
        hosting.max_episodes,
        hosting.idle_seconds,
        sorted(env_columns(part.env).reads),
    )
    config = uvicorn.Config(
        server.app(),
        log_config=None,
        access_log=False,
        lifespan="off",
        backlog=BACKLOG,
        ws="websockets-sansio",
        ws_max_size=hosting.message_mb << 20,
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # a busy trainer is slow to answer, and expiry finds a dead one
        timeout_graceful_shutdown=5,
        ssl_certfile=hosting.tls_cert,
        ssl_keyfile=hosting.tls_key,
    )
    try:
        config.load()
    except (OSError, ssl.SSLError) as error:
        raise InputError(f"The certificate or its key cannot be read ({error}).") from error

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: object = None) -> None:
            await super().shutdown([listener])
            await shared.close()

    with listen(hosting.host, hosting.port) as listener:
        announce(f"{'wss' if hosting.tls_cert else 'ws'}://{address_of(listener)}", part)
        with watching(recipe.rollout.timeout), asyncio.Runner(loop_factory=EpisodeLoop) as runner:
            runner.run(Server(config).serve([listener]))


def _version(recipe: Recipe, part: EnvPart) -> str:
    """It covers all that decides a reward here."""
    settings = fixed_settings(resolved(recipe, Workload([part])))
    own = [
        (k, v)
        for k, v in settings.items()
        if re.match(r"(env|policies|roles|sandbox)\.(?!name)", k)
    ]
    tasks = fingerprint([*part.train, *part.eval])
    return f"{part.env.version}, settings {derive_seed(repr(own)) >> 31:08x}, tasks {tasks[:8]}"


def _part(recipe: Recipe) -> EnvPart:
    """With no tasks of its own, it plays those that clients send."""
    if recipe.env.parts:
        raise InputError("A server has one environment. Serve each part, and mix their addresses.")
    if recipe.env.data is None and (env := load_environment(recipe.env)).cls.tasks is Env.tasks:
        return EnvPart(None, env, [], [], system_prompt=recipe.env.system_prompt)
    return load_workload(recipe.env, whole=True).parts[0]
