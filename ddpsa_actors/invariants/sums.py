"""Each round ends, with the right sum over the right clients or with no change at all."""

from collections import defaultdict
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Caught, Outcome, SatOut, ServerNoise, Update
from ddpsa_actors.federation.messages import GlobalModel, is_upload
from ddpsa_actors.invariants.invariant import Invariant, fingerprint, is_admissible
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import PARAMETER_SERVER


def require_sum(invariant: Invariant, total: Floats, terms: list[Floats], rounding: float, what: str) -> None:
    """Requires `total` to be the sum of the terms, up to the encoding's `rounding` and that of floats."""
    rows = np.array(terms).reshape(-1, len(total))
    error = np.abs(total - rows.sum(axis=0))
    is_close = (error <= rounding + 1e-13 * np.abs(rows).sum(axis=0)).all()
    invariant.require(is_close, f"the decoded sum is off by {error.max():.3g} from {what}")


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
        what = f"over {list(outcome.included)}"
        if (lattice := self.setup.plan.lattice) and self.setup.scheme:
            lattice = lattice.at(self._bounds)
            words = [*map(lattice.encode, terms), *(each.encoded for each in self._of_servers.values())]
            plain = np.array(words, object).reshape(-1, len(outcome.total)).sum(axis=0) % lattice.ring.modulus
            self.require((plain == lattice.encode(outcome.total)).all(), f"the sum is not that {what}, in the ring")
            return
        terms += [each.noise for each in self._of_servers.values()]
        rounding = len(terms) * self.setup.encoding.step / 2 if self.setup.scheme else 0
        require_sum(self, outcome.total, terms, rounding, f"the plain sum {what}")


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


class AbortChangesNothing(Invariant):
    """An aborted round leaves the model, the bounds and the optimizer alone."""

    name = "abort-changes-nothing"
    _trusts_parameter_server = True

    def started(self, simulation: Any) -> None:
        super().started(simulation)
        server = simulation.parameter_server
        self._model = fingerprint(server.weights, server.bounds)
        self._optimizer, self._ended = fingerprint(*server.optimizer.values()), simulation.round

    def new_round(self) -> None:
        self._checked: GlobalModel | None = None

    def sent(self, envelope: Envelope) -> None:
        message = envelope.message
        if (
            isinstance(message, GlobalModel)
            and message is not self._checked
            and (message.round > self._ended or not self.setup.scenario.federation.buffer)
            and is_admissible(envelope, self.simulation)
        ):
            self._checked = message
            self.require(
                fingerprint(message.weights, message.bounds) == self._model, "the model changed between rounds"
            )

    def on_outcome(self, outcome: Outcome) -> None:
        after = fingerprint(outcome.weights, outcome.bounds), fingerprint(*outcome.optimizer.values())
        if outcome.abort_reason is not None:
            self.require(after == (self._model, self._optimizer), "an aborted round changed the model or the optimizer")
        (self._model, self._optimizer), self._ended = after, outcome.round


class EveryRoundEnds(Invariant):
    """Every round ends, once and in order. A run that stalls is reported under this name too."""

    name = "every-round-ends"

    def new_round(self) -> None:
        self._has_ended = False

    def on_outcome(self, outcome: Outcome) -> None:
        self.require(not self._has_ended, "the round ended twice")
        self.require(outcome.round == self.simulation.round + 1, f"round {self.simulation.round + 1} never ended")
        self._has_ended = True


class Recovers(Invariant):
    """Once faults stop, rounds complete again, with their whole cohort."""

    name = "recovers"
    _hops_per_deadline = 2  # The model and a share must both fit in one deadline.

    def new_round(self) -> None:
        self._is_troubled = self._was_late = False
        self._rounds_heard_of: set[int] = set()
        self._on_the_way: dict[object, Envelope] = {}

    def sent(self, envelope: Envelope) -> None:
        self._trouble_if_slow(envelope, envelope.arrives_at)
        self._on_the_way[envelope.sender, envelope.recipient, id(envelope.message)] = envelope

    def delivered(self, envelope: Envelope) -> None:
        self._trouble_if_slow(envelope, envelope.arrives_at)  # A downlink may have added to its time.
        self._rounds_heard_of.add(envelope.message.round)
        if self.setup.protocol.is_own and envelope.message.round == self.round:
            self._was_late |= envelope.arrives_at > self.simulation.screen.deadline_of(envelope.message)
        self._on_the_way.pop((envelope.sender, envelope.recipient, id(envelope.message)), None)

    def _trouble_if_slow(self, envelope: Envelope, until: int) -> None:
        if self._hops_per_deadline * (until - envelope.sent_at) > self.setup.deadline:
            self._trouble(envelope.message.round)

    def lost(self, envelope: Envelope, reason: str) -> None:
        self._trouble(envelope.message.round)

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, SatOut):
            self._trouble(event.round)
        super().measured(actor, event)

    def crashed(self, actor: str, round: int) -> None:
        self._trouble(round)

    def on_outcome(self, outcome: Outcome) -> None:
        for envelope in self._on_the_way.values():  # It comes a microsecond from now at the soonest.
            self._trouble_if_slow(envelope, self.simulation.network.clock.now + 1)
        if self.setup.protocol.is_own:  # It may take any number of hops, and may need clients that were not invited.
            is_under_way = any(each.message.round == outcome.round for each in self._on_the_way.values())
            self._is_troubled |= is_under_way or self._was_late or len(outcome.cohort) < self.setup.clients
        # A cheat that is still in an earlier round may number its messages for this one.
        rounds = {outcome.round - 1, outcome.round, *self._rounds_heard_of}
        is_cheated = any(each.holds_in(round) for each in self.setup.scenario.adversaries for round in rounds)
        if not (self._is_troubled or is_cheated):
            self.require_whole(outcome)

    def require_whole(self, outcome: Outcome) -> None:
        fewest = max(
            [self.setup.plan.guarantee.fewest_clients, *(each.fewest_clients for each in self.setup.protocol.defences)]
        )
        if len(outcome.cohort) >= fewest:
            self.require(outcome.abort_reason is None, f"nothing failed, yet the round aborted: {outcome.abort_reason}")
            missing = sorted(set(outcome.cohort) - set(outcome.included))
            self.require(not missing, f"nothing failed, yet {missing} were left out")

    def _trouble(self, round: int) -> None:
        self._is_troubled |= round == self.round
