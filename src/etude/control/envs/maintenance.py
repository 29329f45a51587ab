"""Crews that keep a system of ageing, dependent components from failing."""

import csv
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import torch
from gymnasium.spaces import MultiDiscrete
from pydantic import Field
from torch import Tensor, nn

from etude.control.env import BatchEnv, Transition
from etude.control.envs.dependencies import MAX_COMPONENTS, read_graph, seeded_graph
from etude.core.errors import InputError
from etude.system.files import atomic_write
from etude.system.text import cell

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
FEATURES = 4
"""Of a component: its own hazard, its weighted risk, its weight, and the weight resting on it."""


class Maintenance(BatchEnv):
    """Each crew's choice is a component's index, or one past the last for a day off.

    A day's reward is the fall in risk since the day before, times the share of the year that is
    left. So a return is the first risk less the year's mean risk, in percentage points. The plain
    fall would add up to only the last day's risk.
    """

    def __init__(
        self,
        num_envs: int,
        device: torch.device | str = "cpu",
        components: Annotated[int, Field(ge=1, le=MAX_COMPONENTS)] = 337,
        crews: Annotated[int, Field(ge=1, le=100)] = 3,
        days: Annotated[int, Field(ge=1)] = 365,
        shape: Positive = 1.2,
        scale: Positive = 150.0,
        graph: Path | None = None,
        graph_seed: Annotated[int, Field(ge=0)] = 0,
    ) -> None:
        if graph and (components, graph_seed) != (337, 0):
            raise InputError("env.components and env.graph_seed do not apply with env.graph.")
        system = read_graph(graph) if graph else seeded_graph(components, graph_seed)
        self.num_envs, self.device, self.names = num_envs, device, system.names
        self.crews, self.days, self.shape, self.scale = crews, days, shape, scale
        self.spread = system.spread().to(device)
        weights = torch.tensor(system.weights, dtype=torch.float64)
        self.weights = (weights / weights.mean()).float().to(device)
        self._fixed = torch.stack([self.weights, (self.weights @ self.spread).log1p()])
        self.action_space = MultiDiscrete([len(self.names) + 1] * crews)
        self._random = torch.Generator(device)

    def reset(self, seed: int) -> Tensor:
        self._random.manual_seed(seed)
        return self._begin()

    def step(self, actions: Tensor) -> Transition:
        before, left = self.risk, 1 - self.day / self.days
        self.day += 1
        self.ages.add_(1).scatter_(1, actions, 0.0)
        observation = self._observe()
        self._total += self.risk
        ended = torch.full_like(before, self.day == self.days, dtype=torch.bool)
        reward, metrics = (before - self.risk) * left * 100, {"risk": self._total / self.day}
        if self.day == self.days:
            observation = self._begin()
        return Transition(observation, reward, ended, metrics=metrics)

    def baselines(self) -> Mapping[str, Callable[[Any], Tensor]]:
        count = len(self.names)

        def nothing(_: Tensor) -> Tensor:
            return torch.full((self.num_envs, self.crews), count, device=self.device)

        def first(scores: Tensor) -> Tensor:
            best = scores.topk(min(self.crews, count)).indices
            return torch.cat([best, nothing(scores)[:, count:]], 1)

        def greedy(observation: Tensor) -> Tensor:
            """By its own weighted risk. What it bears from others, a service would not remove."""
            return first(self.weights * (1 - (-observation[:, :count]).exp()))

        def greedy_spread(observation: Tensor) -> Tensor:
            """By the whole system's fall in risk today, to first order."""
            intact_weight = self.weights - observation[:, count : 2 * count]
            return first(observation[:, :count] * (intact_weight @ self.spread))

        return {"nothing": nothing, "greedy": greedy, "greedy_spread": greedy_spread}

    def frame(self) -> float:
        return float(self.risk[0])

    def report(self, frames: Sequence[float], actions: Sequence[Tensor], folder: Path) -> None:
        from matplotlib.figure import Figure

        chosen, names = torch.stack([action[0] for action in actions]).tolist(), [*self.names, ""]
        with (
            atomic_write(folder / "schedule.csv") as partial,
            partial.open("w", encoding="utf-8-sig", newline="") as file,
        ):
            table = csv.writer(file)
            table.writerow(["day", "risk_before", *(f"crew_{i + 1}" for i in range(self.crews))])
            for day, (risk, crews) in enumerate(zip(frames, chosen, strict=True), 1):
                table.writerow([day, f"{risk:.5f}", *(cell(names[i]) for i in crews)])

        figure = Figure(figsize=(9, 6), layout="constrained")
        above, below = figure.subplots(2, sharex=True, height_ratios=[1, 3])
        above.plot(range(1, len(frames) + 1), frames, color="black")
        above.set(ylabel="weighted risk")
        ranks = (self._fixed[1].argsort(descending=True).argsort() + 1).tolist()
        for crew, row in enumerate(zip(*chosen, strict=True), 1):
            visits = {day: ranks[i] for day, i in enumerate(row, 1) if i < len(ranks)}
            below.scatter(list(visits), list(visits.values()), s=6, label=f"crew {crew}")
        below.set(xlabel="day", ylabel="component, by the weight that rests on it")
        below.set_ylim(len(ranks) + 1, 0)
        figure.legend(frameon=False, ncols=8, loc="outside lower center")
        with atomic_write(folder / "schedule.png") as partial:
            figure.savefig(partial, format="png", dpi=130)

    def _begin(self) -> Tensor:
        """Every environment's year ends on the same step. The last column takes the days off."""
        size = self.num_envs, len(self.names) + 1
        self.ages = self.scale * torch.rand(size, generator=self._random, device=self.device)
        self.day, self._total = 0, torch.zeros(self.num_envs, device=self.device)
        return self._observe()

    def _observe(self) -> Tensor:
        hazard = (self.ages[:, :-1] / self.scale).pow(self.shape)  # cumulative, since its service
        weighted = self.weights * (1 - (-hazard @ self.spread.t()).exp())
        self.risk = weighted.mean(1)
        fixed = self._fixed.flatten().expand(self.num_envs, -1)
        left = torch.full_like(hazard[:, :1], 1 - self.day / self.days)
        return torch.cat([hazard, weighted, fixed, left], 1)


class Ranker(nn.Module):
    """An actor that scores every component by one small network, so that all learn from each.

    Crews choose independently, so the k-th crew favours the scores nearest to the k-th best.
    """

    needs_raw_inputs = True

    def __init__(self, inputs: int, outputs: int, width: int = 8) -> None:
        super().__init__()
        self.count = inputs // FEATURES
        self.crews = outputs // (self.count + 1)
        self.hidden, self.out = nn.Linear(FEATURES, width), nn.Linear(width, 1, bias=False)
        self.day_off = nn.Parameter(torch.full((1,), -3.0))
        nn.init.zeros_(self.out.weight)

    def forward(self, rows: Tensor) -> Tensor:
        features = rows[:, :-1].reshape(-1, FEATURES, self.count)
        hazard, weighted, weight, load = features.unbind(1)
        logs = (torch.stack([hazard, weighted, weight, load]).flatten(1) + 0.01).log()
        hidden = torch.addmm(self.hidden.bias[:, None], self.hidden.weight, logs)
        scores = 10 * (self.out.weight @ hidden.relu()).view(-1, self.count)
        best = scores.topk(min(self.crews, self.count)).indices
        best = torch.cat([best, best[:, -1:].expand(-1, self.crews - best.shape[1])], 1)
        bars, favourites = scores.gather(1, best), best[:, :, None]
        logits = -(scores[:, None] - bars[:, :, None]).abs()
        # Or crews would all take the first of equal scores.
        logits = logits.scatter(2, favourites, 1e-3)
        return torch.cat([logits, (self.day_off - bars)[:, :, None]], 2).flatten(1)
