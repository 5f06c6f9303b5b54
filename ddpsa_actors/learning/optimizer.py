"""The parameter server's optimizers: torch's update rules and defaults, on one flat NumPy vector."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats

OptimizerState = dict[str, Floats]

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8


@dataclass(frozen=True)
class Optimizer(ABC):
    learning_rate: float

    def step(self, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
        """Returns new weights, since messages in flight still hold the old ones. Updates `state`."""
        with np.errstate(all="ignore"):  # A run may diverge; its figures then say so.
            return weights - self.learning_rate * self.direction(gradient.astype(weights.dtype), state)

    @abstractmethod
    def direction(self, gradient: Floats, state: OptimizerState) -> Floats: ...


@dataclass(frozen=True)
class Sgd(Optimizer):
    momentum: float

    def direction(self, gradient: Floats, state: OptimizerState) -> Floats:
        if self.momentum:
            gradient = state["velocity"] = self.momentum * state.get("velocity", 0) + gradient
        return gradient


class Adam(Optimizer):
    def direction(self, gradient: Floats, state: OptimizerState) -> Floats:
        state["steps"] = state.get("steps", 0) + np.ones(1)
        state["mean"] = _MEAN_DECAY * state.get("mean", 0) + (1 - _MEAN_DECAY) * gradient
        state["square"] = _SQUARE_DECAY * state.get("square", 0) + (1 - _SQUARE_DECAY) * gradient * gradient
        steps = state["steps"].item()
        deviation = np.sqrt(state["square"]) / math.sqrt(1 - _SQUARE_DECAY**steps) + _EPSILON
        return state["mean"] / deviation / (1 - _MEAN_DECAY**steps)
