"""The messages of SecAgg+, in the order of a round. In each stage the parameter server asks, and a client answers."""

import operator
from dataclasses import dataclass, field
from typing import Any

from ddpsa_actors.arrays import Words
from ddpsa_actors.federation.messages import (
    BYTES_PER_CLIENT_ID,
    CarriesVector,
    CheckedMessage,
    GlobalModel,
    MessageChecks,
    Route,
    is_bytes,
    is_time,
    size_of,
)
from ddpsa_actors.protocols.secagg.primitives import KEY_BYTES, SEALED_BYTES, SHARE_BYTES
from ddpsa_actors.scenario.names import PARAMETER_SERVER

ByClient = dict[str, bytes]


def _size_of_table(table: Any) -> int:
    values = table.values() if isinstance(table, dict) else ()
    return sum(BYTES_PER_CLIENT_ID + size_of(each) for each in values)


def _is_table(table: Any, entry_bytes: int, checks: MessageChecks) -> bool:
    return (
        type(table) is dict
        and checks.are_clients(tuple(table))
        and all(is_bytes(each, entry_bytes) for each in table.values())
    )


@dataclass(frozen=True, slots=True, eq=False)
class KeysRequest(CheckedMessage):
    """The parameter server opens the round, and asks a client for its public keys by the virtual time `due`."""

    ROUTE = Route(PARAMETER_SERVER, "client", deadlines=1)
    due: int

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return is_time(self.due)


@dataclass(frozen=True, slots=True, eq=False)
class PublicKeys(CheckedMessage):
    """A client sends two fresh public keys, end to end: one for masks, and one for sealing shares."""

    ROUTE = Route("client", PARAMETER_SERVER, deadlines=1)
    keys: bytes

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return is_bytes(self.keys, 2 * KEY_BYTES)


@dataclass(frozen=True, slots=True, eq=False)
class NeighbourKeys(CheckedMessage):
    """The parameter server sends a client its neighbours' public keys. The i-th of them is to get the i-th share."""

    ROUTE = Route(PARAMETER_SERVER, "client", deadlines=2)
    keys: ByClient
    threshold: int
    due: int

    @property
    def payload_bytes(self) -> int:
        return _size_of_table(self.keys)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return is_time(self.due) and type(self.threshold) is int and _is_table(self.keys, 2 * KEY_BYTES, checks)


@dataclass(frozen=True, slots=True, eq=False)
class SealedShares(CheckedMessage):
    """A client sends, encrypted for each neighbour, a Shamir share of its seed and one of its secret mask key."""

    ROUTE = Route("client", PARAMETER_SERVER, deadlines=2)
    sealed: ByClient

    @property
    def payload_bytes(self) -> int:
        return _size_of_table(self.sealed)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return _is_table(self.sealed, SEALED_BYTES, checks)


@dataclass(frozen=True, slots=True, eq=False)
class InputRequest(GlobalModel):
    """The parameter server sends a client the model, with the shares that its neighbours sealed for it, by sender."""

    ROUTE = Route(PARAMETER_SERVER, "client", deadlines=3, begins="download", can_diverge=True)
    sealed: ByClient = field(default_factory=dict, kw_only=True, repr=False)

    @property
    def payload_bytes(self) -> int:
        return size_of(self.weights) + size_of(self.bounds) + _size_of_table(self.sealed)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return GlobalModel.is_well_formed(self, checks) and _is_table(self.sealed, SEALED_BYTES, checks)


@dataclass(frozen=True, slots=True, eq=False)
class MaskedInput(CarriesVector):
    """A client sends its encoded update under its own mask and those that it shares with its neighbours."""

    ROUTE = Route("client", PARAMETER_SERVER, deadlines=3, carries="share")
    payload: Words

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return checks.scheme is not None and checks.scheme.is_vector(self.payload)


@dataclass(frozen=True, slots=True, eq=False)
class UnmaskRequest(CheckedMessage):
    """The parameter server tells a client which of its neighbours are in the sum, and which dropped out before it."""

    ROUTE = Route(PARAMETER_SERVER, "client", begins="sums")
    included: tuple[str, ...]
    dropped: tuple[str, ...]
    due: int

    @property
    def payload_bytes(self) -> int:
        return BYTES_PER_CLIENT_ID * (operator.length_hint(self.included) + operator.length_hint(self.dropped))

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return is_time(self.due) and checks.are_clients(self.included) and checks.are_clients(self.dropped)


@dataclass(frozen=True, slots=True, eq=False)
class RevealedShares(CheckedMessage):
    """A client reveals its share of each included neighbour's seed, and of each dropped neighbour's mask key."""

    ROUTE = Route("client", PARAMETER_SERVER)
    of_seeds: ByClient
    of_keys: ByClient

    @property
    def payload_bytes(self) -> int:
        return _size_of_table(self.of_seeds) + _size_of_table(self.of_keys)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return _is_table(self.of_seeds, SHARE_BYTES, checks) and _is_table(self.of_keys, SHARE_BYTES, checks)


REQUESTS = KeysRequest, NeighbourKeys, InputRequest, UnmaskRequest
MESSAGES = (
    KeysRequest,
    PublicKeys,
    NeighbourKeys,
    SealedShares,
    InputRequest,
    MaskedInput,
    UnmaskRequest,
    RevealedShares,
)
