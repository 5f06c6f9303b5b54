"""The parameter server's optimizers: torch's update rules and defaults, on one flat NumPy vector."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ddpsa_actors.arrays import Floats

OptimizerState = dict[str, Floats]
GradientAt = Callable[[Floats], Floats]

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8


@dataclass(frozen=True)
class Schedule:
    shape: Callable[[float], float]
    """It maps the share of the rounds after the warm-up that is over to a share of the full rate."""
    rounds: int
    warmup_rounds: int

    def part_in(self, round: int) -> float:
        if round <= self.warmup_rounds:
            return round / self.warmup_rounds
        return self.shape((round - 1 - self.warmup_rounds) / (self.rounds - self.warmup_rounds))


@dataclass(frozen=True)
class Recipe:
    """This is what goes into a step besides the released gradient. All of it is public."""

    weight_decay: float = 0.0
    schedule: Schedule | None = None
    penalty: GradientAt | None = None


@dataclass(frozen=True)
class Optimizer(ABC):
    learning_rate: float
    recipe: Recipe = field(default=Recipe(), kw_only=True)

    def step(self, weights: Floats, gradient: Floats, state: OptimizerState, round: int | None = None) -> Floats:
        """Returns new weights, since messages in flight still hold the old ones. Updates `state`.

        Without a round, a schedule follows the number of steps.
        """
        rate, schedule, penalty = self.learning_rate, self.recipe.schedule, self.recipe.penalty
        if schedule and round is None:
            state["scheduled"] = state.get("scheduled", 0) + np.ones(1)
            round = int(state["scheduled"].item())
        if schedule and round:
            rate *= schedule.part_in(round)
        with np.errstate(all="ignore"):  # A run may diverge; its metrics then say so.
            gradient = gradient.astype(weights.dtype)
            return weights - rate * self.direction(weights, gradient + penalty(weights) if penalty else gradient, state)

    @abstractmethod
    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats: ...

    def _with_decay(self, direction: Floats, weights: Floats) -> Floats:
        return direction + self.recipe.weight_decay * weights if self.recipe.weight_decay else direction


@dataclass(frozen=True)
class Sgd(Optimizer):
    momentum: float

    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        gradient = self._with_decay(gradient, weights)
        if self.momentum:
            gradient = state["velocity"] = self.momentum * state.get("velocity", 0) + gradient
        return gradient


class Adam(Optimizer):
    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        state["steps"] = state.get("steps", 0) + np.ones(1)
        state["mean"] = _MEAN_DECAY * state.get("mean", 0) + (1 - _MEAN_DECAY) * gradient
        state["square"] = _SQUARE_DECAY * state.get("square", 0) + (1 - _SQUARE_DECAY) * gradient * gradient
        steps = state["steps"].item()
        deviation = np.sqrt(state["square"]) / math.sqrt(1 - _SQUARE_DECAY**steps) + _EPSILON
        return self._with_decay(state["mean"] / deviation / (1 - _MEAN_DECAY**steps), weights)
