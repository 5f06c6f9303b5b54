"""Ends a run early, on a validation target or a plateau."""

import math

from ddpsa_actors.learning.evaluation import Metrics
from ddpsa_actors.scenario.tables import Stopping


class StoppingRule:
    remembers = ("reason", "_best", "_waited")

    def __init__(self, settings: Stopping) -> None:
        self._settings = settings
        self._sign = -1 if settings.metric == "loss" else 1
        self.reason: str | None = None
        self._best = -math.inf
        self._waited = 0

    def consider(self, validation: Metrics) -> None:
        settings, value = self._settings, validation.get(self._settings.metric)
        goodness = -math.inf if value is None else self._sign * value
        if goodness > self._best + settings.min_improvement:
            self._best, self._waited = goodness, 0
        else:
            self._waited += 1
        if settings.target is not None and goodness >= self._sign * settings.target:
            self.reason = "target"
        elif settings.patience is not None and self._waited >= settings.patience:
            self.reason = "plateau"
