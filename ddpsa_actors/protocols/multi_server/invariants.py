"""The invariants of the multi-server protocol, and its additions to the general ones."""

from collections import defaultdict
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.federation.events import Outcome, ServerNoise, Update
from ddpsa_actors.invariants.invariant import Invariant, fingerprint, is_admissible
from ddpsa_actors.invariants.privacy import ENOUGH_BITS, FreshRandomness
from ddpsa_actors.invariants.sums import CountedOnce, MinimumRespected
from ddpsa_actors.protocols.multi_server.messages import Holdings, Share, ShareSum, SumRequest
from ddpsa_actors.runtime.messages import Envelope


class OneSet(Invariant):
    """All servers sum one set of clients, once."""

    name = "one-set"
    _trusts_parameter_server = True

    def new_round(self) -> None:
        self._named: tuple[str, ...] | None = None
        self._asked: set[str] = set()
        self._summed: dict[str, ShareSum] = {}

    def sent(self, envelope: Envelope) -> None:
        sender, recipient, message = envelope[:3]
        if message.round != self.round or not is_admissible(envelope, self.simulation):
            return
        if isinstance(message, SumRequest):
            same = self._named is None or set(self._named) == set(message.clients)
            self.require(same, f"two sets were named: {self._named} and {message.clients}")
            self._named = message.clients
            self._asked.add(recipient)
        elif isinstance(message, ShareSum):
            self.require(sender in self._asked, f"{sender} sent a sum before a set was named to it")
            is_resent = self._summed.get(sender) is message and self.setup.scenario.network.retries
            self.require(sender not in self._summed or is_resent, f"{sender} sent a second sum")
            self._summed[sender] = message

    def on_outcome(self, outcome: Outcome) -> None:
        if outcome.total is not None and self.setup.scheme:
            same = self._named is not None and sorted(self._named) == sorted(outcome.included)
            self.require(same, f"the round includes {outcome.included}, but the servers were named {self._named}")


class OneShareEach(Invariant):
    """No server receives two different shares of one update."""

    name = "one-share-each"

    def started(self, simulation: Any) -> None:
        super().started(simulation)
        self._first: dict[tuple[str, str, int], bytes] = {}

    def sent(self, envelope: Envelope) -> None:
        client, server, message = envelope[:3]
        if isinstance(message, Share) and is_admissible(envelope, self.simulation):
            share = fingerprint(message.payload)
            same = self._first.setdefault((client, server, message.round), share) == share
            self.require(same, f"{client} sent {server} two different shares of its round {message.round} update")


class MinimumAskedFor(MinimumRespected):
    """Nothing is asked for or released below `min_clients`."""

    def sent(self, envelope: Envelope) -> None:
        if isinstance(envelope.message, SumRequest) and is_admissible(envelope, self.simulation):
            self._require_enough(envelope.message.clients, "asked for")


class SharesCountedOnce(CountedOnce):
    """No message counts twice, or in another round, at the servers either."""

    def new_round(self) -> None:
        super().new_round()
        self._requests: dict[str, SumRequest] = {}
        self._noise: dict[str, list[Words]] = defaultdict(list)

    def on_server_noise(self, server: str, added: ServerNoise) -> None:
        self._noise[server] = [added.encoded]

    def delivered(self, envelope: Envelope) -> None:
        super().delivered(envelope)
        message = envelope.message
        if isinstance(message, SumRequest) and message.round == self.round and is_admissible(envelope, self.simulation):
            self._requests.setdefault(envelope.recipient, message)

    def sent(self, envelope: Envelope) -> None:
        server, _, message = envelope[:3]
        scheme = self.setup.scheme
        if message.round != self.round or scheme is None or not is_admissible(envelope, self.simulation):
            return
        if isinstance(message, Holdings):
            self._require_received(server, message.clients)
        elif isinstance(message, ShareSum) and server in self._requests:
            clients = self._requests[server].clients
            self._require_received(server, clients)
            shares = [share.payload for client in clients if isinstance(share := self._received[server][client], Share)]
            self.require(
                np.array_equal(message.payload, scheme.add([*shares, *self._noise[server]])),
                f"the sum from {server} is not this round's shares of {list(clients)}, each taken once",
            )


class FreshMasks(FreshRandomness):
    """Masks and noise never repeat."""

    def new_round(self) -> None:
        self._updates: dict[str, Update] = {}

    def on_update(self, client: str, update: Update) -> None:
        self._updates[client] = update
        super().on_update(client, update)

    def sent(self, envelope: Envelope) -> None:
        client, server, message = envelope[:3]
        scheme = self.setup.scheme
        if not isinstance(message, Share) or scheme is None or not is_admissible(envelope, self.simulation):
            return
        if scheme.length * scheme.bits < ENOUGH_BITS:
            return
        use = f"the mask of {client} for {server} in round {message.round}"
        share = scheme.expand(message.payload)
        self._require_new(fingerprint(share), use)
        if client in self._updates:  # A share is a mask, or the update plus one.
            secret = self.setup.encoding.at(self._bounds).encode(self._updates[client].noisy)
            self._require_new(fingerprint(scheme.ring.subtract(share, secret)), use)


MULTI_SERVER_INVARIANTS = OneSet, MinimumAskedFor, SharesCountedOnce, OneShareEach, FreshMasks
