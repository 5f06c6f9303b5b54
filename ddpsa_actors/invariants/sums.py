"""The released sum is the right one, over the right clients."""

from collections import defaultdict

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.invariants.invariant import Invariant, is_admissible
from ddpsa_actors.protocol.messages import Holdings, PlainUpdate, Share, ShareSum, SumRequest
from ddpsa_actors.protocol.readings import Outcome, ServerNoise, Update
from ddpsa_actors.runtime.messages import Envelope


class ExactSum(Invariant):
    """The decoded sum equals the plain sum over the included clients."""

    name = "exact-sum"

    def new_round(self) -> None:
        self._noisy: dict[str, Floats] = {}
        self._of_servers: dict[str, ServerNoise] = {}

    def on_server_noise(self, server: str, added: ServerNoise) -> None:
        if added.round == self.round:
            self._of_servers[server] = added

    def on_update(self, client: str, update: Update) -> None:
        if update.round == self.round:
            self._noisy[client] = update.noisy.copy()

    def on_outcome(self, outcome: Outcome) -> None:
        if outcome.total is None:
            return
        absent = [client for client in outcome.included if client not in self._noisy]
        self.require(not absent, f"{absent} are included but computed no update in this round")
        terms = [self._noisy[client] for client in outcome.included]
        if (lattice := self.setup.plan.lattice) and self.setup.scheme:
            lattice = lattice.at(self._bounds)
            words = [*map(lattice.encode, terms), *(each.encoded for each in self._of_servers.values())]
            plain = np.array(words, object).reshape(-1, len(outcome.total)).sum(axis=0) % lattice.ring.modulus
            self.require(
                (plain == lattice.encode(outcome.total)).all(),
                f"the sum is not that over {list(outcome.included)}, in the ring",
            )
            return
        updates = np.array([*terms, *(each.noise for each in self._of_servers.values())]).reshape(
            -1, len(outcome.total)
        )
        rounding = len(updates) * self.setup.encoding.step / 2 if self.setup.scheme else 0
        error = np.abs(outcome.total - updates.sum(axis=0))
        self.require(
            (error <= rounding + 1e-13 * np.abs(updates).sum(axis=0)).all(),
            f"the decoded sum is off by {error.max():.3g} from the plain sum over {list(outcome.included)}",
        )


class OneSet(Invariant):
    """All servers sum one set of clients, once."""

    name = "one-set"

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


class MinimumRespected(Invariant):
    """Nothing is asked for or released below `min_clients`."""

    name = "min-clients"

    def sent(self, envelope: Envelope) -> None:
        if isinstance(envelope.message, SumRequest) and is_admissible(envelope, self.simulation):
            self._require_enough(envelope.message.clients, "asked for")

    def on_outcome(self, outcome: Outcome) -> None:
        if outcome.total is not None:
            self._require_enough(outcome.included, "released")

    def _require_enough(self, clients: tuple[str, ...], verb: str) -> None:
        minimum = self.setup.min_clients
        self.require(len(set(clients)) >= minimum, f"a sum over {list(clients)} was {verb}; the minimum is {minimum}")


class CountedOnce(Invariant):
    """No message counts twice, or in another round."""

    name = "counted-once"

    def new_round(self) -> None:
        self._received: dict[str, dict[str, Share | PlainUpdate]] = defaultdict(dict)
        self._requests: dict[str, SumRequest] = {}
        self._noise: dict[str, list[Words]] = defaultdict(list)

    def on_server_noise(self, server: str, added: ServerNoise) -> None:
        self._noise[server] = [added.encoded]

    def delivered(self, envelope: Envelope) -> None:
        sender, recipient, message = envelope[:3]
        if message.round == self.round and is_admissible(envelope, self.simulation):
            if isinstance(message, Share | PlainUpdate):
                self._received[recipient].setdefault(sender, message)
            elif isinstance(message, SumRequest):
                self._requests.setdefault(recipient, message)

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

    def on_outcome(self, outcome: Outcome) -> None:
        self.require(len(set(outcome.included)) == len(outcome.included), f"{outcome.included} has a client twice")
        if self.setup.scheme is None:
            self._require_received(self.simulation.parameter_server.name, outcome.included)

    def _require_received(self, actor: str, clients: tuple[str, ...]) -> None:
        unheard = [client for client in clients if client not in self._received[actor]]
        self.require(not unheard, f"{actor} counts {unheard}, from whom it got nothing in this round")
