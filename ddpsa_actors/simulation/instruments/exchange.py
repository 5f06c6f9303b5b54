"""Keeps the messages of one round for the report to draw: the first troubled round, or else the first."""

from typing import Any

from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of

_ACTORS_PER_ROLE = 5
_FIELDS = ("sender", "recipient", "kind", "sent_ms", "arrives_ms", "fate")


class ExchangeSample(Observer):
    remembers = ("sample",)

    def __init__(self) -> None:
        self.sample: dict[str, Any] = {}
        self._sent: list[tuple[str, str, type, int, int, int]] = []
        self._lost: dict[tuple[str, str, type, int], str] = {}
        self._down: set[tuple[str, int]] = set()

    def sent(self, envelope: Envelope) -> None:
        sender, recipient, message, sent_at, arrives_at = envelope
        self._sent.append((sender, recipient, type(message), message.round, sent_at, arrives_at))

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
        messages = [
            (
                sender,
                recipient,
                kind.__name__,
                sent / 1000,
                arrives / 1000,
                self._lost.get((sender, recipient, kind, round), "delivered"),
            )
            for sender, recipient, kind, round, sent, arrives in self._sent
            if sender in shown and recipient in shown and round == record["round"]
        ]
        return {
            **{key: record[key] for key in ("round", "status", "reason")},
            "left_out": {name: why for name, why in record["left_out"].items() if name in shown},
            "ended_ms": 1000 * record["virtual_seconds"],
            "actors": shown,
            "actors_in_all": len(everyone),
            "down": [name for name in down if name in shown],
            "messages": [dict(zip(_FIELDS, each, strict=True)) for each in messages],
        }
