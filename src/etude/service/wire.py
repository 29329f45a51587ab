"""Tasks and episodes as JSON, between a client and its job. Images and bytes go inline."""

import base64
import dataclasses
import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from pydantic import ConfigDict, TypeAdapter

from etude.core.engines import SamplingParams
from etude.core.episode import Episode
from etude.core.errors import InputError
from etude.core.images import Image
from etude.core.settings import Settings
from etude.core.task import Task, is_picture
from etude.data.cells import find
from etude.data.messages import as_messages
from etude.data.tool_schemas import as_tools

IMAGE = "etude:image"
BYTES = "etude:bytes"
MAX_MESSAGE_BYTES = 64 << 20
SAMPLING_PARAMS = TypeAdapter(SamplingParams)
EPISODE_TYPES = TypeAdapter(list[Episode], config=ConfigDict(revalidate_instances="always"))


def dumps(value: Any, with_bytes: bool = True) -> bytes:
    """Encodes a value. The bytes of a task's image go once, and are null in the task's row."""
    images = value.images if isinstance(value, Task) else ()

    def encode(inner: Any) -> Any:
        if not isinstance(inner, bytes):
            return _to_json(inner)
        if not with_bytes or any(inner == image.data() for image in images):
            return None
        return {BYTES: base64.b64encode(inner).decode()}

    return json.dumps(value, default=encode, skipkeys=True, separators=(",", ":")).encode()


def loads(data: bytes | str) -> Any:
    return json.loads(data, object_hook=_from_json)


def check_messages(messages: Iterable[Any]) -> None:
    """Raises ValueError unless every message has only text and inline images, so names no file."""
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("content"), str):
            raise ValueError("a message's content must be text")
        if not all(isinstance(image, Image) for image in message.get("images", ())):
            raise ValueError("a message's images must be inline")


def read_episodes(records: Any) -> list[Episode]:
    """Decode a peer's episodes and check the type of each field. Raises ValueError."""
    try:
        return EPISODE_TYPES.validate_python(list(map(Episode.from_record, records)))
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"an episode is malformed ({error!r})") from error


def read_task(line: bytes, where: str) -> Task:
    """Decodes and checks one task of an upload."""
    try:
        fields = loads(line)
        task = Task(**fields)
        _check_conversation(task.history)
        check_messages([{"content": "", "images": task.images}])
        if not (isinstance(task.id, int | str) and isinstance(task.row, dict)):
            raise ValueError("its id must be text or a number, and its row an object")
        if not isinstance(task.prompt, str | None):
            _check_conversation(task.prompt)
        tools = as_tools(task.tools)
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{where} is not a task: {error}.") from error
    if "tools" not in fields:  # an upload need not list them apart from its row
        with suppress(ValueError):
            tools = as_tools(find(task.row, ["tools"]) or [])
    return dataclasses.replace(task, images=tuple(task.images), tools=tools)


def _check_conversation(messages: Any) -> None:
    as_messages(messages, None)
    check_messages(messages)


def _to_json(value: Any) -> Any:
    if isinstance(value, Episode):
        return value.record(inline=True)
    if is_picture(value):
        image = value if isinstance(value, Image) else Image(value)
        return {IMAGE: base64.b64encode(image.data()).decode()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Settings):
        return value.model_dump(exclude_defaults=True)  # a client need only know the keys in use
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _from_json(table: dict[str, Any]) -> Any:
    if table.keys() == {BYTES}:
        return base64.b64decode(table[BYTES])
    return Image(base64.b64decode(table[IMAGE])) if table.keys() == {IMAGE} else table
