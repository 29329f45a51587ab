"""The adapter for any OpenEnv server, which is played in text or through its tools."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from etude.core.env import Env
from etude.core.errors import EtudeError, InputError
from etude.core.policy import ToolSchema, tool_schema
from etude.core.task import Message, Task
from etude.data.splits import EVAL_SPLITS
from etude.envs.remote import wire
from etude.envs.remote.client import ClientPool, EnvConnection, ServerError, ServerInfo
from etude.envs.remote.remote_env import served_env
from etude.envs.seeded import Count, Seeded
from etude.graders.code import fenced
from etude.rollout.live import LiveEpisode

TOOL_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
"""A server whose actions have one of these titles offers tools."""


def env_at(address: str, token_name: str) -> type[Env]:
    """Make the environment class for a server, which may be Etude's or anyone's."""
    server = ServerInfo.at(address, token_name)
    schema = server.fetch("schema")
    if not isinstance(schema, dict) or not isinstance(action := schema.get("action"), dict):
        raise InputError(f"{server.url} is not an OpenEnv server: it has no /schema.")
    if wire.EXTENSION in action:
        return served_env(server, action[wire.EXTENSION])
    about = server.fetch("metadata") or {}
    version = f"{about.get('name')} {about.get('version')}"
    attributes = {"server": server, "schema": action, "version": version, "__module__": __name__}
    return type("OpenEnv", (OpenEnv,), attributes)


class OpenEnv(Seeded):
    server: ClassVar[ServerInfo]
    schema: ClassVar[dict[str, Any]]
    requires = ()

    def __init__(
        self,
        token_env: str = wire.TOKEN_NAME,
        instruction: str = "",
        show: list[str] | None = None,
        invalid_reward: float = 0.0,
        train_tasks: Count = 1024,
        eval_tasks: Count = 128,
    ) -> None:
        super().__init__(train_tasks, eval_tasks)
        self.instruction, self.show, self.invalid_reward = instruction, show, invalid_reward
        fields = {k: v for k, v in self.schema.get("properties", {}).items() if k != "metadata"}
        main = self.schema.get("required") or list(fields)
        self.field = main[0] if len(main) == 1 else None
        self.is_text = self.field is not None and fields[self.field].get("type") == "string"
        self.shape = {k: v for k, v in self.schema.items() if k in ("required", "$defs")}
        self.shape["properties"] = fields

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        """The server's tasks, if it has OpenEnv's task API, and otherwise seeds."""
        name = next(iter(self.server.fetch("list_environments") or ()), None)
        listed = self.server.fetch(f"{name}/splits") if name else None
        splits = [entry["name"] for entry in listed or ()]
        if not splits:
            yield from super().tasks(split)
            return
        training = "train" if "train" in splits else splits[0]
        remote_split: str | None = training
        if split != "train":
            remote_split = next((s for s in EVAL_SPLITS if s in splits and s != training), None)
        if not remote_split:
            return
        count = self.server.fetch(f"{name}/num_tasks", {"split": remote_split})["num_tasks"]
        for i, row in zip(range(count), super().tasks(split), strict=False):
            yield row | {"split": remote_split, "index": i}

    async def play(self, task: Task, episode: LiveEpisode) -> float | None:
        reset = {key: value for key, value in task.row.items() if key != "id"}
        reset |= {k: int(reset[k]) for k in ("seed", "index") if isinstance(reset.get(k), str)}
        opening = ClientPool.episode(self.server, self, reset, not episode.ctx.lockstep)
        async with opening as (connection, answer):
            tools = await self._tools(connection)
            messages = self._opening(task, answer, tools)
            valid = []
            was_rewarded = False
            while not answer.get("done"):
                exchange = await episode.exchange(episode.record.role, messages, tools)
                reply_message = exchange.messages[-1]
                messages = [*messages, reply_message]
                if tools and not exchange.reply.calls:
                    break
                for action, frame in self._actions(reply_message, exchange.reply.calls):
                    answer, understood = await self._step(connection, action)
                    valid.append(understood)
                    episode.metrics["valid_actions"] = sum(valid) / len(valid)
                    episode.add_reward(answer.get("reward") or 0.0)
                    was_rewarded |= understood and answer.get("reward") is not None
                    content = self._text(answer) if understood else answer["error"]
                    messages.append(frame | {"content": content})
                    if answer.get("done"):
                        break
        return None if answer.get("done") and not was_rewarded else 0.0

    async def _tools(self, connection: EnvConnection) -> list[ToolSchema]:
        if self.schema.get("title") not in TOOL_ACTIONS:
            return []
        answer = await connection.exchange("step", {"type": "list_tools"})
        listed = answer["observation"].get("tools")
        if not listed:
            raise EtudeError(f"{self.server.url} takes only tool calls, and lists no tools")
        return [tool_schema(t["name"], t["description"], t["input_schema"]) for t in listed]

    def _opening(
        self, task: Task, answer: Mapping[str, Any], tools: list[ToolSchema]
    ) -> list[Message]:
        parts = [self.instruction, task.prompt, self._text(answer)]
        if not tools and not self.is_text:
            parts.append(
                f"Reply with a JSON object that fits this schema: {json.dumps(self.shape)}"
            )
        text = "\n\n".join(part for part in parts if part and isinstance(part, str))
        messages = task.messages if isinstance(task.prompt, list) else []
        if text or not messages:
            messages.append({"role": "user", "content": text or "Begin."})
        return messages

    def _actions(self, reply_message: Message, calls: Any) -> Iterator[tuple[Any, Message]]:
        """Each action, or why it cannot be read, with the frame of the message that answers it."""
        for call, written in zip(calls, reply_message.get("tool_calls", ()), strict=True):
            action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
            yield (
                call.error or action,
                {"role": "tool", "name": call.name, "tool_call_id": written["id"]},
            )
        if not calls:
            yield self._read(reply_message["content"]), {"role": "user"}

    def _read(self, reply: str) -> dict[str, Any] | str:
        """Parse a reply as an action, or return the reason why it is none."""
        if self.field and self.is_text:
            return {self.field: reply.strip()}
        try:
            value = json.loads([reply, *(block.code for block in fenced(reply))][-1])
        except (ValueError, RecursionError):
            return "the reply is not JSON"
        if isinstance(value, dict):
            return value
        return {self.field: value} if self.field else "the reply is not a JSON object"

    async def _step(
        self, connection: EnvConnection, action: dict[str, Any] | str
    ) -> tuple[dict[str, Any], bool]:
        """Send an action. Returns the answer, and whether the action was valid.

        An invalid action is the model's mistake, so its episode goes on.
        """
        if isinstance(action, dict):
            try:
                return await connection.exchange("step", action), True
            except ServerError as error:
                if error.code != wire.INVALID:
                    raise
                problems = (
                    f"{'.'.join(map(str, e['loc']))}: {e['msg']}"
                    for e in error.data.get("errors", ())
                )
                action = "; ".join(problems) or "the action does not fit its schema"
        return {"error": f"Error: {action}", "reward": self.invalid_reward}, False

    def _text(self, answer: Mapping[str, Any]) -> str:
        observation = answer.get("observation") or {}
        if "tool_name" in observation:
            return _tool_result(observation)
        names = self.show or [name for name in observation if name != "metadata"]
        if missing := set(names) - set(observation):
            raise InputError(
                f"env.show: an observation has no {min(missing)!r}. "
                f"It has: {', '.join(observation)}."
            )
        if len(names) == 1 and isinstance(observation[names[0]], str):
            return str(observation[names[0]])
        shown = {name: observation[name] for name in names}
        return json.dumps(shown, ensure_ascii=False) if shown else ""


def _tool_result(observation: Mapping[str, Any]) -> str:
    if error := observation.get("error"):
        return f"Error: {error['message']}"
    result = observation.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(block.get("text", "") for block in result["content"])
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
