"""What every party knows before round 1."""

from collections.abc import Sequence

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import index_of, server_name
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.encoding import FixedPoint
from ddpsa_actors.sharing.rings import WordRing
from ddpsa_actors.sharing.schemes import scheme_for


class Setup:
    """`streams` stands in for every party's own generator. An actor draws only under its own index."""

    def __init__(self, scenario: Scenario, record_counts: Ints, layout: Layout) -> None:
        self.scenario = scenario
        self.record_counts = record_counts
        self.clients = len(record_counts)
        self.servers = tuple(map(server_name, range(scenario.servers)))
        self.min_clients = scenario.min_clients(self.clients)
        self.deadline = microseconds(scenario.federation.deadline_ms)
        self.first_weights: Floats = layout.weights()
        self.streams = Streams(scenario.seed)
        self.plan = Plan(Guarantee(scenario, self.clients), layout.groups(scenario.clip_per))
        self.scheme = scheme_for(scenario, self.plan.length)
        self.encoding = FixedPoint(
            self.scheme.ring if self.scheme else WordRing(),
            scenario.sharing.digits,
            summands=scenario.federation.clients_per_round or self.clients,
        )
        self._last_cohort: dict[int, tuple[int, ...]] = {}

    @property
    def expected_cohort(self) -> float:
        federation = self.scenario.federation
        return federation.clients_per_round or federation.client_rate * self.clients

    def cohort(self, round: int) -> Sequence[int]:
        """The clients invited to a round, in order. It takes time for the cohort, not for all clients."""
        federation = self.scenario.federation
        if self.expected_cohort == self.clients:
            return range(self.clients)
        if round not in self._last_cohort:
            generator = self.streams.generator("cohort", round=round)
            size = federation.clients_per_round or generator.binomial(self.clients, federation.client_rate)
            self._last_cohort = {round: tuple(sorted(generator.choice(self.clients, size, replace=False).tolist()))}
        return self._last_cohort[round]

    def expected_units(self, included: Sequence[str]) -> float:
        """The divisor of a sum. Never the drawn count, which would reveal the secret sample."""
        if self.scenario.privacy.unit == "client":
            return self.expected_cohort
        records = int(self.record_counts[[index_of(name) for name in included]].sum())
        return self.scenario.training.sample_rate * records or 1.0
