"""An intermediate server: collect shares, say whose it holds, and sum one set of them once."""

import logging
from typing import ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.protocol.agreement import as_set
from ddpsa_actors.protocol.messages import Deadline, Holdings, Opening, Share, ShareSum, SumRequest
from ddpsa_actors.protocol.readings import Caught, ServerNoise
from ddpsa_actors.protocol.same_model import are_alike, largest_alike
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.port import Port
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of
from ddpsa_actors.sharing.encoding import nearest
from ddpsa_actors.sharing.schemes import Payload


class Server(Actor):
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
        self.begin(0)

    def begin(self, round: int) -> None:
        self.round = round
        self.cohort = None
        self.shares: dict[str, Payload] = {}
        self.tags: dict[str, Words] = {}
        self.digests: dict[str, bytes] = {}
        self.has_reported = self.has_summed = False
        self.cancel_alarm()

    @property
    def cohort(self) -> tuple[str, ...] | None:
        """None until the opening comes."""
        return self._cohort

    @cohort.setter
    def cohort(self, clients: tuple[str, ...] | None) -> None:
        self._cohort, self._invited = clients, as_set(tuple(clients)) if clients else frozenset()

    async def receive(self, sender: str, message: Message) -> None:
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
        if self.cohort is not None:
            self.ignore(opening, "repeated")
            return
        self.cohort = opening.clients
        for uninvited in [client for client in self.shares if client not in self._invited]:
            self.ignore(Share(self.round, self.shares.pop(uninvited)), "unexpected")
        self.set_alarm(opening.due, Deadline(self.round))
        self.report_if_complete()

    def on_share(self, client: str, share: Share) -> None:
        if client in self.shares:
            self.ignore(share, "repeated")
        elif self.has_reported:
            self.ignore(share, "late")
        elif self._cohort is not None and client not in self._invited:
            self.ignore(share, "unexpected")  # It would end the wait for a client that was invited.
        else:
            self.shares[client] = share.payload
            if share.tags is not None and self.setup.tag_scheme:
                self.tags[client] = share.tags
            if share.digest is not None and self.setup.compares_models:
                self.digests[client] = share.digest
            self.report_if_complete()

    def report_if_complete(self) -> None:
        if self._cohort is not None and len(self.shares) >= len(self._invited):
            self.report_holdings()

    def report_holdings(self) -> None:
        self.has_reported = True
        self.cancel_alarm()
        held = tuple(filter(self.shares.__contains__, self.cohort or ()))
        if self.setup.compares_models and (alike := largest_alike(held, self.digests)) != held:
            self.report(Caught(self.round, "same_model"))
            held = alike
        self.send(PARAMETER_SERVER, Holdings(self.round, held))
        self.log(logging.DEBUG, "holdings reported", self.round, clients=len(held))

    def on_request(self, request: SumRequest) -> None:
        # Two sums over different sets would give away their difference, and a small set its members.
        clients, bounds = set(request.clients), request.bounds if self.setup.plan.has_server_noise else None
        if self.has_summed:
            self.ignore(request, "repeated")
        elif len(clients) < self.setup.min_clients or not clients <= self.shares.keys():
            self.ignore(request, "unexpected")
        elif self.setup.compares_models and not are_alike({self.digests[each] for each in clients}, bounds):
            self.report(Caught(self.round, "same_model"))
            self.ignore(request, "unexpected")
        else:
            total, tag_scheme = self.sum_of(clients), self.setup.tag_scheme
            if bounds is not None:
                total = self.scheme.ring.add(total, self._encoded_noise(bounds))
            tags = tag_scheme.add([self.tags[each] for each in clients]) if tag_scheme else None
            self.send(PARAMETER_SERVER, ShareSum(self.round, total, bits=self.scheme.bits, tags=tags))
            self.has_summed, self.shares, self.tags, self.digests = True, {}, {}, {}

    def sum_of(self, clients: set[str]) -> Words:
        is_everyone = self.shares.keys() == clients
        return self.scheme.add(
            list(self.shares.values())
            if is_everyone
            else [share for client, share in self.shares.items() if client in clients]
        )

    def noise(self, bounds: Floats) -> Floats:
        """This server's part of the round's noise. It is asked only if the servers add any."""
        return self.setup.plan.server_noise(bounds, self.setup.streams, index_of(self.name), self.round)

    def _encoded_noise(self, bounds: Floats) -> Words:
        noise = self.noise(bounds)
        to_units = self.setup.plan.noise.is_on_lattice
        encoded = self.scheme.ring.from_signed(nearest(noise)) if to_units else self.setup.encoding.encode_sum(noise)
        self.report(ServerNoise(self.round, np.rint(noise) if to_units else noise, encoded))
        return encoded
