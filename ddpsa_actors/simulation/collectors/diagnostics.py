"""Turns the actors' events into the diagnostics of a round's record, with where its virtual time went."""

import logging
import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Outcome, ServerNoise, Update
from ddpsa_actors.federation.messages import ROUND_DEADLINES, GlobalModel, is_upload, route_of
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.runtime.timed_network import Devices
from ddpsa_actors.scenario.names import role_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import OTHER_DEVICES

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


PHASES = "keys", "download", "compute", "upload", "waiting", "agreement", "sums", "aborted"


class RoundTime(Observer):
    """It follows the included client whose update was the last to arrive."""

    def __init__(self, scenario: Scenario, devices: Devices) -> None:
        self._devices, self._names = devices, [*scenario.device_names, OTHER_DEVICES]
        self._got_model: dict[str, int] = {}
        self._uploaded: dict[tuple[str, str], int] = {}
        self._reported: dict[str, int] = {}
        self._asked_at: int | None = None
        self._model_sent_at: int | None = None
        """It is set only under a protocol that exchanges keys first."""
        self._deadlines_to_report = ROUND_DEADLINES

    def started(self, simulation: Any) -> None:
        self._parameter_server = simulation.parameter_server

    def sent(self, envelope: Envelope) -> None:
        if envelope.message.round != self._parameter_server.round or self._asked_at is not None:
            return
        route = route_of(envelope.message)
        if route.begins == "agreement":
            self._reported.setdefault(envelope.sender, envelope.sent_at)
            self._deadlines_to_report = route.deadlines
        elif route.begins == "download" and self._model_sent_at is None:
            self._model_sent_at = envelope.sent_at
        elif route.begins == "sums":
            self._asked_at = envelope.sent_at

    def delivered(self, envelope: Envelope) -> None:
        sender, recipient, message, _, arrives_at = envelope
        if message.round != self._parameter_server.round or recipient in self._reported or self._asked_at is not None:
            return
        if isinstance(message, GlobalModel):
            self._got_model.setdefault(recipient, arrives_at)
        elif is_upload(message):
            self._uploaded.setdefault((sender, recipient), arrives_at)

    def close_round(self, outcome: Outcome) -> dict[str, Any]:
        invited, left_out = (Counter(map(self._devices.class_of, each)) for each in (outcome.cohort, outcome.left_out))
        by_class = {
            self._names[each]: {"invited": invited[each], "left_out": left_out[each]} for each in sorted(invited)
        }
        phases = self._phases(outcome, self._parameter_server.now)
        self._got_model, self._uploaded, self._reported, self._asked_at = {}, {}, {}, None
        self._model_sent_at = None
        return {"time_ms": {name: time / 1000 for name, time in phases.items() if time}, "devices": by_class}

    def _phases(self, outcome: Outcome, now: int) -> dict[str, int]:
        began, included = self._parameter_server.opened_at, set(outcome.included)
        if outcome.abort_reason is not None:
            return {"aborted": now - began}
        uploads = ((time, client) for (client, _), time in self._uploaded.items() if client in included)
        uploaded, last = max(uploads, default=(began, None))
        got_model = self._got_model.get(last or "", began)
        computed = min(uploaded, got_model + self._devices.compute_time(last)) if last else began
        asked = now if self._asked_at is None else self._asked_at
        # Unless a server never answered, and the parameter server waited for that.
        reported = max(self._reported.values(), default=asked)
        if asked >= began + self._deadlines_to_report * self._parameter_server.setup.deadline:
            reported = asked
        marks = list(
            accumulate([began, self._model_sent_at or began, got_model, computed, uploaded, reported, asked, now], max)
        )
        return {name: end - start for name, (start, end) in zip(PHASES, pairwise(marks), strict=False)}


class BufferTime(RoundTime):
    """Clients work across rounds, so a round's own time is the wait for a full buffer, and then its sum."""

    def delivered(self, envelope: Envelope) -> None:
        """Follows no client."""

    def close_round(self, outcome: Outcome) -> dict[str, Any]:
        began, now, asked = self._parameter_server.opened_at, self._parameter_server.now, self._asked_at
        asked, self._asked_at = now if asked is None else asked, None
        phases = {"aborted": now - began} if outcome.abort_reason else {"waiting": asked - began, "sums": now - asked}
        kinds = {"invited": outcome.cohort, "left_out": outcome.left_out, "included": outcome.included}
        counts = {kind: Counter(map(self._devices.class_of, clients)) for kind, clients in kinds.items()}
        by_class = {
            self._names[each]: {kind: own[each] for kind, own in counts.items()}
            for each in sorted(set[int]().union(*counts.values()))
        }
        return {"time_ms": {name: time / 1000 for name, time in phases.items() if time}, "devices": by_class}


def staleness_in(records: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Returns the summary's key on staleness: how many updates in the sums were 0 steps behind, 1 step, and so on."""
    counts = Counter(each for record in records for each in record["staleness"])
    return {"updates_by_staleness": [counts[each] for each in range(max(counts, default=-1) + 1)]}


def totals_by_device(records: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Returns the summary's keys on time by phase and on classes of device."""
    seconds, devices = defaultdict[str, float](float), defaultdict[str, Counter[str]](Counter)
    for record in records:
        for phase, time in record["time_ms"].items():
            seconds[phase] += time / 1000
        for name, counts in record["devices"].items():
            devices[name].update(counts)
    return {
        "seconds_by_phase": {phase: seconds[phase] for phase in PHASES if phase != "keys" or phase in seconds},
        "devices": {name: dict(each) for name, each in devices.items()},
    }
