"""Counts the values of a round's sum that wrapped around the ring. No party could tell."""

import logging
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.rounds.events import Outcome, ServerNoise, Update
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.names import role_of


class WrapCounter(Observer):
    def __init__(self, plan: Plan) -> None:
        assert plan.lattice is not None
        self._plan, self._lattice, self._has_warned = plan, plan.lattice, False
        self._steps: dict[str, Floats] = {}
        self._bounds: Floats | None = None

    def started(self, simulation: Any) -> None:
        self._bounds = simulation.parameter_server.bounds

    def measured(self, actor: str, reading: object) -> None:
        if isinstance(reading, Update):
            self._steps[actor] = np.rint(self._lattice.at(self._bounds).to_units(reading.noisy))
        elif isinstance(reading, ServerNoise):
            self._steps[actor] = reading.noise

    def close_round(self, outcome: Outcome) -> int:
        lattice, steps = self._lattice.at(self._bounds), self._steps
        self._bounds, self._steps = outcome.bounds, {}
        if outcome.total is None or outcome.released is None:
            return 0
        summed = [*outcome.included, *(name for name in steps if role_of(name) == "server")]
        unwrapped = sum((steps[name] for name in summed if name in steps), np.zeros(len(outcome.total)))
        ring = lattice.ring
        if self._plan.has_central_noise:
            unwrapped += ring.to_signed(ring.subtract(lattice.encode(outcome.released), lattice.encode(outcome.total)))
        count = int(np.count_nonzero((unwrapped > (ring.modulus - 1) // 2) | (unwrapped < -(ring.modulus // 2))))
        if count and not self._has_warned:
            self._has_warned = True
            log(
                logging.WARNING, "values wrapped around the ring; raise sharing.bits", round=outcome.round, values=count
            )
        return count


def wrap_warnings(wraps: int | None) -> list[str]:
    advice = "That costs accuracy and no privacy. Raise sharing.bits."
    return [f"{wraps:,} values of the sums wrapped around the ring. {advice}"] if wraps else []
