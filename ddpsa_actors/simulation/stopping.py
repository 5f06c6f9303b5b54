"""Ends a run early, on a validation target or a plateau."""

import math

from ddpsa_actors.learning.evaluation import Metrics
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.scenario.tables import Stopping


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
