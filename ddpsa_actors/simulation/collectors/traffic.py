"""Counts what crosses the network, and keeps the messages of one round, or of a failing one, to be drawn."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from ddpsa_actors.errors import RunError, StalledError
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.federation.messages import is_upload
from ddpsa_actors.invariants.sums import EveryRoundEnds
from ddpsa_actors.runtime.messages import HEADER_BYTES, Envelope, Message
from ddpsa_actors.runtime.observer import Collector, Observer
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of
from ddpsa_actors.scenario.schema import Scenario

Json = dict[str, Any]
_Key = tuple[str, str, type, int]
"""A message's sender, its recipient, its kind, and when it was sent."""
_ACTORS_PER_ROLE = 5
_SHORT, _MOST_VALUES_KEPT = 64, 1 << 20


@dataclass(frozen=True)
class Traffic:
    values_per_client_round: int
    """The most values that one client uploaded in one round."""
    bytes: int
    messages: int
    bytes_by_link: dict[str, int]
    lost: int
    ignored: dict[str, int]
    """Messages that arrived and were dropped, by reason."""


class TrafficMeter(Collector, Remembering):
    remembers = ("counts", "most_values")

    def __init__(self, servers: Sequence[str], messages_per_upload: int = 0) -> None:
        """`messages_per_upload` is 0 unless each client sends that many messages at once, and nothing else."""
        self._messages_per_upload = messages_per_upload
        self._roles = {name: role_of(name) for name in (*servers, PARAMETER_SERVER)}
        self.counts: dict[str, int] = {}
        self.most_values = 0
        self._dropped: Counter[str] = Counter()
        self._uploads: dict[int, dict[str, int]] = defaultdict(partial(defaultdict, int))
        self._links: dict[str, dict[str, int]] = defaultdict(partial(defaultdict, int))
        self._messages = 0

    def sent_together(self, envelopes: Sequence[Envelope]) -> None:
        self._messages += len(envelopes)
        if uploads := self._alike_uploads(envelopes):
            first = [each.message for each in envelopes[: self._messages_per_upload]]
            size = sum(HEADER_BYTES + each.payload_bytes for each in first)
            self._links["client"][role_of(envelopes[0].recipient)] += uploads * size
            self.most_values = max(self.most_values, sum(each.value_count for each in first))
            return
        measured, size, links, roles = None, 0, self._links, self._roles
        for sender, recipient, message, _, _ in envelopes:
            if message is not measured:  # A broadcast is one message.
                measured, size = message, HEADER_BYTES + message.payload_bytes
            links[roles.get(sender, "client")][roles.get(recipient, "client")] += size
            if sender not in roles:
                self._uploads[message.round][sender] += message.value_count

    def _alike_uploads(self, envelopes: Sequence[Envelope]) -> int:
        """Returns how many uploads these are, if they are the whole uploads of several built-in clients.

        One stands for all.
        """
        if not 0 < self._messages_per_upload < len(envelopes) or not is_upload(envelopes[0].message):
            return 0
        senders = set(map(itemgetter(0), envelopes))
        are_whole = len(senders) * self._messages_per_upload == len(envelopes)
        return len(senders) if are_whole and len(set(map(type, map(itemgetter(2), envelopes)))) == 1 else 0

    def lost(self, envelope: Envelope, reason: str) -> None:
        self._dropped["lost"] += 1

    def ignored(self, actor: str, message: Message, reason: str) -> None:
        self._dropped[f"ignored/{reason}"] += 1

    def close_round(self) -> Json:
        """Returns the traffic since the last call."""
        for by_client in self._uploads.values():
            self.most_values = max(self.most_values, *by_client.values())
        counts = {"messages": self._messages, **self._dropped}
        for sender, bytes_to in self._links.items():
            counts |= {f"link/{sender}>{recipient}": count for recipient, count in bytes_to.items()}
        for key, count in counts.items():
            self.counts[key] = self.counts.get(key, 0) + count
        self._messages = 0
        for table in (self._dropped, self._uploads, self._links):
            table.clear()
        return _grouped(counts)

    def totals(self) -> Traffic:
        return Traffic(self.most_values, **_grouped(self.counts))


def _grouped(counts: dict[str, int]) -> Json:
    def under(prefix: str) -> dict[str, int]:
        return {key.removeprefix(prefix): counts[key] for key in sorted(counts) if key.startswith(prefix)}

    links = under("link/")
    return {
        "bytes": sum(links.values()),
        "messages": counts.get("messages", 0),
        "bytes_by_link": links,
        "lost": counts.get("lost", 0),
        "ignored": under("ignored/"),
    }


@dataclass(frozen=True, slots=True, eq=False)
class _Stripped(Message):
    kind: type[Message]


class ExchangeSample(Collector, Remembering):
    """This keeps the messages of one round for the report to draw: the first troubled round, or else the first."""

    remembers = ("sample",)

    def __init__(self, length: int, shares_per_round: float) -> None:
        # Stripping a message takes longer than sending a small one, and keeping large ones would raise the peak memory.
        self._keeps_payloads = length <= _SHORT or length * shares_per_round <= _MOST_VALUES_KEPT
        self.sample: Json = {}
        self._sent: list[Envelope] = []
        self._lost: dict[_Key, str] = {}
        self._down: set[tuple[str, int]] = set()

    def sent_together(self, envelopes: Sequence[Envelope]) -> None:
        if self._keeps_payloads:
            self._sent += envelopes
        else:
            self._sent += [
                each._replace(message=_Stripped(each.message.round, type(each.message))) for each in envelopes
            ]

    def lost(self, envelope: Envelope, reason: str) -> None:
        self._lost[_key_of(envelope)] = reason

    def crashed(self, actor: str, round: int) -> None:
        self._down.add((actor, round))

    def round_ended(self, record: Json) -> None:
        is_troubled = bool(self._lost or self._down or record["left_out"] or record["reason"])
        if self._sent and (not self.sample or (is_troubled and not self.sample["troubled"])):
            self.sample = {"troubled": is_troubled} | self._describe(record)
        self._sent, self._lost, self._down = [], {}, set()

    def _describe(self, record: Json) -> Json:
        down = sorted(actor for actor, round in self._down if round == record["round"])
        notable = {*down, *record["left_out"], *(name for key in self._lost for name in key[:2])}
        notable |= self._of_note(record)
        everyone = {*map(itemgetter(0), self._sent), *map(itemgetter(1), self._sent)}
        shown = _actors_to_draw(everyone, notable)
        is_shown = frozenset(shown).__contains__
        among_shown = (each for each in self._sent if is_shown(each[0]) and is_shown(each[1]))
        messages = [self._line(each) for each in among_shown if self._is_of(each.message.round, record["round"])]
        return {
            **{key: record[key] for key in ("round", "status", "reason")},
            "left_out": {name: why for name, why in record["left_out"].items() if name in shown},
            "ended_ms": 1000 * record["virtual_seconds"],
            "actors": shown,
            "actors_in_all": len(everyone),
            "down": [name for name in down if name in shown],
            "messages": messages,
        }

    def _of_note(self, record: Json) -> set[str]:
        return set()

    def _is_of(self, round: int, drawn: int) -> bool:
        return round == drawn

    def _line(self, envelope: Envelope) -> Json:
        key = _key_of(envelope)
        return _line_of(envelope, key[2], self._lost.get(key, "delivered"))


class QueuedExchangeSample(ExchangeSample):
    """Behind a downlink, a message's time of arrival is known only once it is there."""

    def __init__(self, length: int, shares_per_round: float) -> None:
        super().__init__(length, shares_per_round)
        self._arrivals: dict[_Key, int] = {}

    def delivered(self, envelope: Envelope) -> None:
        self._arrivals.setdefault(_key_of(envelope), envelope.arrives_at)

    def round_ended(self, record: Json) -> None:
        super().round_ended(record)
        self._arrivals = {}

    def _line(self, envelope: Envelope) -> Json:
        return super()._line(envelope._replace(arrives_at=self._arrivals.get(_key_of(envelope), envelope.arrives_at)))


class BufferSample(QueuedExchangeSample):
    """This keeps the first round with a stale update, or else the first. Its uploads may have left long before it."""

    def started(self, simulation: Any) -> None:
        self._parameter_server = simulation.parameter_server

    def delivered(self, envelope: Envelope) -> None:
        if not self.sample.get("stale"):
            super().delivered(envelope)
            if envelope.sent_at < self._parameter_server.opened_at and is_upload(envelope.message):
                super().sent_together([envelope])

    def sent_together(self, envelopes: Sequence[Envelope]) -> None:
        if not self.sample.get("stale"):
            super().sent_together(envelopes)

    def round_ended(self, record: Json) -> None:
        if self._sent and (not self.sample or any(record["staleness"])):
            self.sample = {"troubled": False, "stale": any(record["staleness"])} | self._describe(record)
        self._sent, self._lost, self._down, self._arrivals = [], {}, set(), {}

    def _of_note(self, record: Json) -> set[str]:
        by_staleness = sorted(zip(record["staleness"], record["included"], strict=True))
        invited = (each.recipient for each in self._sent if role_of(each.recipient) == "client")
        return {*(client for _, client in by_staleness[-3:]), *islice(invited, 2)}

    def _is_of(self, round: int, drawn: int) -> bool:
        return True


def _key_of(envelope: Envelope) -> _Key:
    sender, recipient, message, sent_at, _ = envelope
    return sender, recipient, message.kind if isinstance(message, _Stripped) else type(message), sent_at


def _line_of(envelope: Envelope, kind: type, fate: str) -> Json:
    times = {"sent_ms": envelope.sent_at / 1000, "arrives_ms": envelope.arrives_at / 1000}
    return {"sender": envelope.sender, "recipient": envelope.recipient, "kind": kind.__name__, **times, "fate": fate}


def _actors_to_draw(everyone: Collection[str], *preferred: Container[object]) -> list[str]:
    """Returns a few parties of each role, and the parameter server. Those in the first of `preferred` go first."""
    actors = []
    further = {
        name.rpartition("-")[0] for name in everyone if not name.startswith("client-") and name != PARAMETER_SERVER
    }
    for role in ("client", *sorted(further)):
        own = (name for name in everyone if name.rpartition("-")[0] == role)
        first = heapq.nsmallest(
            _ACTORS_PER_ROLE, own, lambda name: ([name not in each for each in preferred], len(name), name)
        )
        actors += sorted(first, key=index_of)
    return [*actors, PARAMETER_SERVER]


NO_ACTOR_FAILS = "no-actor-fails"
_MOST_MESSAGES, _MOST_NAMES = 300, 8


class FailingRound(Observer):
    """This keeps the latest messages, to draw the round in which a run fails.

    It must come before the invariants, so that it has seen the event at which one of them objects.
    """

    _sees_every_sum = True

    def __init__(self) -> None:
        self.started(None)

    def started(self, simulation: Any) -> None:
        self._simulation = simulation
        self._lines: dict[int, dict[_Key, Json]] = defaultdict(dict)
        """They are listed under each round in which they were sent or delivered."""
        self._outcome: Outcome | None = None
        self._down: set[tuple[str, int]] = set()
        self._latest: Json = {}
        self._is_at_message = False

    def sent(self, envelope: Envelope) -> None:
        self._latest, self._is_at_message = self._line(envelope), True

    def delivered(self, envelope: Envelope) -> None:
        self.sent(envelope)
        if self._latest["fate"] != "delivered":
            self._latest |= {"fate": "delivered", "arrives_ms": envelope.arrives_at / 1000}

    def lost(self, envelope: Envelope, reason: str) -> None:
        self._line(envelope)["fate"] = reason

    def crashed(self, actor: str, round: int) -> None:
        self._down.add((actor, round))

    def measured(self, actor: str, event: object) -> None:
        self._is_at_message = False
        self._outcome = event if isinstance(event, Outcome) else self._outcome

    def round_ended(self, record: Json) -> None:
        self._is_at_message = False
        self._lines.pop(record["round"] - 1, None)

    def _line(self, envelope: Envelope) -> Json:
        message = envelope.message
        fresh = _line_of(envelope, type(message), "on its way") | {"round": message.round}
        if type(clients := getattr(message, "clients", None)) is tuple:
            fresh |= {"clients": list(map(str, clients[:_MOST_NAMES])), "count": len(clients)}
        return self._lines[self._simulation.parameter_server.round].setdefault(_key_of(envelope), fresh)

    def violation(self, error: RunError, scenario: Scenario) -> Json:
        """Returns the content of violation.json. Its round is laid out as in exchange.json."""
        name = EveryRoundEnds.name if isinstance(error, StalledError) else getattr(error, "invariant", NO_ACTOR_FAILS)
        round = getattr(error, "round", self._simulation.parameter_server.round if self._simulation else 0)
        marked, is_objection = self._latest, name not in (EveryRoundEnds.name, NO_ACTOR_FAILS)
        marked["mark"] = "broke it" if is_objection and self._is_at_message else "the last before it showed"
        lines = [*self._lines[round].values()]
        if "sender" in marked and not any(each is marked for each in lines):
            lines.append(marked)
        outcome = self._outcome if self._outcome and self._outcome.round == round else None
        down, left_out = sorted(actor for actor, at in self._down if at == round), outcome.left_out if outcome else {}
        everyone = {each[end] for each in lines for end in ("sender", "recipient")}
        unheard = {each["sender"] for each in lines if each["fate"] not in ("delivered", "on its way")}
        troubled = {*down, *left_out, *unheard}
        actors = _actors_to_draw(everyone, {marked.get("sender"), marked.get("recipient")}, troubled)
        shown = [each for each in lines if each["sender"] in actors and each["recipient"] in actors]
        shown = [each for place, each in enumerate(shown) if place < _MOST_MESSAGES or each is marked]
        return {
            "invariant": name,
            "detail": getattr(error, "detail", str(error)),
            "scenario": scenario.model_dump(
                include={"faults", "network", "adversaries", "devices"}, exclude_defaults=True
            ),
            "round": round,
            "status": "stopped",
            "reason": outcome and outcome.abort_reason,
            "left_out": {client: why for client, why in left_out.items() if client in actors},
            "ended_ms": self._simulation.network.clock.now / 1000 if self._simulation else 0.0,
            "actors": actors,
            "actors_in_all": len(everyone),
            "down": [each for each in down if each in actors],
            "messages": sorted(shown, key=lambda each: each["sent_ms"]),
        }
