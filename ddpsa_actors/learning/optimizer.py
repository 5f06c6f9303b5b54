"""The parameter server's built-in optimizers, on one flat NumPy vector. SGD and Adam have torch's rules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ddpsa_actors.arrays import Floats

OptimizerState = dict[str, Floats]
GradientAt = Callable[[Floats], Floats]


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

    weight_decay: float | None = None
    schedule: Schedule | None = None
    penalty: GradientAt | None = None
    fixed: Sequence[slice] = ()
    """The weights that no record can move, and that therefore no noise should."""


@dataclass(frozen=True)
class Optimizer(ABC):
    learning_rate: float
    recipe: Recipe = field(default=Recipe(), kw_only=True)

    def step(self, weights: Floats, gradient: Floats, state: OptimizerState, round: int | None = None) -> Floats:
        """Returns new weights, since messages in flight still hold the old ones. Updates `state`.

        Without a round, a schedule follows the number of steps.
        """
        part, schedule, penalty = 1.0, self.recipe.schedule, self.recipe.penalty
        if schedule and round is None:
            state["scheduled"] = state.get("scheduled", 0) + np.ones(1)
            round = int(state["scheduled"].item())
        if schedule and round:
            part = schedule.part_in(round)
        with np.errstate(all="ignore"):  # A run may diverge; its metrics then say so.
            gradient = gradient.astype(weights.dtype)
            gradient = gradient + penalty(weights) if penalty else gradient
            for span in self.recipe.fixed:
                gradient[span] = 0
            moved = self.moved(weights, gradient, state, part)
        for span in self.recipe.fixed:
            moved[span] = weights[span]
        return moved

    @abstractmethod
    def moved(self, weights: Floats, gradient: Floats, state: OptimizerState, part: float) -> Floats:
        """Returns the weights after one step, at that part of the full learning rate."""


class FlatOptimizer(Optimizer):
    """It steps against a direction that it works out coordinate by coordinate."""

    def moved(self, weights: Floats, gradient: Floats, state: OptimizerState, part: float) -> Floats:
        return weights - self.learning_rate * part * self.direction(weights, gradient, state)

    @abstractmethod
    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats: ...

    def _with_decay(self, direction: Floats, weights: Floats) -> Floats:
        return direction + self.recipe.weight_decay * weights if self.recipe.weight_decay else direction


@dataclass(frozen=True)
class Sgd(FlatOptimizer):
    momentum: float

    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        gradient = self._with_decay(gradient, weights)
        if self.momentum:
            gradient = state["velocity"] = self.momentum * state.get("velocity", 0) + gradient
        return gradient


@dataclass(frozen=True)
class Adam(FlatOptimizer):
    betas: Sequence[float] = (0.9, 0.999)
    eps: float = 1e-8

    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        mean_decay, square_decay = self.betas
        state["steps"] = state.get("steps", 0) + np.ones(1)
        state["mean"] = mean_decay * state.get("mean", 0) + (1 - mean_decay) * gradient
        state["square"] = square_decay * state.get("square", 0) + (1 - square_decay) * gradient * gradient
        steps = state["steps"].item()
        deviation = np.sqrt(state["square"]) / math.sqrt(1 - square_decay**steps) + self.eps
        return self._with_decay(state["mean"] / deviation / (1 - mean_decay**steps), weights)


@dataclass(frozen=True)
class Adagrad(FlatOptimizer):
    """This is FedAdagrad, from Algorithm 2 of Reddi et al., arXiv 2003.00295. `eps` is their tau.

    As there, the second moment starts at tau squared, and neither moment is corrected for its start.
    """

    betas: Sequence[float] = (0.0, 0.0)
    eps: float = 1e-3

    def direction(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        state["mean"] = self.betas[0] * state.get("mean", 0) + (1 - self.betas[0]) * gradient
        square = state["square"] if "square" in state else np.full_like(gradient, self.eps**2)
        state["square"] = self.next_square(square, gradient * gradient)
        return self._with_decay(state["mean"] / (np.sqrt(state["square"]) + self.eps), weights)

    def next_square(self, square: Floats, of_gradient: Floats) -> Floats:
        return square + of_gradient


@dataclass(frozen=True)
class Yogi(Adagrad):
    """This is FedYogi, from the same algorithm. Its second moment can fall as well as rise."""

    betas: Sequence[float] = (0.9, 0.99)

    def next_square(self, square: Floats, of_gradient: Floats) -> Floats:
        return square - (1 - self.betas[1]) * of_gradient * np.sign(square - of_gradient)
