"""Where a run's engines and rollout workers are started. Importing this needs no torch."""

import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from etude.system import files
from etude.workers.pool import WorkerPool
from etude.workers.process import start_processes
from etude.workers.worker import WorkerSpec

if TYPE_CHECKING:
    from etude.engines.local import PolicyEngines
    from etude.engines.spec import EngineSpec


class Deployment:
    """Engines in this process, and rollout workers as its children. `RayDeployment` extends it.

    What a method starts ends with the `stack` that it is given.
    """

    is_local = True
    """Whether the engines are on this machine."""
    uses_gpus: bool | None = None
    """None if that depends on this machine's devices."""

    def __init__(self, run_folder: Path | None = None) -> None:
        self.run_folder = run_folder

    def start_engines(
        self, specs: Mapping[str, "EngineSpec"], stack: ExitStack
    ) -> dict[str, "PolicyEngines"]:
        from etude.engines.local import build_engines

        return build_engines(specs, self._scratch(stack), stack)

    def start_workers(self, spec: WorkerSpec, count: int, stack: ExitStack) -> WorkerPool:
        return start_processes(spec, count, stack)

    def check_health(self) -> None:
        """Replace the workers that have died, or raise. Called about once a second while idle."""

    def list_workers(self) -> list[dict[str, Any]]:
        """For run.json: the name, host and process id of each of a cluster's workers."""
        return []

    def _scratch(self, stack: ExitStack) -> Path:
        """For weights on their way to samplers. A run's folder is likeliest to be shared."""
        if self.run_folder is None:
            return Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="etude-")))
        folder = self.run_folder.absolute() / f".transfer{files.PARTIAL_SUFFIX}"
        stack.callback(files.delete, folder)
        return folder
