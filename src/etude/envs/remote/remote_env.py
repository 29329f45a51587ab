"""The client's side of `etude env serve`. Episodes run on the server, and policies run here."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from etude.core.env import Env, Step
from etude.core.episode import Episode
from etude.core.formats import OutputFormat
from etude.core.policy import ContextFull
from etude.core.task import Task
from etude.data.messages import from_outside
from etude.envs.remote import wire
from etude.envs.remote.client import ClientPool, EnvConnection, ServerInfo
from etude.rollout.live import LiveEpisode
from etude.rollout.recorder import as_metrics, as_reward


class RemoteEnv(Env):
    """The base of the classes that `served_env` makes."""

    server: ClassVar[ServerInfo]
    about: ClassVar[Mapping[str, Any]]

    def __init__(self, token_env: str = wire.TOKEN_NAME) -> None:
        pass

    def tasks(self, split: str) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = self.server.fetch("env/tasks", {"split": split})["tasks"]
        if split == "train" and not rows:
            raise ValueError(f"{self.server.url} serves no tasks. Name a task file in env.data")
        return rows

    async def play(self, task: Task, episode: LiveEpisode) -> Step:
        reset = self._reset(task) | {"episode_id": str(episode.seed)}
        async with ClientPool.episode(self.server, self, reset, not episode.ctx.lockstep) as opened:
            outcome = await self._answer_until_done(*opened, episode)
        record = episode.record
        record.rewards = {role: as_reward(outcome["rewards"][role]) for role in record.rewards}
        record.unjudged = bool(outcome.get("unjudged"))
        if len(outcome["turns"]) == len(record.turns):
            for turn, remote in zip(record.turns, outcome["turns"], strict=True):
                turn.reward = as_reward(remote["reward"]) or 0.0
                turn.info = dict(remote["info"])
                turn.tool_errors = int(remote["tool_errors"])
        for role, messages in outcome["endings"].items():
            record.conversations[role] += from_outside(messages)
        return Step(metrics=outcome["metrics"], truncated=bool(outcome["truncated"]))

    def _reset(self, task: Task) -> dict[str, Any]:
        served = task.row.get(wire.EXTENSION)
        return {"version": self.version} | (served or {"task": wire.task_fields(task)})

    async def _answer_until_done(
        self, connection: EnvConnection, answer: dict[str, Any], episode: LiveEpisode | None
    ) -> Any:
        while not answer["done"]:
            acting = self._act(answer["observation"], episode)
            action = await connection.keep_alive(acting, self.about["idle_seconds"] / 3)
            answer = await connection.exchange("step", action)
        return answer["metadata"]

    async def _act(
        self, observation: Mapping[str, Any], episode: LiveEpisode | None
    ) -> dict[str, Any]:
        role, messages = observation["role"], from_outside(observation["messages"])
        if "asked" in observation or episode is None:
            return {"message": await self.ask(role, messages, **observation["asked"])}
        held_to = OutputFormat.of(choice=observation.get("choice"))
        settings = {"format": held_to} if held_to else None
        try:
            exchange = await episode.exchange(
                role, messages, observation["tools"], observation["stop"], settings=settings
            )
        except ContextFull as error:
            if not episode.record.turns:
                raise
            return {"message": "", "give_up": str(error)}
        return wire.reply_fields(exchange.reply)


class RemoteGroupEnv(RemoteEnv):
    """A remote environment that has `score_group`."""

    async def score_group(self, episodes: Sequence[Episode], task: Task) -> list[Any]:
        reset = self._reset(task) | {"group": [e.record(inline=True) for e in episodes]}
        reset |= {"episode_id": str(self._scoring.seed), "evaluates": self._scoring.evaluates}
        async with ClientPool.episode(self.server, self, reset) as opened:
            scored = (await self._answer_until_done(*opened, None))["group"]
        for episode, remote in zip(episodes, scored, strict=True):
            episode.metrics |= as_metrics(remote["metrics"])
            if remote.get("error"):
                episode.unscore(str(remote["error"]))
        return [remote["rewards"] for remote in scored]


def served_env(server: ServerInfo, about: Mapping[str, Any]) -> type[Env]:
    """Make the class for one Etude server, with the declarations that the server has sent."""
    declared = {name: about[name] for name in ("roles", "asks", "column_names", "version")}
    declared["reads"] = about.get("reads", ["*"])
    base = RemoteGroupEnv if about["scores_groups"] else RemoteEnv
    declared |= {"server": server, "about": about, "__module__": __name__}
    return type("Served", (base,), declared)
