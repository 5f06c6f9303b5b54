"""Where a round's virtual time goes, and which classes of device are left out."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any

from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.federation.messages import ROUND_DEADLINES, GlobalModel, is_upload, route_of
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.timed_network import Devices
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import OTHER_DEVICES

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
