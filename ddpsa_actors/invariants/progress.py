"""Failures cost a round and nothing more."""

from typing import Any

from ddpsa_actors.federation.events import Outcome, SatOut
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.invariants.invariant import Invariant, fingerprint, is_admissible
from ddpsa_actors.runtime.messages import Envelope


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
        for envelope in self._on_the_way.values():
            self._trouble_if_slow(envelope, self.simulation.network.clock.now)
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
