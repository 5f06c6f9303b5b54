"""Counts what crosses the network."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.names import role_of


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


class TrafficMeter(Observer):
    remembers = ("_totals", "_most_values")

    def __init__(self) -> None:
        self._totals: dict[str, int] = {}
        self._most_values = 0
        self._dropped: Counter[str] = Counter()
        self._uploads: dict[tuple[str, int], int] = defaultdict(int)
        self._links: dict[tuple[str, str], int] = defaultdict(int)
        self._messages = 0

    def sent(self, envelope: Envelope) -> None:
        self._messages += 1
        role = role_of(envelope.sender)
        self._links[role, role_of(envelope.recipient)] += envelope.nbytes
        if role == "client":
            self._uploads[envelope.sender, envelope.message.round] += envelope.message.value_count

    def lost(self, envelope: Envelope, reason: str) -> None:
        self._dropped["lost"] += 1

    def ignored(self, actor: str, message: Message, reason: str) -> None:
        self._dropped[f"ignored/{reason}"] += 1

    def close_round(self) -> dict[str, Any]:
        """The traffic since the last call."""
        self._most_values = max([self._most_values, *self._uploads.values()])
        links = {f"link/{sender}>{recipient}": count for (sender, recipient), count in self._links.items()}
        counts = {"messages": self._messages, **links, **self._dropped}
        for key, count in counts.items():
            self._totals[key] = self._totals.get(key, 0) + count
        self._dropped, self._uploads, self._links, self._messages = Counter(), defaultdict(int), defaultdict(int), 0
        return _grouped(counts)

    def totals(self) -> Traffic:
        return Traffic(self._most_values, **_grouped(self._totals))


def _grouped(counts: dict[str, int]) -> dict[str, Any]:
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
