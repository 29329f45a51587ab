"""The videos of a control run's evaluations."""

import base64

from etude.dashboard.registry import Missing, RunLocation
from etude.runs.folder import VIDEOS, RunFolder


def steps(location: RunLocation) -> list[int]:
    return list(RunFolder(location.path).videos()) if location.find(VIDEOS) else []


def source(location: RunLocation, step: int) -> str:
    """A video as a data URL, which a page can only show as a picture."""
    name = str(RunFolder(location.path).video_file(step).relative_to(location.path))
    data = location.read(name, 1 << 26)
    if (data[:4], data[8:12]) != (b"RIFF", b"WEBP"):
        raise Missing(f"{name} is damaged.")
    return f"data:image/webp;base64,{base64.b64encode(data).decode()}"
