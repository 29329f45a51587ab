"""The models that a user may name: the admin's, and the checkpoints of the user's own jobs."""

from dataclasses import dataclass

from etude.core.errors import InputError, suggest
from etude.model.config import DEFAULT_POLICY
from etude.runs.folder import RunFolder
from etude.service.data_dir import DataDir
from etude.service.errors import Refusal
from etude.service.store.database import Database, owned
from etude.service.store.tables import JobRow

JOB = "job:"
"""Then its id, and perhaps `@best` or `@STEP`."""


@dataclass(frozen=True)
class Catalogue:
    sources: dict[str, str]
    database: Database
    home: DataDir

    def base(self, name: str) -> str:
        if name not in self.sources:
            hint = suggest(name[:200], self.sources)
            raise Refusal(404, f"The model {name!a:.200} is not one that the admin allows. {hint}")
        return self.sources[name]

    def find(self, name: str, user: str, policy: str = DEFAULT_POLICY) -> str:
        """A hub id or a folder. A client on this machine may name an allowed folder by its path."""
        if not name.startswith(JOB):
            return name if name in self.sources.values() else self.base(name)
        id, _, which = name.removeprefix(JOB).partition("@")
        with self.database.session() as session:
            run = self.home.run(owned(session, JobRow, id, user).id)
        try:
            return str(RunFolder(run).policy_folder(which[:20] or None, policy, any_one=True))
        except InputError as error:
            raise InputError(str(error).replace(str(run), JOB + id)) from None
