"""The models that a user may name: the admin's, and the checkpoints of the user's own jobs."""

from dataclasses import dataclass

from etude.core.errors import InputError, suggest
from etude.model.config import DEFAULT_POLICY
from etude.runs.folder import RunFolder
from etude.service.data_dir import DataDir
from etude.service.errors import HttpError
from etude.service.store.database import Database
from etude.service.store.tables import JobRow

JOB_PREFIX = "job:"
"""Followed by the job's id, and perhaps `@best` or `@STEP`."""


@dataclass(frozen=True)
class Catalogue:
    sources: dict[str, str]
    """The hub id or folder of each of the admin's models, by name."""
    database: Database
    data_dir: DataDir

    def base(self, name: str) -> str:
        """Returns the hub id or folder of one of the admin's models."""
        if name not in self.sources:
            hint = suggest(name[:200], self.sources)
            message = f"The model {name!a:.200} is not one that the admin allows. {hint}"
            raise HttpError(404, message)
        return self.sources[name]

    def find(self, name: str, user: str, policy: str = DEFAULT_POLICY) -> str:
        """Returns the hub id or folder of any model that the user may name."""
        if not name.startswith(JOB_PREFIX):
            # A client on this machine names an allowed folder by its path.
            return name if name in self.sources.values() else self.base(name)
        id, _, checkpoint = name.removeprefix(JOB_PREFIX).partition("@")
        run = self.data_dir.run(self.database.get(JobRow, id, user).id)
        try:
            return str(RunFolder(run).policy_folder(checkpoint[:20] or None, policy, any_one=True))
        except InputError as error:
            raise InputError(str(error).replace(str(run), JOB_PREFIX + id)) from None
