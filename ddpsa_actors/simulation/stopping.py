"""Ends a run early, on a validation target or a plateau, and tells one that diverged from one that learned little."""

import math

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.evaluation import Metrics
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.scenario.tables import Stopping

_WORSE = 10
NOT_FINITE = "The run diverged: its weights are not finite. Lower training.learning_rate."
LOSS_NOT_FINITE = "The run diverged: its loss is not finite. Lower training.learning_rate, or the noise of each round."


class StoppingRule(Remembering):
    remembers = ("reason", "best", "waited")

    def __init__(self, settings: Stopping, is_lower_better: bool) -> None:
        self._settings = settings
        self._sign = -1 if is_lower_better else 1
        self.reason: str | None = None
        self.best = -math.inf
        self.waited = 0

    def consider(self, validation: Metrics) -> None:
        settings, value = self._settings, validation.get(self._settings.metric)
        goodness = -math.inf if value is None else self._sign * value
        if goodness > self.best + settings.min_improvement:
            self.best, self.waited = goodness, 0
        else:
            self.waited += 1
        if settings.target is not None and goodness >= self._sign * settings.target:
            self.reason = "target"
        elif settings.patience is not None and self.waited >= settings.patience:
            self.reason = "plateau"


def divergence(weights: Floats, first_loss: float | None, last_loss: float | None) -> str | None:
    """Returns a sentence if the run diverged. A loss is None where it is not finite."""
    if not np.isfinite(weights).all():
        return NOT_FINITE
    if first_loss is not None and last_loss is None:
        return LOSS_NOT_FINITE
    if first_loss is None or last_loss is None or last_loss <= first_loss + (_WORSE - 1) * abs(first_loss):
        return None
    return (
        f"The run diverged: its loss went from {first_loss:.3g} to {last_loss:.3g}. Lower training.learning_rate, or "
        "the noise of each round."
    )
