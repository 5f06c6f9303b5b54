"""The invariants of SecAgg+, and its additions to the general ones."""

from collections import defaultdict
from typing import Any

from ddpsa_actors.federation.events import Outcome, Update
from ddpsa_actors.invariants.invariant import Invariant, fingerprint, is_admissible
from ddpsa_actors.invariants.privacy import ENOUGH_BITS, FreshRandomness
from ddpsa_actors.invariants.sums import MinimumRespected
from ddpsa_actors.protocols.secagg.messages import MaskedInput, PublicKeys, RevealedShares, UnmaskRequest
from ddpsa_actors.protocols.secagg.primitives import KEY_BYTES
from ddpsa_actors.runtime.messages import Envelope


class NeverBothShares(Invariant):
    """No client reveals its share of a neighbour's seed and its share of that neighbour's mask key."""

    name = "never-both-shares"

    def started(self, simulation: Any) -> None:
        super().started(simulation)
        self._revealed: dict[tuple[str, int], tuple[set[str], set[str]]] = defaultdict(lambda: (set(), set()))

    def sent(self, envelope: Envelope) -> None:
        client, _, message = envelope[:3]
        if isinstance(message, RevealedShares) and is_admissible(envelope, self.simulation):
            of_seeds, of_keys = self._revealed[client, message.round]
            of_seeds.update(message.of_seeds)
            of_keys.update(message.of_keys)
            self.require(not of_seeds & of_keys, f"{client} revealed both shares of {sorted(of_seeds & of_keys)}")


class _WatchesUnmasking(Invariant):
    """It gathers the clients that the round's requests to unmask name as included, and as dropped."""

    _trusts_parameter_server = True

    def new_round(self) -> None:
        self._included: set[str] = set()
        self._dropped: set[str] = set()
        self._neighbours: dict[str, tuple[str, ...]] = {}

    def sent(self, envelope: Envelope) -> None:
        _, client, request = envelope[:3]
        if (
            isinstance(request, UnmaskRequest)
            and request.round == self.round
            and is_admissible(envelope, self.simulation)
        ):
            self._included.update([client, *request.included])
            self._dropped.update(request.dropped)
            self._neighbours[client] = request.included


class OneSetUnmasked(_WatchesUnmasking):
    """All clients are told of one set of inputs, whose graph is connected, and the round's sum is over that set."""

    name = "one-set"

    def on_outcome(self, outcome: Outcome) -> None:
        both = sorted(self._included & self._dropped)
        self.require(not both, f"{both} were named as included and as dropped")
        if outcome.total is None:
            return
        self.require(self._included == set(outcome.included), f"{sorted(self._included)} were named as included")
        reached = list(outcome.included[:1])
        unreached = set(outcome.included[1:])
        for client in reached:
            reached += (found := unreached.intersection(self._neighbours.get(client, ())))
            unreached -= found
        self.require(not unreached, f"the sum of {sorted(reached)} was unmasked apart from the others")


class MinimumUnmasked(_WatchesUnmasking, MinimumRespected):
    """Nothing is unmasked or released below `min_clients`."""

    name = MinimumRespected.name

    def on_outcome(self, outcome: Outcome) -> None:
        # A parameter server that goes down may have sent only some of its requests.
        if self._neighbours and self._neighbours.keys() == self._included:
            self._require_enough(tuple(sorted(self._included)), "asked for")
        super().on_outcome(outcome)


class FreshKeys(FreshRandomness):
    """Keys, masks and noise never repeat."""

    def new_round(self) -> None:
        self._updates: dict[str, Update] = {}

    def on_update(self, client: str, update: Update) -> None:
        self._updates[client] = update
        super().on_update(client, update)

    def sent(self, envelope: Envelope) -> None:
        (client, _, message), scheme = envelope[:3], self.setup.scheme
        if scheme is None or not is_admissible(envelope, self.simulation):
            return
        if isinstance(message, PublicKeys):
            for use, key in (("masks", message.keys[:KEY_BYTES]), ("sealing", message.keys[KEY_BYTES:])):
                self._require_new(key, f"the key of {client} for {use} in round {message.round}")
        elif (
            isinstance(message, MaskedInput) and client in self._updates and scheme.length * scheme.bits >= ENOUGH_BITS
        ):
            masks = scheme.ring.subtract(message.payload, scheme.expand(self._updates[client].shares[0]))
            self._require_new(fingerprint(masks), f"the mask of {client} in round {message.round}")


SECAGG_INVARIANTS = OneSetUnmasked, MinimumUnmasked, NeverBothShares, FreshKeys
