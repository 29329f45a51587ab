"""skyrl-gym's environments, on SkyRL's own rows."""

import numbers
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from etude.core.env import Action, Env, Step
from etude.core.errors import describe, suggest
from etude.core.task import Message, Task
from etude.data.cells import nested
from etude.system import user_code
from etude.system.user_code import need

RUNS_CODE = ("lcb", "searchcode")


class SkyRL(Env):
    """A skyrl-gym environment: `id`, or else each row's `env_class`. Needs the skyrl extra."""

    requires = ("prompt",)

    def __init__(
        self, id: str | None = None, options: dict[str, Any] | None = None, trust_code: bool = False
    ) -> None:
        self.gym = need("skyrl_gym", "skyrl")
        self.id, self.options, self.trust_code = id, options or {}, trust_code
        self.game: Any = None

    @property
    def version(self) -> str:  # type: ignore[override]
        return f"skyrl-gym {version('skyrl-gym')}{user_code.version_suffix(self.id)}"

    def validate(self, tasks: Sequence[Task]) -> None:
        for name, task in {self._name(task): task for task in tasks}.items():
            known = need("skyrl_gym.envs.registration", "skyrl").registry
            if name not in known and ":" not in name:
                raise ValueError(f"skyrl-gym has no environment {name!r}. {suggest(name, known)}")
            if name in RUNS_CODE and not self.trust_code:
                raise ValueError(
                    f"skyrl-gym's {name} runs the model's code with all of your rights. Set "
                    "env.trust_code = true to allow that, or use the sandboxed env.name = 'code'"
                )
            try:
                self._make(task).close()
            except (AssertionError, LookupError, AttributeError) as error:
                raise ValueError(f"{name} refused task {task.id} ({describe(error)})") from error

    def reset(self, task: Task) -> list[Message]:
        self.game = self._make(task)
        messages: list[Message] = self.game.init(task.messages)[0]
        return messages

    def step(self, action: Action) -> Step:
        result = self.game.step(action.raw)
        metrics = self.game.get_metrics() if hasattr(self.game, "get_metrics") else {}
        return Step(
            result["observations"] or None,
            result["reward"],
            bool(result["done"]),
            metrics={k: float(v) for k, v in metrics.items() if isinstance(v, numbers.Real)},
            info=result.get("metadata") or {},
        )

    def close(self) -> None:
        if self.game is not None:
            self.game.close()

    def _name(self, task: Task) -> str:
        if not (name := self.id or task.row.get("env_class")):
            raise ValueError(f"task {task.id} has no env_class. Set env.id, as in env.id=gsm8k")
        return str(name)

    def _make(self, task: Task) -> Any:
        name = self._name(task)
        config = need("omegaconf", "skyrl").OmegaConf.create(self.options)
        # A table's cells hold `reward_spec` and the like as text.
        extras = {k: nested(v) for k, v in task.row.items() if k not in ("prompt", "env_class")}
        if name == self.id and ":" in name:  # a row may not name code
            return user_code.cached(name)(env_config=config, extras=extras)
        return self.gym.make(name, env_config=config, extras=extras)
