"""The policy: all that stands between an observation and an action, and the critic beside it."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from etude.control.config import PolicyConfig
from etude.control.distribution import Distribution
from etude.control.env import MASK, Observation
from etude.control.networks import MLP, NetworkFactory, Normaliser, custom_network
from etude.control.observations import Inputs, has_non_flags, refuse_non_flags
from etude.control.spaces import ActionDecoder, Layout, joined
from etude.core.errors import InputError
from etude.system import user_code

ABOUT, WEIGHTS = "policy.json", "policy.safetensors"


class Policy(nn.Module):
    """An actor and a critic, with their normalisers and the action distribution."""

    def __init__(
        self,
        config: PolicyConfig,
        inputs: Inputs,
        layout: Layout,
        factories: Mapping[str, NetworkFactory],
    ) -> None:
        """`factories` has the networks that were passed from Python, which `config` only names."""
        super().__init__()
        self.config, self.inputs, self.decoder = config, inputs, ActionDecoder(layout)
        self.distribution = Distribution(
            len(joined(layout, "low")), joined(layout, "sizes"), config.initial_std
        )

        def network(key: str, size: int, outputs: int, gain: float) -> nn.Module:
            if name := getattr(config, key):
                return custom_network(
                    factories.get(key) or user_code.find(name), size, outputs, f"policy.{key}"
                )
            widths = [size, *config.hidden, outputs]
            return MLP(widths, config.activation, gain if config.init == "orthogonal" else None)

        sizes = inputs.sizes
        # A small gain makes the first policy nearly uniform.
        self.actor = network("actor", sizes[0], self.distribution.outputs, 0.01)
        self.critic = network("critic", sizes[1], 1, 1.0)
        if config.normalize and getattr(self.actor, "needs_raw_inputs", False):
            raise InputError(f"{type(self.actor).__name__} needs policy.normalize = false.")
        normaliser = Normaliser if config.normalize else nn.Identity
        self.actor_scale, self.critic_scale = normaliser(sizes[0]), normaliser(sizes[1])
        self.eval()

    @property
    def device(self) -> torch.device:
        return self.decoder.low.device

    @torch.no_grad()
    def act(self, observation: Observation, sample: bool = False) -> Any:
        """Actions for a batch of observations: the likeliest, or with `sample`, drawn."""
        rows, _, mask = self.inputs.for_actor(observation, self.decoder.layout)
        env_device = rows.device
        rows = rows.to(self.device, torch.float32)
        if mask is not None:
            refuse_non_flags(has_non_flags(mask))
            mask = mask.to(self.device, torch.bool)
        if fault := first_fault(faults_in(self, rows, mask)):
            raise InputError(f"Environment {fault[1]} has {fault[0]}.")
        outputs = self.actor(self.actor_scale(rows))
        if sample:
            outputs = outputs + self.distribution.noise(len(rows))
        return self.decoder.decode(*self.distribution.mode(outputs, mask), env_device)

    def about(self) -> dict[str, Any]:
        return {"inputs": asdict(self.inputs), "actions": self.decoder.layout}

    def check_fits(self, other: "Policy") -> None:
        """Refuse `other`, a policy made for some environment, if its spaces are not this one's."""
        for key, name in (("inputs", "observations"), ("actions", "actions")):
            if json.dumps(self.about()[key]) != json.dumps(other.about()[key]):
                raise InputError(
                    f"The environment's {name} are not those that the policy was trained with: "
                    f"{other.about()[key]!s:.300}, against {self.about()[key]!s:.300}."
                )

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / ABOUT).write_text(json.dumps({"policy": self.config.model_dump()} | self.about()))
        weights = {name: w.cpu().contiguous().clone() for name, w in self.state_dict().items()}
        save_file(weights, folder / WEIGHTS)

    @classmethod
    def load(cls, folder: Path, factories: Mapping[str, NetworkFactory] | None = None) -> Self:
        try:
            about, weights = json.loads((folder / ABOUT).read_bytes()), load_file(folder / WEIGHTS)
            config, inputs = PolicyConfig(**about["policy"]), Inputs(**about["inputs"])
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            raise InputError(f"The checkpoint {folder} is damaged: {error}") from error
        with torch.random.fork_rng([]), torch.device("cpu"):
            policy = cls(config, inputs, about["actions"], factories or {})
        try:
            policy.load_state_dict(weights)
        except RuntimeError as error:
            raise InputError(f"The networks' code no longer fits {folder}: {error}") from error
        return policy


def not_finite(rows: Tensor) -> Tensor:
    """Whether each row holds NaN or infinity. Multiplying by 0 is far quicker than `isfinite`."""
    return (rows * 0).sum(-1).isnan()


def faults_in(policy: Policy, rows: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """For each thing that may be wrong with a row, whether it is."""
    faults = {"NaN or infinity in its observation": not_finite(rows)}
    if mask is not None and (branches := policy.distribution.branches):
        closed = (branches.reduce(mask.float(), "sum", 0) == 0).any(1)
        faults[f"an {MASK} that allows no choice in one of its branches"] = closed
    return faults


def first_fault(faults: Mapping[str, Tensor]) -> tuple[str, int] | None:
    """The fault with the earliest row, and that row. It waits for the device once."""
    table = torch.stack(list(faults.values()), 1)
    if not table.any():
        return None
    row, column = table.nonzero()[0].tolist()
    return list(faults)[column], row
