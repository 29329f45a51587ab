"""The bodies of Etude's own routes, for the server and its client."""

from typing import Annotated, Any, Literal

from pydantic import Field

from etude.core.settings import Settings

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.@-]*$", max_length=64)]
Label = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f-\x9f]*$", max_length=200)]
Amount = Annotated[float, Field(gt=0, le=1e6)]
Count = Annotated[int, Field(ge=0, le=1_000_000)]
Priority = Annotated[int, Field(ge=-100, le=100)]
Kind = Literal["train", "eval", "infer", "control"]
STEPPED = ("train", "control")
State = Literal["queued", "running", "paused", "finished", "failed", "cancelled"]
ENDED = ("finished", "failed", "cancelled")
DETACHED = "No client is playing its episodes. `etude attach JOB` carries on."
ALONE = "It waits for its client."
NEW = "It is about to be considered."
REPLACED = 4000
"""Closes a lease that another client has taken."""
ON_CLIENT = "client"
"""`env.name` in the recipe of a job whose episodes a client plays."""


class ClientEnv(Settings):
    """What the service must know of an environment that it never loads."""

    roles: list[Label] = Field(min_length=1, max_length=64)
    asks: list[Label] = Field([], max_length=64)
    version: Label | None = None
    scores_groups: bool = False
    digest: Label = ""
    """Of its tasks and settings, by which a client that attaches knows that it has the same."""


class JobSpec(Settings):
    kind: Kind = "train"
    name: Label = ""
    recipe: dict[str, Any]
    """As a recipe file has it. A path is one inside the upload."""
    upload: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    """The id of its files. Their tasks take the place of `env.data`."""
    runs_code: bool = False
    """It may name Python to import. Only some users have the right."""
    client: list[ClientEnv] = Field([], max_length=256)
    """One for each part of the environment, if a client plays the episodes."""
    priority: Priority = 0
    cpus: Amount | None = None
    memory_gb: Amount | None = None
    gpus: Count | None = None
    """By default what the recipe needs, if the service has GPUs."""


class JobView(Settings):
    id: str
    name: str
    user: str
    kind: Kind
    state: State
    reason: str
    """Why it waits, paused or failed."""
    step: int | None
    steps: int | None
    priority: int
    cpus: float
    memory_gb: float
    gpus: int
    client: list[ClientEnv]
    starts: int
    """How often it has been started."""
    result: dict[str, Any] | None
    """The last evaluation, once it has finished."""
    created: float
    started: float | None
    ended: float | None


class Resumption(Settings):
    memory_gb: Amount | None = None


class Rights(Settings):
    role: Literal["admin", "user"] = "user"
    """An admin manages users, and sees every job."""
    runs_code: bool = False
    """May `submit --upload`. That code has all of the service's own rights."""
    share: Amount = 1
    """Its weight in fair share."""
    max_priority: Priority = 0
    """The highest that its jobs may have."""
    cpus: Amount | None = None
    """The most that its jobs may hold at once."""
    memory_gb: Amount | None = None
    """The same."""
    gpus: Count | None = None
    """The same."""
    max_jobs: Count = 1000
    """The most that it may have unfinished."""
    storage_gb: Amount = 100
    """Past this, nothing new is accepted."""
