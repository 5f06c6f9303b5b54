"""The multi-server protocol: each client splits its update into shares, and no server sees more than one of them.

    parameter server -> servers   Opening       the cohort
    parameter server -> clients   GlobalModel   the weights and the bounds
    client -> each server         Share         one share of its update, by the first deadline
    server -> parameter server    Holdings      whose shares it holds, by the second
    parameter server -> servers   SumRequest    the one set of clients to sum
    server -> parameter server    ShareSum      the sum of those shares, within two more

Sharing is linear, so the servers' sums are shares of the sum of the updates, and `scheme.threshold` of them open it. A
client that reached only some servers would turn that into garbage, which is why the servers first agree on a set.

A message reaches a party only if it is well formed, comes from the role that sends its kind, and is of a round that has
begun. A scenario has no defences unless it asks for some, so a reader can at first skip every loop over them.
"""

import copy
import logging
import math
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import combinations, filterfalse
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.federation.events import Prepared, ServerNoise, Update
from ddpsa_actors.federation.messages import CheckedMessage, Deadline, GlobalModel, route_of
from ddpsa_actors.federation.private_sum import Client, ParameterServer
from ddpsa_actors.federation.protocol import Aborted, ClientPart, Phases, Protocol, Reader, Roles, Wait
from ddpsa_actors.federation.setup import NO_OPTIONS, Setup
from ddpsa_actors.privacy.guarantee import Trust
from ddpsa_actors.protocols.multi_server.defences import DefendedPart, MultiServerDefence
from ddpsa_actors.protocols.multi_server.invariants import MULTI_SERVER_INVARIANTS
from ddpsa_actors.protocols.multi_server.messages import Holdings, Opening, Share, ShareSum, SumRequest
from ddpsa_actors.protocols.multi_server.reader import ShareReader
from ddpsa_actors.runtime.actor import Actor, Port
from ddpsa_actors.runtime.messages import Message, Outbox
from ddpsa_actors.runtime.state import State, merged_state
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.scenario.names import PARAMETER_SERVER, as_set, index_of
from ddpsa_actors.sharing.encoding import nearest
from ddpsa_actors.sharing.schemes import Payload, Scheme, Shares

_MOST_COMBINATIONS = 2000


class MultiServer(Protocol):
    messages: ClassVar[tuple[type[CheckedMessage], ...]] = Opening, GlobalModel, Share, Holdings, SumRequest, ShareSum
    invariants: ClassVar[tuple[type[Any], ...]] = MULTI_SERVER_INVARIANTS
    scheme: Scheme
    defences: Sequence[MultiServerDefence]

    def parties(self) -> Roles:
        return {"server": (Server, self.scenario.servers)}

    def trust(self) -> Trust:
        return Trust(threshold=self.scenario.servers_needed)

    def aggregate(self, parameter_server: ParameterServer, request: GlobalModel) -> Phases[Words]:
        cohort, opening = parameter_server.cohort, Opening(request.round, parameter_server.cohort, request.due)
        for defence in self.defences:
            opening, request = defence.at_opening(opening, request, parameter_server.setup.streams)
        parameter_server.broadcast(self.servers, opening)
        parameter_server.broadcast(cohort, request)

        replies = yield Wait(Holdings, self.servers, len(self.servers))
        holders = self._settle_on_clients(parameter_server, replies)
        bounds = parameter_server.bounds if parameter_server.plan.has_server_noise else None
        parameter_server.broadcast(holders, SumRequest(request.round, parameter_server.included, bounds=bounds))

        has_spare_sums = self.threshold > self.scheme.threshold
        replies = yield Wait(ShareSum, holders, len(holders) if has_spare_sums else self.threshold)
        self._require_enough("sum", parameter_server.asked, replies)
        sums = {index_of(server): reply for server, reply in replies.items()}
        for defence in self.defences:
            sums = defence.checked_sums(parameter_server, sums, request.key)
        return self.scheme.reconstruct({server: each.payload for server, each in sums.items()})

    def _settle_on_clients(self, parameter_server: ParameterServer, replies: dict[str, Holdings]) -> list[str]:
        """Includes one set of clients, and returns the servers that hold all of their shares."""
        for defence in self.defences:
            defence.at_holdings(parameter_server, replies)
        self._require_enough("holdings", self.servers, replies)
        holdings = {server: as_set(tuple(reply.clients)) for server, reply in replies.items()}
        agreed = parameter_server.agree(holdings)
        missing = filterfalse(agreed.__contains__, parameter_server.cohort)
        parameter_server.left_out = {client: self._why_left_out(client, holdings) for client in missing}
        for defence in self.defences:
            parameter_server.left_out = defence.left_out(parameter_server.left_out, replies)
        parameter_server.include(agreed)
        return [server for server in self.servers if server in holdings and agreed <= holdings[server]]

    def agree(self, holdings: Mapping[str, frozenset[str]]) -> frozenset[str]:
        return agreed_clients(holdings, self.threshold)

    @cached_property
    def threshold(self) -> int:
        """Returns the fewest servers with which a round completes."""
        return self.scheme.threshold + sum(each.redundant_sums for each in self.defences)

    def _require_enough(self, what: str, asked: Collection[str], replies: Collection[str]) -> None:
        if len(replies) < self.threshold:
            silent = ", ".join(server for server in self.servers if server in asked and server not in replies)
            purpose = ", or the sum is unverifiable" if self.threshold > self.scheme.threshold else ""
            raise Aborted(f"no {what} came from {silent} in time, and {self.threshold} servers are needed{purpose}")

    def _why_left_out(self, client: str, holdings: Mapping[str, frozenset[str]]) -> str:
        lacking = [server for server in self.servers if server in holdings and client not in holdings[server]]
        return (
            f"its share did not reach {'any server' if len(lacking) == len(holdings) else ', '.join(lacking)} in time"
        )

    def client_part(self) -> ClientPart:
        part: ClientPart = self._sends_shares
        for defence in self.defences:
            part = DefendedPart(part, copy.copy(defence))
        return part

    @cached_property
    def _sends_shares(self) -> ClientPart:
        return SendsShares(self.servers, self.scheme.bits)  # It has no state, so all clients have this one.

    def attachments(self, prepared: Prepared, encoded: Words, key: bytes | None, streams: RandomSource) -> Shares:
        return [of_server for each in self.defences for of_server in each.attachments(prepared, encoded, key, streams)]

    def reader(self, setup: Setup) -> Reader:
        return ShareReader(self.scheme, setup)


class SendsShares(ClientPart):
    def __init__(self, servers: Sequence[str], bits: int) -> None:
        self._servers, self._bits = servers, bits

    def uploads(self, client: Client, update: Update) -> Outbox:
        round, shares, bits = client.round, update.shares, self._bits
        return [(server, Share(round, shares[place], bits)) for place, server in enumerate(self._servers)]


class Server(Actor):
    """An intermediate server holds one share of each update. Derive from it to change what it keeps, sums or sends."""

    remembers: ClassVar[tuple[str, ...]] = ("round", "cohort", "shares", "has_reported", "has_summed")
    setup: Setup
    options: Mapping[str, Any] = NO_OPTIONS
    """The scenario's `actors.options`."""
    scheme: Scheme
    shares: dict[str, Payload]
    """The round's shares, by client."""
    _cohort: tuple[str, ...] | None
    _invited: frozenset[str]
    _defences: list[MultiServerDefence]

    def __init__(self, name: str, network: Port, setup: Setup) -> None:
        super().__init__(name, network)
        assert isinstance(setup.protocol, MultiServer)
        self.setup, self.scheme = setup, setup.protocol.scheme
        setup.give_options_to(self)
        self._defences = list(map(copy.copy, setup.protocol.defences))
        self.begin(setup.schedule.first - 1)

    def begin(self, round: int) -> None:
        """Forgets the earlier round, and starts this one with no cohort and no shares."""
        self.round, self.cohort, self.shares = round, None, {}
        self.has_reported = self.has_summed = False
        self.cancel_alarm()
        for defence in self._defences:
            defence.begin()

    @property
    def cohort(self) -> tuple[str, ...] | None:
        """Returns the round's cohort, or None until the `Opening` comes."""
        return self._cohort

    @cohort.setter
    def cohort(self, clients: tuple[str, ...] | None) -> None:
        self._cohort, self._invited = clients, as_set(tuple(clients)) if clients else frozenset()

    async def receive(self, sender: str, message: Message) -> None:
        """Hands a message of the current round to its `on_` method. One of a later round begins that round."""
        # A share may overtake the opening, and a server that was down may have missed any number of rounds.
        if (round := message.round) > self.round and route_of(message).recipient == "server":
            self.begin(round)
        if round < self.round:
            self.ignore(message, "late")
        elif isinstance(message, Share):
            self.on_share(sender, message)
        elif isinstance(message, Opening):
            self.on_opening(message)
        elif isinstance(message, Deadline):
            self.report_holdings()
        elif isinstance(message, SumRequest):
            self.on_request(message)
        elif not any(each.takes(self, sender, message) for each in self._defences):
            self.ignore(message, "unexpected")

    def on_opening(self, opening: Opening) -> None:
        """Learns the cohort, drops any early share from outside it, and sets the deadline for the others."""
        if self.cohort is not None:
            self.ignore(opening, "repeated")
            return
        self.cohort = opening.clients
        for defence in self._defences:
            defence.on_opening(opening)
        for uninvited in [client for client in self.shares if client not in self._invited]:
            self.ignore(Share(self.round, self.shares.pop(uninvited)), "unexpected")
        self.set_alarm(opening.due, Deadline(self.round))
        self.report_if_complete()

    def on_share(self, client: str, share: Share) -> None:
        """Keeps the first share of each invited client, until the holdings have been reported."""
        if client in self.shares:
            self.ignore(share, "repeated")
        elif self.has_reported:
            self.ignore(share, "late")
        elif self._cohort is not None and client not in self._invited:
            self.ignore(share, "unexpected")  # It would end the wait for a client that was invited.
        else:
            self.shares[client] = share.payload
            for defence in self._defences:
                defence.on_share(client, share)
            if len(self.shares) >= len(self._invited):
                self.report_if_complete()

    def report_if_complete(self) -> None:
        """Reports the holdings before the deadline if every invited client's share has come."""
        if self._cohort is not None and len(self.shares) >= len(self._invited):
            self.report_holdings()

    def report_holdings(self) -> None:
        """Tells the parameter server whose shares it holds. Any share that comes afterwards is late."""
        self.has_reported = True
        self.cancel_alarm()
        held = tuple(filter(self.shares.__contains__, self.cohort or ()))
        for defence in self._defences:
            if (vouched := defence.vouched_for(self, held)) is None:
                return  # The defence reports them, once it has heard from the other servers.
            held = vouched
        self.send(PARAMETER_SERVER, Holdings(self.round, held))
        self.log(logging.DEBUG, "holdings reported", self.round, clients=len(held))

    def on_request(self, request: SumRequest) -> None:
        """Sends the sum over the named clients, with this server's noise share if it adds one.

        It answers once a round, and never for fewer than `min_clients`: two sums over different sets would give away
        their difference, and a small set its members.
        """
        clients, bounds = set(request.clients), request.bounds if self.setup.plan.has_server_noise else None
        can_sum = len(clients) >= self.setup.min_clients and clients <= self.shares.keys()
        if self.has_summed:
            self.ignore(request, "repeated")
        elif not (can_sum and all(each.allows_sum(self, clients, bounds) for each in self._defences)):
            self.ignore(request, "unexpected")
        else:
            total = self.sum_of(clients)
            if bounds is not None:  # Shamir sharing is refused with this noise, since it would scale or drop it.
                total = self.scheme.ring.add(total, self._encoded_noise(bounds))
            reply = ShareSum(self.round, total, bits=self.scheme.bits)
            for defence in self._defences:
                reply = defence.at_sum(clients, reply)
            self.send(PARAMETER_SERVER, reply)
            self.has_summed, self.shares = True, {}

    def sum_of(self, clients: set[str]) -> Words:
        """Returns the sum of these clients' shares, as [length] ring elements."""
        if self.shares.keys() == clients:
            return self.scheme.add(list(self.shares.values()))
        return self.scheme.add([share for client, share in self.shares.items() if client in clients])

    def noise(self, bounds: Floats) -> Floats:
        """Returns this server's [length] noise share for bounds of [groups]. It is called only if servers add noise.

        The result is in quantisation units on a lattice, and otherwise in the model's units.
        """
        return self.setup.plan.server_noise(bounds, self.setup.streams, index_of(self.name), self.round)

    def _encoded_noise(self, bounds: Floats) -> Words:
        noise, ring, is_on_lattice = self.noise(bounds), self.scheme.ring, self.setup.plan.noise.is_on_lattice
        encoded = ring.from_signed(nearest(noise)) if is_on_lattice else self.setup.encoding.encode_sum(noise)
        self.report(ServerNoise(self.round, np.rint(noise) if is_on_lattice else noise, encoded))
        return encoded

    def checkpoint_state(self) -> State:
        return super().checkpoint_state() | merged_state(self._defences)

    def restore_state(self, state: State) -> None:
        super().restore_state(state)
        for defence in self._defences:
            defence.restore_state(state)


def agreed_clients(holdings: Mapping[str, frozenset[str]], threshold: int) -> frozenset[str]:
    """Returns the largest set that this many servers all hold. Ties go to the lowest client numbers.

    With very many servers the search is greedy.
    """
    held = [holdings[server] for server in sorted(holdings, key=index_of)]
    fullest = max(held, key=len)
    if held.count(fullest) >= threshold and all(each is fullest or each <= fullest for each in held):
        return fullest
    if math.comb(len(held), threshold) > _MOST_COMBINATIONS:
        return _greedy(held, threshold)
    candidates = {frozenset.intersection(*chosen) for chosen in combinations(held, threshold)}
    return min(candidates, key=lambda clients: (-len(clients), sorted(map(index_of, clients))))


def _greedy(held: Sequence[frozenset[str]], threshold: int) -> frozenset[str]:
    remaining, common = list(held), frozenset[str]().union(*held)
    for _ in range(threshold):
        overlaps = [common & each for each in remaining]
        common = max(overlaps, key=len)
        del remaining[overlaps.index(common)]
    return common
