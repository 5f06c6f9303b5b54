"""The released sum is the right one, over the right clients."""

from collections import defaultdict
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Caught, Outcome, ServerNoise, Update
from ddpsa_actors.federation.messages import is_upload
from ddpsa_actors.invariants.invariant import Invariant, is_admissible
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import PARAMETER_SERVER


class ExactSum(Invariant):
    """The decoded sum equals the plain sum over the included clients."""

    name = "exact-sum"
    _trusts_parameter_server = True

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


class MinimumRespected(Invariant):
    """Nothing is released below `min_clients`."""

    name = "min-clients"
    _trusts_parameter_server = True

    def on_outcome(self, outcome: Outcome) -> None:
        if outcome.total is not None:
            self._require_enough(outcome.included, "released")

    def _require_enough(self, clients: tuple[str, ...], verb: str) -> None:
        minimum = self.setup.min_clients
        self.require(len(set(clients)) >= minimum, f"a sum over {list(clients)} was {verb}; the minimum is {minimum}")


class CountedOnce(Invariant):
    """No message counts twice, or in another round."""

    name = "counted-once"
    _trusts_parameter_server = True

    def new_round(self) -> None:
        self._received: dict[str, dict[str, Any]] = defaultdict(dict)
        """The first upload of each client, by its recipient."""

    def delivered(self, envelope: Envelope) -> None:
        sender, recipient, message = envelope[:3]
        if is_upload(message) and message.round == self.round and is_admissible(envelope, self.simulation):
            self._received[recipient].setdefault(sender, message)

    def on_outcome(self, outcome: Outcome) -> None:
        self.require(len(set(outcome.included)) == len(outcome.included), f"{outcome.included} has a client twice")
        if not (self.setup.servers or self.setup.protocol.is_own):
            self._require_received(PARAMETER_SERVER, outcome.included)

    def _require_received(self, actor: str, clients: tuple[str, ...]) -> None:
        unheard = [client for client in clients if client not in self._received[actor]]
        self.require(not unheard, f"{actor} counts {unheard}, from whom it got nothing in this round")


class WithinMaxNorm(Invariant):
    """No update that is longer than the proved norm is in a sum, and no honest client is rejected."""

    name = "within-max-norm"

    def new_round(self) -> None:
        self._norms: dict[str, float] = {}

    def on_update(self, client: str, update: Update) -> None:
        with np.errstate(over="ignore"):
            self._norms[client] = float(np.linalg.norm(update.noisy))

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Caught) and event.defence == "max_norm":
            honest = sorted(set(event.accused) - self.setup.scenario.cheaters())
            self.require(not honest, f"{honest} are honest, and were rejected")
        super().measured(actor, event)

    def on_outcome(self, outcome: Outcome) -> None:
        if (bound := self.setup.plan.norm_bound) is None:  # It bounds only the updates of training.
            return
        longer = [each for each in outcome.included if self._norms.get(each, 0) > bound.proved_norm + bound.rounding]
        self.require(not longer, f"{longer} are in the sum, and are longer than {bound.proved_norm:g}")
