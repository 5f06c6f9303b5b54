"""The invariants of buffered rounds, in which a sum holds updates of several rounds."""

from collections.abc import Iterable
from typing import Any

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.buffering import Declines
from ddpsa_actors.federation.events import Outcome, ServerNoise, Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.invariants.sums import Recovers, require_sum
from ddpsa_actors.runtime.messages import Envelope


class ExactWeightedSum(Invariant):
    """The decoded sum equals the plain sum of the included updates, each times the weight of its true staleness."""

    name = "exact-sum"

    def started(self, simulation: Any) -> None:
        super().started(simulation)
        self._resumed_after = simulation.round
        self._latest: dict[str, tuple[int, Any]] = {}
        self._versions: dict[int, int] = {}

    def new_round(self) -> None:
        self._noise: dict[str, Floats] = {}

    def sent(self, envelope: Envelope) -> None:
        if isinstance(envelope.message, GlobalModel):
            self._versions.setdefault(envelope.message.round, self.simulation.tally.completed)

    def on_update(self, client: str, update: Update) -> None:
        self._latest[client] = update.round, update.noisy.copy()

    def on_server_noise(self, server: str, added: ServerNoise) -> None:
        if added.round == self.round:
            self._noise[server] = added.noise

    def on_outcome(self, outcome: Outcome) -> None:
        terms, protocol = outcome.terms or {}, self.simulation.setup.protocol
        updates = {client: self._latest.get(client, (0, None)) for client in terms}
        self._latest |= {client: (round, None) for client, (round, _) in updates.items()}
        is_unknown = any(each.round <= self._resumed_after for each in terms.values())
        is_reused = any(round and update is None for round, update in updates.values())  # Another invariant says so.
        if outcome.total is None or is_unknown or is_reused:
            return
        self.require(tuple(terms) == outcome.included, f"the round includes {outcome.included}, and sums {list(terms)}")
        rows = list(self._noise.values())
        for client, term in terms.items():
            self.require(updates[client][0] == term.round, f"{client} computed no update of round {term.round}")
            staleness = self.simulation.tally.completed - self._versions[term.round]
            self.require(staleness == term.staleness, f"{client} is {staleness} steps behind, not {term.staleness}")
            rows.append(updates[client][1] * protocol.weight_of(staleness))
        rounding = len(rows) * self.setup.encoding.step if self.setup.scheme else 0
        require_sum(self, outcome.total, rows, rounding, f"the weighted sum over {list(terms)}")


class SummedOnce(Invariant):
    """No update is in two sums."""

    name = "counted-once"

    def __init__(self) -> None:
        self._sum_of: dict[tuple[str, int], int] = {}

    def on_outcome(self, outcome: Outcome) -> None:
        self.require_first_use(((client, each.round) for client, each in (outcome.terms or {}).items()), outcome.round)

    def require_first_use(self, updates: Iterable[tuple[str, int]], round: int) -> None:
        for client, invited in updates:
            first = self._sum_of.setdefault((client, invited), round)
            self.require(first == round, f"the update of {client} from round {invited} was in sum {first} already")


class WithinLimits(Invariant):
    """No client computes more than `max_participations` updates, and none in a sum is past `max_staleness`."""

    name = "within-limits"

    def on_update(self, client: str, update: Update) -> None:
        count, most = self.simulation.account.rounds_by_client[client], self.setup.plan.guarantee.most_rounds
        self.require(count <= most, f"{client} has computed {count} updates, and max_participations is {most}")

    def on_outcome(self, outcome: Outcome) -> None:
        most = self.setup.scenario.federation.max_staleness
        for client, term in (outcome.terms or {}).items():
            self.require(term.staleness <= most, f"{client} is {term.staleness} steps behind, and the limit is {most}")
            self.require(0 < term.weight <= 1, f"{client} has the weight {term.weight}")


class KeepsFilling(Recovers):
    """A round in which nothing fails sums a full buffer, while enough clients have participations left."""

    _hops_per_deadline = 3  # After a timeout, replacing a client takes five hops, which must fit in two deadlines.

    def new_round(self) -> None:
        super().new_round()
        cohorts, counts = self.setup.schedule.cohorts, self.simulation.account.rounds_by_client.values()
        spent = sum(each >= self.setup.plan.guarantee.most_rounds for each in counts)
        self._is_troubled = cohorts.clients - spent < cohorts.most_at_work

    def sent(self, envelope: Envelope) -> None:
        super().sent(envelope)
        self._is_troubled |= isinstance(envelope.message, Declines)

    def require_whole(self, outcome: Outcome) -> None:
        self.require(outcome.abort_reason is None, f"nothing failed, yet the round aborted: {outcome.abort_reason}")
        size = len(outcome.included)
        self.require(size == self.setup.expected_cohort, f"nothing failed, yet the sum has only {size} updates")


BUFFERED_INVARIANTS = SummedOnce, ExactWeightedSum, WithinLimits, KeepsFilling
