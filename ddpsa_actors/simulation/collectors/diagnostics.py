"""Turns the actors' events into the diagnostics of a round's record."""

import logging
import math
from array import array
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Outcome, ServerNoise, Update
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.scenario.names import role_of

NORM_QUANTILES = (0.05, 0.25, 0.5, 0.75, 0.95)


class RoundDiagnostics(Observer, Remembering):
    remembers = ("non_finite_records",)

    def __init__(self, setup: Setup, loss_unit: float) -> None:
        self._plan, self._loss_unit = setup.plan, loss_unit
        self._watched_names = setup.scenario.observe.clients
        self._to_watch = frozenset(self._watched_names)
        self.non_finite_records = 0
        self._losses, self._records = array("d"), 0.0
        self._non_finite: dict[str, int] = {}
        self._watched: dict[str, Any] = {}

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Update):
            loss, records, non_finite = event.losses
            self._losses.append(loss * self._loss_unit)
            self._records += records
            if non_finite:
                self._non_finite[actor] = non_finite
            if actor in self._to_watch:
                with np.errstate(invalid="ignore"):  # The sums of a diverging run may be infinite.
                    self._watched[actor] = self._by_group(event.releases[0])

    def close_round(self, outcome: Outcome) -> dict[str, Any]:
        if self._non_finite and not self.non_finite_records:
            log(
                logging.WARNING,
                "gradients that are not finite count as zero",
                round=outcome.round,
                records=self._non_finite,
            )
        self.non_finite_records += sum(self._non_finite.values())
        losses, records = self._losses, self._records
        metrics = {
            # An exact sum does not depend on the order in which clients reported.
            "train_loss": math.fsum(losses) / records if records and all(map(math.isfinite, losses)) else None,
            "non_finite_records": dict(sorted(self._non_finite.items())),
            "watched": {name: self._watched[name] for name in self._watched_names if name in self._watched},
        }
        if self._plan.has_central_noise and outcome.released is not None and outcome.total is not None:
            metrics["central_noise"] = _length((outcome.released - outcome.total)[: self._plan.layout.values])
        self._losses, self._records, self._non_finite, self._watched = array("d"), 0.0, {}, {}
        return metrics

    def _by_group(self, update: Update) -> dict[str, Any]:
        clipped, noise, norms = update.prepared.clipped, update.noise, update.norms
        bias = clipped.unclipped[0] - clipped.sums[0]
        units = norms.shape[1]
        ranks = np.multiply(NORM_QUANTILES, units - 1), np.arange(units)
        sensitivities, metrics = self._plan.sensitivities(update.bounds).tolist(), {}
        for number, (group, bound) in enumerate(zip(self._plan.clipper.groups, update.bounds.tolist(), strict=True)):
            over = int(np.count_nonzero(norms[number] > bound))
            metrics[group.name] = {
                "bound": bound if math.isfinite(bound) else None,
                "norm_quantiles": np.interp(*ranks, np.sort(norms[number])).tolist() if units else None,
                "clipped_fraction": over / units if units else None,
                "clipping_bias": _length(bias[group.span]) if over else 0.0,  # Not the two sums' rounding.
                "noise": _length(noise[self._plan.layout.groups[number].span]),
                "noise_scale": self._plan.scale_per_bound * sensitivities[number] if self._plan.placement else 0.0,
            }
        return metrics


def _length(vector: Floats) -> float | None:
    length = math.sqrt(np.einsum("i,i", vector, vector))
    return length if math.isfinite(length) else None


class WrapCounter(Observer):
    """This counts the values of a round's sum that wrapped around the ring, which no party could tell."""

    def __init__(self, plan: Plan) -> None:
        assert plan.lattice is not None
        self._plan, self._lattice, self._has_warned = plan, plan.lattice, False
        self._units: dict[str, Floats] = {}
        self._bounds: Floats | None = None

    def started(self, simulation: Any) -> None:
        self._bounds = simulation.parameter_server.bounds

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Update):
            self._units[actor] = np.rint(self._lattice.at(self._bounds).to_units(event.noisy))
        elif isinstance(event, ServerNoise):
            self._units[actor] = event.noise

    def close_round(self, outcome: Outcome) -> dict[str, Any]:
        lattice, units = self._lattice.at(self._bounds), self._units
        self._bounds, self._units = outcome.bounds, {}
        if outcome.total is None or outcome.released is None:
            return {"wraps": 0}
        summed = [*outcome.included, *(name for name in units if role_of(name) == "server")]
        unwrapped = sum((units[name] for name in summed if name in units), np.zeros(len(outcome.total)))
        ring = lattice.ring
        if self._plan.has_central_noise:
            unwrapped += ring.to_signed(ring.subtract(lattice.encode(outcome.released), lattice.encode(outcome.total)))
        count = int(np.count_nonzero((unwrapped > (ring.modulus - 1) // 2) | (unwrapped < -(ring.modulus // 2))))
        if count and not self._has_warned:
            self._has_warned = True
            log(
                logging.WARNING, "values wrapped around the ring; raise sharing.bits", round=outcome.round, values=count
            )
        return {"wraps": count}


def wrap_warnings(wraps: int | None) -> list[str]:
    advice = "That costs accuracy and no privacy. Raise sharing.bits."
    return [f"{wraps:,} values of the sums wrapped around the ring. {advice}"] if wraps else []
