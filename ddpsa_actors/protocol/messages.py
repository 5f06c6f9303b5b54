"""Everything that one party ever tells another, in the order of a round."""

import operator
from dataclasses import dataclass, field, fields

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.sharing.schemes import Payload

_BYTES_PER_CLIENT_ID = 4


def _size_of(content: object) -> int:
    """A malformed message is measured too, on its way to being ignored."""
    return content.nbytes if isinstance(content, np.ndarray) else len(content) if isinstance(content, bytes) else 0


@dataclass(frozen=True, slots=True, eq=False)
class _NamesClients(Message):
    clients: tuple[str, ...]

    @property
    def payload_bytes(self) -> int:
        return _BYTES_PER_CLIENT_ID * operator.length_hint(self.clients)


@dataclass(frozen=True, slots=True, eq=False)
class _CarriesVector(Message):
    payload: Payload | Floats
    bits: int = field(default=64, kw_only=True, repr=False)
    """On the wire, a narrow ring's values are packed to this width."""
    tags: Words | None = field(default=None, kw_only=True, repr=False)
    """Shared and summed like the payload, if sums are verified by tags."""
    digest: bytes | None = field(default=None, kw_only=True, repr=False)
    """Of what the client was sent, if servers compare that."""

    @property
    def value_count(self) -> int:
        return self.payload.size if isinstance(self.payload, np.ndarray) else 0

    @property
    def payload_bytes(self) -> int:
        if self.tags is None and self.digest is None:
            return self._packed(self.payload)
        return self._packed(self.payload) + self._packed(self.tags) + _size_of(self.digest)

    def _packed(self, content: object) -> int:
        if isinstance(content, np.ndarray) and type(self.bits) is int and self.bits != 64:
            return -(-content.size * self.bits // 8)
        return _size_of(content)


@dataclass(frozen=True, slots=True, eq=False)
class Opening(_NamesClients):
    """Parameter server to server: expect shares from this cohort until `due`."""

    due: int


@dataclass(frozen=True, slots=True, eq=False)
class GlobalModel(Message):
    """Parameter server to client. `bounds` is None unless all clients clip alike."""

    weights: Floats
    bounds: Floats | None
    due: int
    key: bytes | None = field(default=None, kw_only=True, repr=False)
    """For tags, if sums are verified by them. No server may learn it."""

    @property
    def payload_bytes(self) -> int:
        return _size_of(self.weights) + _size_of(self.bounds) + _size_of(self.key)


@dataclass(frozen=True, slots=True, eq=False, init=False)
class Share(_CarriesVector):
    """Client to server: one share of its noisy update."""

    payload: Payload

    def __init__(
        self, round: int, payload: Payload, bits: int = 64, tags: Words | None = None, digest: bytes | None = None
    ) -> None:
        # Most messages are shares, and a frozen dataclass's own constructor takes three times as long.
        _set_round(self, round)
        _set_payload(self, payload)
        _set_bits(self, bits)
        _set_tags(self, tags)
        _set_digest(self, digest)


_set_round, _set_payload, _set_bits, _set_tags, _set_digest = (
    getattr(Share, each.name).__set__ for each in fields(Share)
)


@dataclass(frozen=True, slots=True, eq=False)
class PlainUpdate(_CarriesVector):
    """Client to parameter server, when there is no secret sharing: the noisy update itself."""

    payload: Floats


@dataclass(frozen=True, slots=True, eq=False)
class Holdings(_NamesClients):
    """Server to parameter server: whose shares it holds."""


@dataclass(frozen=True, slots=True, eq=False)
class SumRequest(_NamesClients):
    """Parameter server to server: the one set of clients to sum."""

    bounds: Floats | None = field(default=None, kw_only=True, repr=False)
    """The round's, if the servers add noise."""

    @property
    def payload_bytes(self) -> int:
        return _BYTES_PER_CLIENT_ID * operator.length_hint(self.clients) + _size_of(self.bounds)


@dataclass(frozen=True, slots=True, eq=False)
class ShareSum(_CarriesVector):
    """Server to parameter server: the sum of those clients' shares."""

    payload: Words


@dataclass(frozen=True, slots=True, eq=False)
class Deadline(Message):
    """An alarm: stop waiting."""


@dataclass(frozen=True, slots=True, eq=False)
class NextRound(Message):
    """An alarm: open this round."""


@dataclass(frozen=True, slots=True, eq=False)
class Garbled(Message):
    """Stands for something that was sent and cannot be kept as it is. It reaches no actor."""
