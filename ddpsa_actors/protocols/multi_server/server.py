"""An intermediate server collects shares, says whose it holds, and sums one set of them once."""

import logging
from typing import ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.protocols.multi_server.defences import multi_server_defences
from ddpsa_actors.protocols.multi_server.messages import Holdings, Opening, Share, ShareSum, SumRequest
from ddpsa_actors.rounds.events import ServerNoise
from ddpsa_actors.rounds.messages import Deadline
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.actor import Actor, Port
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario.names import PARAMETER_SERVER, as_set, index_of
from ddpsa_actors.sharing.encoding import nearest
from ddpsa_actors.sharing.schemes import Payload


class Server(Actor):
    """An intermediate server holds one share of each update. Derive from it to change what it keeps, sums or sends.

    `self.shares` has the round's shares by client. `self.tags` and `self.digests` have what defences keep beside them.
    """

    remembers: ClassVar[tuple[str, ...]] = (
        "round",
        "cohort",
        "shares",
        "has_reported",
        "has_summed",
        "tags",
        "digests",
    )

    def __init__(self, name: str, network: Port, setup: Setup) -> None:
        super().__init__(name, network)
        assert setup.scheme is not None
        self.setup, self.scheme = setup, setup.scheme
        self._defences = multi_server_defences(setup)
        self.begin(0)

    def begin(self, round: int) -> None:
        """Forgets the earlier round, and starts this one with no cohort and no shares."""
        self.round = round
        self.cohort = None
        self.shares: dict[str, Payload] = {}
        self.tags: dict[str, Words] = {}
        self.digests: dict[str, bytes] = {}
        self.has_reported = self.has_summed = False
        self.cancel_alarm()

    @property
    def cohort(self) -> tuple[str, ...] | None:
        """Returns the round's cohort, or None until the `Opening` comes."""
        return self._cohort

    @cohort.setter
    def cohort(self, clients: tuple[str, ...] | None) -> None:
        self._cohort, self._invited = clients, as_set(tuple(clients)) if clients else frozenset()

    async def receive(self, sender: str, message: Message) -> None:
        """Hands a message of the current round to its `on_` method. One of a later round begins that round."""
        if type(message) is Share and message.round == self.round:  # Nearly all are.
            self.on_share(sender, message)
            return
        # A share may overtake the opening, and a server that was down may have missed any number of rounds.
        if message.round > self.round and isinstance(message, Share | Opening | SumRequest):
            self.begin(message.round)
        if message.round < self.round:
            self.ignore(message, "late")
        elif isinstance(message, Share):
            self.on_share(sender, message)
        elif isinstance(message, Opening):
            self.on_opening(message)
        elif isinstance(message, Deadline):
            self.report_holdings()
        elif isinstance(message, SumRequest):
            self.on_request(message)
        else:
            self.ignore(message, "unexpected")

    def on_opening(self, opening: Opening) -> None:
        """Learns the cohort, drops any early share from outside it, and sets the deadline for the others."""
        if self.cohort is not None:
            self.ignore(opening, "repeated")
            return
        self.cohort = opening.clients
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
                defence.on_share(self, client, share)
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
            held = defence.vouched_for(self, held)
        self._send_holdings(held)

    def _send_holdings(self, held: tuple[str, ...]) -> None:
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
            if bounds is not None:
                total = self.scheme.ring.add(total, self._encoded_noise(bounds))
            reply = ShareSum(self.round, total, bits=self.scheme.bits)
            for defence in self._defences:
                reply = defence.at_sum(self, clients, reply)
            self.send(PARAMETER_SERVER, reply)
            self.has_summed, self.shares, self.tags, self.digests = True, {}, {}, {}

    def sum_of(self, clients: set[str]) -> Words:
        """Returns the sum of these clients' shares, as [length] ring elements."""
        is_everyone = self.shares.keys() == clients
        return self.scheme.add(
            list(self.shares.values())
            if is_everyone
            else [share for client, share in self.shares.items() if client in clients]
        )

    def noise(self, bounds: Floats) -> Floats:
        """Returns this server's [length] noise share for bounds of [groups]. It is called only if servers add noise.

        The result is in quantisation units on a lattice, and otherwise in the model's units.
        """
        return self.setup.plan.server_noise(bounds, self.setup.streams, index_of(self.name), self.round)

    def _encoded_noise(self, bounds: Floats) -> Words:
        noise = self.noise(bounds)
        is_on_lattice = self.setup.plan.noise.is_on_lattice
        encoded = (
            self.scheme.ring.from_signed(nearest(noise)) if is_on_lattice else self.setup.encoding.encode_sum(noise)
        )
        self.report(ServerNoise(self.round, np.rint(noise) if is_on_lattice else noise, encoded))
        return encoded
