"""Anyone's OpenEnv server, played in text or through its tools."""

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
from etude.graders.fences import fenced
from etude.rollout.live import LiveEpisode

TOOL_ACTIONS = ("Action", "CallToolAction", "ListToolsAction")
"""A server whose actions have one of these titles offers tools."""


def env_at(address: str, token_name: str) -> type[Env]:
    server = ServerInfo.at(address, token_name)
    schema = server.fetch("schema")
    if not isinstance(schema, dict) or not isinstance(action := schema.get("action"), dict):
        raise InputError(f"{server.url} is not an OpenEnv server: it has no /schema.")
    if wire.OURS in action:
        return served_env(server, action[wire.OURS])
    about = server.fetch("metadata") or {}
    version = f"{about.get('name')} {about.get('version')}"
    return type(
        "OpenEnv",
        (OpenEnv,),
        {"server": server, "schema": action, "version": version, "__module__": __name__},
    )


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
        self.shape = {k: v for k, v in self.schema.items() if k in ("required", "$defs")} | {
            "properties": fields
        }

    def tasks(self, split: str) -> Iterator[dict[str, Any]]:
        """The server's own, if it has OpenEnv's task API, and otherwise seeds."""
        name = next(iter(self.server.fetch("list_environments") or ()), None)
        splits = [found["name"] for found in (name and self.server.fetch(f"{name}/splits")) or ()]
        if not splits:
            yield from super().tasks(split)
            return
        training = "train" if "train" in splits else splits[0]
        theirs = (
            training
            if split == "train"
            else next((s for s in EVAL_SPLITS if s in splits and s != training), None)
        )
        count = (
            self.server.fetch(f"{name}/num_tasks", {"split": theirs})["num_tasks"] if theirs else 0
        )
        for i, row in zip(range(count), super().tasks(split), strict=False):
            yield row | {"split": theirs, "index": i}

    async def play(self, task: Task, episode: LiveEpisode) -> float | None:
        reset = {key: value for key, value in task.row.items() if key != "id"}
        reset |= {k: int(reset[k]) for k in ("seed", "index") if isinstance(reset.get(k), str)}
        async with ClientPool.episode(self.server, self, reset, not episode.ctx.lockstep) as (
            connection,
            answer,
        ):
            tools = await self._tools(connection)
            messages, valid = self._opening(task, answer, tools), []
            paid = False
            while not answer.get("done"):
                exchange = await episode.exchange(episode.record.role, messages, tools)
                messages = [*messages, said := exchange.messages[-1]]
                if tools and not exchange.reply.calls:
                    break
                for action, frame in self._actions(said, exchange.reply.calls):
                    answer, understood = await self._step(connection, action)
                    valid.append(understood)
                    episode.metrics["valid_actions"] = sum(valid) / len(valid)
                    episode.add_reward(answer.get("reward") or 0.0)
                    paid |= understood and answer.get("reward") is not None
                    messages.append(
                        frame | {"content": self._text(answer) if understood else answer["error"]}
                    )
                    if answer.get("done"):
                        break
        return None if answer.get("done") and not paid else 0.0

    async def _tools(self, connection: EnvConnection) -> list[ToolSchema]:
        if self.schema.get("title") not in TOOL_ACTIONS:
            return []
        listed = (await connection.exchange("step", {"type": "list_tools"}))["observation"].get(
            "tools"
        )
        if not listed:
            raise EtudeError(f"{self.server.url} takes only tool calls, and lists no tools")
        return [tool_schema(t["name"], t["description"], t["input_schema"]) for t in listed]

    def _opening(
        self, task: Task, answer: Mapping[str, Any], tools: list[ToolSchema]
    ) -> list[Message]:
        how = f"Reply with a JSON object that fits this schema: {json.dumps(self.shape)}"
        parts = [
            self.instruction,
            task.prompt,
            self._text(answer),
            not (tools or self.is_text) and how,
        ]
        text = "\n\n".join(part for part in parts if part and isinstance(part, str))
        before = task.messages if isinstance(task.prompt, list) else []
        return before + [{"role": "user", "content": text or "Begin."}] * bool(text or not before)

    def _actions(self, said: Message, calls: Any) -> Iterator[tuple[Any, Message]]:
        """Each action, or why it cannot be read, with the frame of the message that answers it."""
        for call, written in zip(calls, said.get("tool_calls", ()), strict=True):
            action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
            yield (
                call.error or action,
                {"role": "tool", "name": call.name, "tool_call_id": written["id"]},
            )
        if not calls:
            yield self._read(said["content"]), {"role": "user"}

    def _read(self, reply: str) -> dict[str, Any] | str:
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
        """An action that does not fit is the model's mistake, so its episode goes on."""
        if isinstance(action, dict):
            try:
                return await connection.exchange("step", action), True
            except ServerError as error:
                if error.code != wire.INVALID:
                    raise
                faults = (
                    f"{'.'.join(map(str, e['loc']))}: {e['msg']}"
                    for e in error.data.get("errors", ())
                )
                action = "; ".join(faults) or "the action does not fit its schema"
        return {"error": f"Error: {action}", "reward": self.invalid_reward}, False

    def _text(self, answer: Mapping[str, Any]) -> str:
        seen = answer.get("observation") or {}
        if "tool_name" in seen:
            return _tool_result(seen)
        names = self.show or [name for name in seen if name != "metadata"]
        for name in set(names) - set(seen):
            raise InputError(
                f"env.show: an observation has no {name!r}. It has: {', '.join(seen)}."
            )
        if len(names) == 1 and isinstance(seen[names[0]], str):
            return str(seen[names[0]])
        return json.dumps({name: seen[name] for name in names}, ensure_ascii=False) if names else ""


def _tool_result(seen: Mapping[str, Any]) -> str:
    if error := seen.get("error"):
        return f"Error: {error['message']}"
    result = seen.get("result")
    if isinstance(result, dict) and isinstance(result.get("content"), list):
        return "\n".join(block.get("text", "") for block in result["content"])
    return result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
