"""The multi-server protocol in buffered rounds. A share needs no cohort, so it can wait at its server for any sum.

parameter server -> servers   Awaited         the open invitations, as a round begins and when one is overdue
client -> each server         Share           as ever
server -> parameter server    Arrivals        whose shares have come, in answer and once it holds a buffer's worth
parameter server -> servers   BufferRequest   one set of updates, each with its staleness
server -> parameter server    ShareSum        the weighted sum of those shares, which it then forgets
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, reduce
from heapq import nlargest
from itertools import islice
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.federation.buffering import BufferedProtocol, BufferingParameterServer, CappedPart, Declines
from ddpsa_actors.federation.events import ServerNoise
from ddpsa_actors.federation.messages import (
    BYTES_PER_CLIENT_ID,
    Deadline,
    GlobalModel,
    MessageChecks,
    NamesClients,
    Route,
)
from ddpsa_actors.federation.protocol import ClientPart, Phases, Roles, Wait
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.invariants.buffering import BUFFERED_INVARIANTS, SummedOnce
from ddpsa_actors.invariants.invariant import is_admissible
from ddpsa_actors.protocols.multi_server.invariants import MULTI_SERVER_INVARIANTS
from ddpsa_actors.protocols.multi_server.messages import Share, ShareSum, SumRequest
from ddpsa_actors.protocols.multi_server.protocol import MultiServer, Server
from ddpsa_actors.runtime.actor import Port
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of


def _are_counts(numbers: Any, clients: tuple[str, ...]) -> bool:
    return type(numbers) is tuple and len(numbers) == len(clients) and {int}.issuperset(map(type, numbers))


@dataclass(frozen=True, slots=True, eq=False)
class NamesUpdates(NamesClients):
    rounds: tuple[int, ...]
    """The round of each client's invitation."""

    @property
    def payload_bytes(self) -> int:
        """Returns eight bytes for each update that it names."""
        return 2 * self._bytes_of_names()

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return checks.are_clients(self.clients) and _are_counts(self.rounds, self.clients)


@dataclass(frozen=True, slots=True, eq=False)
class Inquiry(NamesUpdates):
    asked_at: int | None
    """When the parameter server asked, or None in a report that it did not ask for."""

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return super(Inquiry, self).is_well_formed(checks) and type(self.asked_at) in (int, type(None))


@dataclass(frozen=True, slots=True, eq=False)
class Awaited(Inquiry):
    """The parameter server asks what a server holds. The server forgets shares of earlier rounds that are not named."""

    ROUTE = Route(PARAMETER_SERVER, "server")


@dataclass(frozen=True, slots=True, eq=False)
class Arrivals(Inquiry):
    """A server tells the parameter server of shares that it holds."""

    ROUTE = Route("server", PARAMETER_SERVER)


@dataclass(frozen=True, slots=True, eq=False)
class BufferRequest(SumRequest):
    """The parameter server names the updates that a server is to sum, with the round and the staleness of each."""

    ROUTE = Route(PARAMETER_SERVER, "server", begins="sums")

    rounds: tuple[int, ...]
    staleness: tuple[int, ...]

    @property
    def payload_bytes(self) -> int:
        """Returns the size of the names and the bounds, and eight more bytes for each update."""
        return super(BufferRequest, self).payload_bytes + 2 * BYTES_PER_CLIENT_ID * len(self.rounds)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        is_request = super(BufferRequest, self).is_well_formed(checks)
        return is_request and _are_counts(self.rounds, self.clients) and _are_counts(self.staleness, self.clients)


class BufferingServer(Server):
    """This is the server of buffered rounds. It keeps each share until that is summed, or no longer awaited."""

    remembers = ("rounds", "_reported", "_is_about_to_report")
    _is_about_to_report = False
    rounds: dict[str, int]
    """The round of each client's latest share. It outlasts the share, which so cannot come again."""

    def __init__(self, name: str, network: Port, setup: Setup) -> None:
        self.shares, self.rounds, self._reported = {}, {}, 0
        super().__init__(name, network, setup)
        assert isinstance(setup.protocol, BufferedProtocol)
        self._protocol, self._buffer = setup.protocol, setup.protocol.buffers.fixed_size

    def begin(self, round: int) -> None:
        """Starts this round with the shares that it holds, of which the parameter server knows nothing yet."""
        self.round, self.cohort, self.has_summed, self._reported = round, None, False, 0

    async def receive(self, sender: str, message: Message) -> None:
        """Takes a share of any round. Other messages count only in the latest."""
        if message.round > self.round:
            self.begin(message.round)
        if isinstance(message, Share):
            self.on_share(sender, message)
        elif isinstance(message, Deadline):
            self.report_holdings()
        elif message.round < self.round:
            self.ignore(message, "late")
        elif isinstance(message, Awaited):
            self._answer(message)
        elif isinstance(message, BufferRequest):
            self.on_request(message)
        else:
            self.ignore(message, "unexpected")

    def _answer(self, asked: Awaited) -> None:
        rounds, now, awaited = self.rounds, self.round, dict(zip(asked.clients, asked.rounds, strict=True))
        for client in [each for each in self.shares if now != rounds[each] != awaited.get(each)]:
            del self.shares[client]
        self._reported = 0
        self.report_holdings(asked.asked_at)

    def on_share(self, client: str, share: Share) -> None:
        """Keeps a client's share in place of any earlier one."""
        if share.round <= self.rounds.get(client, 0):
            self.ignore(share, "repeated" if share.round == self.rounds[client] else "late")
            return
        if client in self.shares:
            del self.shares[client]
            self._reported = 0
        self.shares[client], self.rounds[client] = share.payload, share.round
        if len(self.shares) >= self._buffer and not self.has_summed and not self._is_about_to_report:
            self._is_about_to_report = True
            self.set_alarm(self.now, Deadline(self.round))  # It rings once all the shares of this instant are in.

    def report_holdings(self, asked_at: int | None = None) -> None:
        """Tells the parameter server of the shares that are new since the last report, or of all if it asked."""
        self._is_about_to_report = False
        clients = tuple(islice(self.shares, self._reported, None))
        if not self.has_summed and (clients or asked_at is not None):
            rounds = tuple(map(self.rounds.__getitem__, clients))
            self.send(PARAMETER_SERVER, Arrivals(self.round, clients, rounds, asked_at))
            self._reported = len(self.shares)

    def on_request(self, request: Any) -> None:
        """Sends the weighted sum, with any noise share. It works out the weights itself, so none exceeds 1."""
        weights = self._weights_for(request)
        if self.has_summed:
            self.ignore(request, "repeated")
        elif len(weights) < max(1, self.setup.min_clients, len(request.clients)):
            self.ignore(request, "unexpected")
        else:
            total = self.weighted_sum_of(weights)
            if self.setup.plan.has_server_noise:
                total = self.scheme.ring.add(total, self._encoded_noise(request.bounds))
            self.send(PARAMETER_SERVER, ShareSum(self.round, total, bits=self.scheme.bits))
            self.has_summed = True
            self.shares = {client: share for client, share in self.shares.items() if client not in weights}

    def _weights_for(self, request: BufferRequest) -> dict[str, int]:
        """Returns a whole number for each named update that it holds, and whose staleness is possible and allowed."""
        protocol, most = self._protocol, self._protocol.buffers.max_staleness
        allowed = (each for each in set(request.staleness) if each >= 0)
        whole = {each: round(protocol.weight_scale * protocol.weight_of(each)) for each in allowed}
        return {
            client: whole[staleness]
            for client, invited, staleness in zip(request.clients, request.rounds, request.staleness, strict=True)
            if client in self.shares and self.rounds[client] == invited
            if 0 <= staleness <= min(most, self.round - invited)
        }

    def weighted_sum_of(self, weights: dict[str, int]) -> Words:
        """Returns the sum of these clients' shares, each times its whole number."""
        ring, alike = self.scheme.ring, defaultdict(set)
        for client, weight in weights.items():
            alike[weight].add(client)
        return reduce(ring.add, (ring.scale(self.sum_of(clients), weight) for weight, clients in alike.items()))

    def _encoded_noise(self, bounds: Floats) -> Words:
        """The noise must reach the last bit of the weighted sum, or its remainders would show stale updates."""
        noise, scale, ring = self.noise(bounds), self._protocol.weight_scale, self.scheme.ring
        encoded = self.setup.encoding.encode_sum(noise * scale)
        if scale > 1:  # Large floats end in zeros.
            words = self.setup.streams.words("server-noise/last-bits", [index_of(self.name)], self.round, len(noise))
            encoded = ring.add(encoded, ring.from_signed((words[0] % np.uint64(scale)).astype(np.int64) - scale // 2))
        self.report(ServerNoise(self.round, noise, encoded))
        return encoded


class AskedForOnce(SummedOnce):
    """No update is in two sums, or asked for twice."""

    def sent(self, envelope: Envelope) -> None:
        if isinstance(request := envelope.message, BufferRequest) and is_admissible(envelope, self.simulation):
            self.require_first_use(zip(request.clients, request.rounds, strict=True), request.round)


class BufferedMultiServer(BufferedProtocol, MultiServer):
    messages = Awaited, GlobalModel, Share, Declines, Arrivals, BufferRequest, ShareSum
    invariants = *MULTI_SERVER_INVARIANTS, *BUFFERED_INVARIANTS, AskedForOnce

    def parties(self) -> Roles:
        return {"server": (BufferingServer, self.scenario.servers)}

    @cached_property
    def holders_needed(self) -> int:  # type: ignore[override]
        return self.threshold

    def client_part(self) -> ClientPart:
        return CappedPart(super().client_part(), self.buffers.max_participations)

    def announce(self, parameter_server: BufferingParameterServer) -> None:
        parameter_server.held = {}  # A server that is down then holds nothing.
        self.inquire(parameter_server)

    def inquire(self, parameter_server: BufferingParameterServer) -> None:
        open, now = parameter_server.invitations, parameter_server.now
        rounds = tuple(each.round for each in open.values())
        parameter_server.broadcast(self.servers, Awaited(parameter_server.round, tuple(open), rounds, now))
        parameter_server.asked_at = now

    def known_until(self, parameter_server: BufferingParameterServer) -> int:
        return min(nlargest(self.threshold, (parameter_server.answered.get(each, -1) for each in self.servers)))

    def hear(self, parameter_server: BufferingParameterServer, sender: str, message: Message) -> bool:
        if not isinstance(message, Arrivals) or message.round != parameter_server.round:
            return False
        open, named = parameter_server.invitations, zip(message.clients, message.rounds, strict=True)
        awaited = {client: round for client, round in named if client in open and open[client][0] == round}
        parameter_server.held.setdefault(sender, {}).update(awaited)
        if message.asked_at is not None:
            parameter_server.answered[sender] = max(message.asked_at, parameter_server.answered.get(sender, -1))
        return True

    def aggregate(self, parameter_server: Any, request: GlobalModel) -> Phases[Words]:
        rounds, staleness, _ = zip(*parameter_server.terms.values(), strict=True)
        bounds = parameter_server.bounds if parameter_server.plan.has_server_noise else None
        asked = BufferRequest(parameter_server.round, parameter_server.included, rounds, staleness, bounds=bounds)
        parameter_server.broadcast(self.servers, asked)
        replies = yield Wait(ShareSum, self.servers, self.threshold)
        self._require_enough("sum", self.servers, replies)
        return self.scheme.reconstruct({index_of(server): each.payload for server, each in replies.items()})
