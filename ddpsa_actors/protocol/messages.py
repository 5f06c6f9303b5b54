"""Everything that one party ever tells another, in the order of a round."""

from dataclasses import dataclass

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.sharing.schemes import Payload

_BYTES_PER_CLIENT_ID = 4


@dataclass(frozen=True, slots=True, eq=False)
class _NamesClients(Message):
    clients: tuple[str, ...]

    @property
    def payload_bytes(self) -> int:
        return _BYTES_PER_CLIENT_ID * len(self.clients)


@dataclass(frozen=True, slots=True, eq=False)
class _CarriesVector(Message):
    payload: Payload | Floats

    @property
    def value_count(self) -> int:
        return 0 if isinstance(self.payload, bytes) else self.payload.size

    @property
    def payload_bytes(self) -> int:
        return len(self.payload) if isinstance(self.payload, bytes) else self.payload.nbytes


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

    @property
    def payload_bytes(self) -> int:
        return self.weights.nbytes + (0 if self.bounds is None else self.bounds.nbytes)


@dataclass(frozen=True, slots=True, eq=False)
class Share(_CarriesVector):
    """Client to server: one share of its noisy update."""

    payload: Payload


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
