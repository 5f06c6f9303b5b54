"""Keeps the messages of one round for the report to draw: the first troubled round, or else the first."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.observer import Collector
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of

_ACTORS_PER_ROLE = 5
_SHORT, _MOST_VALUES_KEPT = 64, 1 << 20


@dataclass(frozen=True, slots=True, eq=False)
class _Stripped(Message):
    kind: type[Message]


class ExchangeSample(Collector):
    def __init__(self, length: int, shares_per_round: float) -> None:
        # Stripping a message takes longer than sending a small one, and keeping large ones would raise the peak memory.
        self._keeps_payloads = length <= _SHORT or length * shares_per_round <= _MOST_VALUES_KEPT
        self.sample: dict[str, Any] = {}
        self._sent: list[Envelope] = []
        self._lost: dict[tuple[str, str, type, int], str] = {}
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

    def round_ended(self, record: dict[str, Any]) -> None:
        is_troubled = bool(self._lost or self._down or record["left_out"] or record["reason"])
        if self._sent and (not self.sample or (is_troubled and not self.sample["troubled"])):
            self.sample = {"troubled": is_troubled} | self._describe(record)
        self._sent, self._lost, self._down = [], {}, set()

    def _describe(self, record: dict[str, Any]) -> dict[str, Any]:
        down = sorted(actor for actor, round in self._down if round == record["round"])
        notable = {*down, *record["left_out"], *(name for key in self._lost for name in key[:2])}
        everyone = {*map(itemgetter(0), self._sent), *map(itemgetter(1), self._sent)}
        actors = []
        for role in ("client", "server"):
            ranked = ((name not in notable, len(name), name) for name in everyone if name.startswith(role))
            actors.append(sorted((each[2] for each in heapq.nsmallest(_ACTORS_PER_ROLE, ranked)), key=index_of))
        shown = [*actors[0], *actors[1], PARAMETER_SERVER]
        is_shown = frozenset(shown).__contains__
        among_shown = (each for each in self._sent if is_shown(each[0]) and is_shown(each[1]))
        messages = [self._line(each) for each in among_shown if each.message.round == record["round"]]
        return {
            **{key: record[key] for key in ("round", "status", "reason")},
            "left_out": {name: why for name, why in record["left_out"].items() if name in shown},
            "ended_ms": 1000 * record["virtual_seconds"],
            "actors": shown,
            "actors_in_all": len(everyone),
            "down": [name for name in down if name in shown],
            "messages": messages,
        }

    def _line(self, envelope: Envelope) -> dict[str, Any]:
        sender, recipient, kind, sent_at = key = _key_of(envelope)
        return {
            "sender": sender,
            "recipient": recipient,
            "kind": kind.__name__,
            "sent_ms": sent_at / 1000,
            "arrives_ms": envelope.arrives_at / 1000,
            "fate": self._lost.get(key, "delivered"),
        }


class QueuedExchangeSample(ExchangeSample):
    """Behind a downlink, a message's time of arrival is known only once it is there."""

    def __init__(self, length: int, shares_per_round: float) -> None:
        super().__init__(length, shares_per_round)
        self._arrivals: dict[tuple[str, str, type, int], int] = {}

    def delivered(self, envelope: Envelope) -> None:
        self._arrivals.setdefault(_key_of(envelope), envelope.arrives_at)

    def round_ended(self, record: dict[str, Any]) -> None:
        super().round_ended(record)
        self._arrivals = {}

    def _line(self, envelope: Envelope) -> dict[str, Any]:
        return super()._line(envelope._replace(arrives_at=self._arrivals.get(_key_of(envelope), envelope.arrives_at)))


def _key_of(envelope: Envelope) -> tuple[str, str, type, int]:
    sender, recipient, message, sent_at, _ = envelope
    return sender, recipient, message.kind if isinstance(message, _Stripped) else type(message), sent_at
