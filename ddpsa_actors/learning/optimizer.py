"""The parameter server's optimizer: torch's update rules and defaults, on one flat NumPy vector."""

import math

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.scenario.tables import Training

OptimizerState = dict[str, Floats]

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8


def step(settings: Training, weights: Floats, gradient: Floats, state: OptimizerState) -> Floats:
    """Returns new weights, since messages in flight still hold the old ones. Updates `state`."""
    with np.errstate(all="ignore"):  # A run may diverge; its figures then say so.
        gradient = gradient.astype(weights.dtype)
        direction = _adam(gradient, state) if settings.optimizer == "adam" else _sgd(gradient, state, settings.momentum)
        return weights - settings.learning_rate * direction


def _sgd(gradient: Floats, state: OptimizerState, momentum: float) -> Floats:
    if momentum:
        gradient = state["velocity"] = momentum * state.get("velocity", 0) + gradient
    return gradient


def _adam(gradient: Floats, state: OptimizerState) -> Floats:
    state["steps"] = state.get("steps", 0) + np.ones(1)
    state["mean"] = _MEAN_DECAY * state.get("mean", 0) + (1 - _MEAN_DECAY) * gradient
    state["square"] = _SQUARE_DECAY * state.get("square", 0) + (1 - _SQUARE_DECAY) * gradient * gradient
    steps = state["steps"].item()
    deviation = np.sqrt(state["square"]) / math.sqrt(1 - _SQUARE_DECAY**steps) + _EPSILON
    return state["mean"] / deviation / (1 - _MEAN_DECAY**steps)
