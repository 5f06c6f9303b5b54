"""Counts what crosses the network."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

from ddpsa_actors.rounds.messages import is_upload
from ddpsa_actors.runtime.messages import HEADER_BYTES, Envelope, Message
from ddpsa_actors.runtime.observer import Collector
from ddpsa_actors.scenario.names import PARAMETER_SERVER, role_of

_ROLES = {role[0]: role for role in ("client", "server", PARAMETER_SERVER)}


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


class TrafficMeter(Collector):
    def __init__(self, messages_per_upload: int = 0) -> None:
        """`messages_per_upload` is 0 unless each client sends that many messages at once, and nothing else."""
        self._messages_per_upload = messages_per_upload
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
        measured, size, links = None, 0, self._links
        for sender, recipient, message, _, _ in envelopes:
            if message is not measured:  # A broadcast is one message.
                measured, size = message, HEADER_BYTES + message.payload_bytes
            links[_ROLES[sender[0]]][_ROLES[recipient[0]]] += size
            if sender[0] == "c":
                self._uploads[message.round][sender] += message.value_count

    def _alike_uploads(self, envelopes: Sequence[Envelope]) -> int:
        """How many, if these are the whole uploads of several stock clients. One then stands for all."""
        if not 0 < self._messages_per_upload < len(envelopes) or not is_upload(envelopes[0].message):
            return 0
        senders = set(map(itemgetter(0), envelopes))
        are_whole = len(senders) * self._messages_per_upload == len(envelopes)
        return len(senders) if are_whole and role_of(max(senders)) == "client" else 0

    def lost(self, envelope: Envelope, reason: str) -> None:
        self._dropped["lost"] += 1

    def ignored(self, actor: str, message: Message, reason: str) -> None:
        self._dropped[f"ignored/{reason}"] += 1

    def close_round(self) -> dict[str, Any]:
        """The traffic since the last call."""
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
