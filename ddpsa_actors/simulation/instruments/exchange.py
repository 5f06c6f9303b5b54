"""Keeps the messages of one round for the report to draw: the first troubled round, or else the first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.observer import Instrument
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of

_ACTORS_PER_ROLE = 5
_MOST_VALUES_KEPT = 1 << 20


@dataclass(frozen=True, slots=True, eq=False)
class _Stripped(Message):
    kind: type[Message]


class ExchangeSample(Instrument):
    def __init__(self, values_per_round: float) -> None:
        # Stripping a message takes longer than sending a small one, and keeping large ones would raise the peak memory.
        self._keeps_payloads = values_per_round <= _MOST_VALUES_KEPT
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
        self._lost[envelope.sender, envelope.recipient, type(envelope.message), envelope.message.round] = reason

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
        everyone = {name for each in self._sent for name in each[:2]}
        actors = []
        for role in ("client", "server"):
            names = sorted((name for name in everyone if role_of(name) == role), key=index_of)
            actors.append(sorted(sorted(names, key=lambda name: name not in notable)[:_ACTORS_PER_ROLE], key=index_of))
        shown = [*actors[0], *actors[1], PARAMETER_SERVER]
        of_this_round = (each for each in self._sent if each.message.round == record["round"])
        messages = [self._line(each) for each in of_this_round if each.sender in shown and each.recipient in shown]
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
        sender, recipient, message, sent_at, arrives_at = envelope
        kind = message.kind if isinstance(message, _Stripped) else type(message)
        return {
            "sender": sender,
            "recipient": recipient,
            "kind": kind.__name__,
            "sent_ms": sent_at / 1000,
            "arrives_ms": arrives_at / 1000,
            "fate": self._lost.get((sender, recipient, kind, message.round), "delivered"),
        }
