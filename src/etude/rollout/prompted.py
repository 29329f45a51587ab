"""Tools for a template that knows none: offered in the system prompt, and answered as the user."""

import json
from collections.abc import Sequence

from etude.core.policy import ToolSchema
from etude.core.task import Message

OFFER = """You can use these tools:
{tools}

To use one, write:
<tool_call>{{"name": "TOOL", "arguments": {{"PARAMETER": VALUE}}}}</tool_call>
Its result will come back inside <tool_response> tags."""


def with_prompted_tools(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> list[Message]:
    """The same conversation in plain system, user and assistant text."""
    plain: list[Message] = []
    for i, message in enumerate(messages):
        text = message["content"]
        if message["role"] == "tool":
            text = f"<tool_response>{text}</tool_response>"
            if i and messages[i - 1]["role"] == "tool":
                text = plain.pop()["content"] + "\n" + text
            message = {"role": "user"}
        for call in message.get("tool_calls", ()):
            written = json.dumps(call["function"], ensure_ascii=False)
            text += ("\n" if text else "") + f"<tool_call>{written}</tool_call>"
        plain.append({k: v for k, v in message.items() if k != "tool_calls"} | {"content": text})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        before = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": before + OFFER.format(tools=listed)})
    return plain
