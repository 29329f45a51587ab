"""The supervisor's side of its channel. A request is marshalled; a reply is a list of bytes."""

from __future__ import annotations

import os


def read_frame(descriptor: int) -> bytes | None:
    """The next frame, or None once the other side has gone."""
    head = _read(descriptor, 8)
    return head and _read(descriptor, int.from_bytes(head, "big"))


def frame(data: bytes) -> bytes:
    return len(data).to_bytes(8, "big") + data


def send(descriptor: int, fields: list[bytes]) -> None:
    write_all(descriptor, frame(b"".join(map(frame, fields))))


def write_all(descriptor: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def _read(descriptor: int, size: int) -> bytes | None:
    parts = []
    while size:
        parts.append(os.read(descriptor, min(size, 1 << 20)))
        if not parts[-1]:
            return None
        size -= len(parts[-1])
    return b"".join(parts)
