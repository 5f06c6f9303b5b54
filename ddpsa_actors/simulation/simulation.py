"""A scenario's federation, under the collectors that make each round's record."""

import hashlib
import json
from collections.abc import Iterable

from ddpsa_actors.actors.cast import Cast, cast_for
from ddpsa_actors.cheats.servers import IsolationWatch
from ddpsa_actors.cheats.watch import CheatWatch
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.rounds.client import Client
from ddpsa_actors.rounds.events import Outcome
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.streams import streams_of
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.arguments import is_lower_better
from ddpsa_actors.simulation.assembly.learning import LearningParts
from ddpsa_actors.simulation.assembly.network import devices_for
from ddpsa_actors.simulation.assembly.privacy import guarantee_for, warnings_for
from ddpsa_actors.simulation.assembly.setup import cheats_for, setup_for
from ddpsa_actors.simulation.collectors.diagnostics import RoundDiagnostics, WrapCounter
from ddpsa_actors.simulation.collectors.round_time import RoundTime
from ddpsa_actors.simulation.collectors.traffic import ExchangeSample, QueuedExchangeSample, TrafficMeter
from ddpsa_actors.simulation.federation import Federation
from ddpsa_actors.simulation.stopping import StoppingRule
from ddpsa_actors.simulation.unlisted_state import UnlistedState


class Simulation(Federation):
    unlisted: UnlistedState

    def __init__(
        self,
        scenario: Scenario,
        learning: LearningParts,
        observers: Iterable[Observer] = (),
        actors: Cast | None = None,
    ) -> None:
        problem = learning.problem
        layout, streams = Layout(problem.model), streams_of(scenario.seed, learning.key)
        counts = problem.dataset.sizes if learning.public_counts is None else learning.public_counts
        penalty = problem.penalty_gradient(is_local=scenario.releases_per_round > 1)
        setup = setup_for(scenario, counts, layout, learning.supplied, streams, penalty)
        self.learning = learning
        self.warnings = warnings_for(scenario, setup.plan, problem.dataset)
        self.diagnostics = RoundDiagnostics(setup)
        self._wraps = [WrapCounter(setup.plan)] if setup.plan.lattice and setup.scheme else []
        sample = QueuedExchangeSample if scenario.devices else ExchangeSample
        self.exchange = sample(setup.plan.length, setup.expected_cohort * setup.protocol.messages_per_upload)
        self.stopping = StoppingRule(
            scenario.stopping, is_lower_better(scenario.stopping.metric, learning.supplied.metrics or {})
        )
        with learning.learner.torch_scope():
            cast, cheats = cast_for(scenario, actors), cheats_for(setup, problem)
        sends_only_uploads = cast.client is Client and not (cheats.all or setup.protocol.has_client_secrets)
        self.traffic = TrafficMeter(setup.protocol.messages_per_upload if sends_only_uploads else 0)
        watch = IsolationWatch if scenario.cheaters(PARAMETER_SERVER) else CheatWatch
        self._watch = [watch(setup, cheats)] if cheats.all or setup.defences else []
        self._timer = [RoundTime(scenario, devices_for(scenario, setup.record_counts))] if scenario.devices else []
        self.unlisted = UnlistedState()
        self.lost_state: list[str] = []
        """What a user's classes held outside `remembers` when the run was resumed."""
        super().__init__(
            setup,
            learning.learner,
            cast,
            [self.traffic, self.diagnostics, self.exchange, *self._wraps, *self._watch, *self._timer, *observers],
            cheats,
        )
        self.completed = self.incomplete = 0
        self.outcomes_hash = b""

    @property
    def workbench(self) -> LearningParts:
        """Returns `learning`, under the name that it was released with."""
        return self.learning

    def fresh_guarantee(self) -> Guarantee:
        """Works the guarantee out again from the scenario, since a party could have changed the run's own."""
        return guarantee_for(self.scenario, self.setup.clients, self.learning.supplied)

    @property
    def is_finished(self) -> bool:
        return super().is_finished or self.stopping.reason is not None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.outcomes_hash + self.parameter_server.weights.tobytes()).hexdigest()

    def _close_round(self, outcome: Outcome) -> None:
        super()._close_round(outcome)
        is_completed = outcome.abort_reason is None
        self.completed += is_completed
        self.incomplete += is_completed and bool(outcome.left_out)
        result = {
            "round": outcome.round,
            "status": "completed" if is_completed else "aborted",
            "included": list(outcome.included),
        }
        self.outcomes_hash = hashlib.sha256(self.outcomes_hash + json.dumps(result).encode()).digest()
        validation = None
        if is_completed and self.round % self.scenario.training.evaluate_every == 0:
            validation = self.learning.evaluator.round_metrics(outcome.weights, "validation")
        if validation and self.scenario.stops_early:
            self.stopping.consider(validation)
        record = result | {
            "left_out": outcome.left_out,
            "reason": outcome.abort_reason,
            "virtual_seconds": self.network.clock.now / 1e6,
            "validation": validation,
            **self.diagnostics.close_round(outcome),
            **({"wraps": self._wraps[0].close_round(outcome)} if self._wraps else {}),
            **(self._watch[0].close_round(outcome) if self._watch else {}),
            **(self._timer[0].close_round(outcome, self.network.clock.now) if self._timer else {}),
            "traffic": self.traffic.close_round(),
        }
        self.ledger.close_round(self.round)
        for hook in self.network.hooks.round_ended:
            hook(record)
