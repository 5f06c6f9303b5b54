"""The messages of the multi-server protocol, in the order of a round."""

import operator
from dataclasses import dataclass, field
from typing import Any

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.federation.messages import (
    BYTES_PER_CLIENT_ID,
    CarriesVector,
    MessageChecks,
    NamesClients,
    Route,
    is_time,
    size_of,
)
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.sharing.schemes import Payload


@dataclass(frozen=True, slots=True, eq=False)
class Opening(NamesClients):
    """The parameter server tells a server to expect shares from this cohort until the virtual time `due`."""

    ROUTE = Route(PARAMETER_SERVER, "server", deadlines=1)

    due: int
    key: bytes | None = field(default=None, kw_only=True, repr=False)
    """A secret for the servers, if a defence needs one. No client may learn it."""

    @property
    def payload_bytes(self) -> int:
        """Returns the size of the names and the key."""
        return self._bytes_of_names() + size_of(self.key)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return is_time(self.due) and checks.are_clients(self.clients)


@dataclass(frozen=True, slots=True, eq=False)
class Share(CarriesVector):
    """A client sends a server one share of its noisy update: [length] ring elements, or the seed of them."""

    ROUTE = Route("client", "server", deadlines=1, carries="share")

    payload: Payload
    bits: int = field(default=64, repr=False)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return checks.scheme is not None and checks.scheme.is_share(self.payload)


@dataclass(frozen=True, slots=True, eq=False)
class Holdings(NamesClients):
    """A server tells the parameter server whose shares it holds."""

    ROUTE = Route("server", PARAMETER_SERVER, deadlines=2, begins="agreement")
    rejected: tuple[str, ...] | None = field(default=None, kw_only=True, repr=False)
    """The clients whose proofs failed, under `defences.max_norm`."""

    @property
    def payload_bytes(self) -> int:
        """Returns four bytes for each client that it names."""
        return self._bytes_of_names() + BYTES_PER_CLIENT_ID * operator.length_hint(self.rejected)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return checks.are_clients(self.clients) and (self.rejected is None or checks.are_clients(self.rejected))


@dataclass(frozen=True, slots=True, eq=False)
class SumRequest(NamesClients):
    """The parameter server names the one set of clients whose shares a server is to sum."""

    ROUTE = Route(PARAMETER_SERVER, "server", begins="sums", can_diverge=True)

    bounds: Floats | None = field(default=None, kw_only=True, repr=False)
    """The round's [groups] bounds, if the servers add noise."""

    @property
    def payload_bytes(self) -> int:
        """Returns the size of the names and the bounds."""
        return self._bytes_of_names() + size_of(self.bounds)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        bounds: Any = self.bounds
        if checks.plan.has_server_noise and not (checks.are_bounds(bounds) and bounds.min() > 0):
            return False
        return checks.are_clients(self.clients)


@dataclass(frozen=True, slots=True, eq=False)
class ShareSum(CarriesVector):
    """A server sends the parameter server the sum of those clients' shares, as [length] ring elements."""

    ROUTE = Route("server", PARAMETER_SERVER, carries="sum")

    payload: Words

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return checks.scheme is not None and checks.scheme.is_vector(self.payload)
