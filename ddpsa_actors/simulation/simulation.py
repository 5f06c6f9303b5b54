"""One federation, from its first round to its last."""

import hashlib
import json
import time
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import cast

from ddpsa_actors.errors import StalledError
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.torch_state import flushes_denormals
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.protocol.batched_updates import BatchedUpdates
from ddpsa_actors.protocol.client_steps import StepsRunner
from ddpsa_actors.protocol.contexts import Contexts
from ddpsa_actors.protocol.parameter_server import ParameterServer
from ddpsa_actors.protocol.readings import Outcome
from ddpsa_actors.protocol.screening import Screen
from ddpsa_actors.runtime.observer import Observer, Taps
from ddpsa_actors.runtime.process_state import Turn
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.runtime.system import ActorSystem
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.network import network_for
from ddpsa_actors.simulation.assembly.setup import setup_for
from ddpsa_actors.simulation.cast import Cast, cast_for, own_receivers
from ddpsa_actors.simulation.instruments.exchange import ExchangeSample
from ddpsa_actors.simulation.instruments.round_figures import RoundFigures
from ddpsa_actors.simulation.instruments.traffic import TrafficMeter
from ddpsa_actors.simulation.learning_parts import LearningParts
from ddpsa_actors.simulation.stopping import StoppingRule

# A round with this many times the events that the protocol needs is going in circles.
_PATIENCE = 100


class Simulation:
    def __init__(
        self,
        scenario: Scenario,
        learning: LearningParts,
        observers: Iterable[Observer] = (),
        actors: Cast | None = None,
    ) -> None:
        self.scenario, self.learning = scenario, learning
        self.streams = Streams(scenario.seed)
        self.setup = setup_for(scenario, learning.problem.dataset.sizes, Layout(learning.problem.model))
        self.ledger = Ledger(self.setup.plan.guarantee)
        self.traffic = TrafficMeter()
        self.round_figures = RoundFigures(self.setup)
        self.exchange = ExchangeSample(self.setup.plan.length * self.setup.expected_cohort * max(1, scenario.servers))
        self.stopping = StoppingRule(scenario.stopping)
        self.network = network_for(scenario, Taps([self.traffic, self.round_figures, self.exchange, *observers]))
        with learning.problem.torch_state.turn(self.streams.integer("torch/actors")):
            self.cast = cast_for(scenario, actors)
            self._create_parties()
        self.round = self.completed = self.incomplete = 0
        self.outcomes_hash = b""
        self.round_seconds = 0.0

    def _create_parties(self) -> None:
        learner, port, own_roles = self.learning.learner, self.network.port, self.cast.replacements()
        contexts = Contexts(self.setup, self.streams)
        self.steps = StepsRunner(self.cast.client.steps, contexts, learner)
        updates = BatchedUpdates(self.setup, learner, self.steps, self.ledger)
        self.screen = Screen(self.setup, port, own_roles, own_receivers(self.cast))
        self.system = ActorSystem(
            self.network, partial(self.cast.create, port, contexts, updates.for_clients()), self.screen
        )
        self.parameter_server = self.screen.latest = cast(ParameterServer, self.system.actor(PARAMETER_SERVER))

    @property
    def workbench(self) -> LearningParts:
        """The released name of `learning`."""
        return self.learning

    @property
    def is_finished(self) -> bool:
        return self.round >= self.scenario.training.rounds or self.stopping.reason is not None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.outcomes_hash + self.parameter_server.weights.tobytes()).hexdigest()

    async def run(self, between_rounds: Callable[[], None] = lambda: None) -> None:
        most_events = _PATIENCE * (self.setup.clients + 10) * (len(self.setup.servers) + 2)
        events, mark = -1, time.perf_counter()  # `after_event` is also called before the first.

        def after_event() -> bool:
            nonlocal events, mark
            events += 1
            if self.round_figures.outcome is not None:
                self._close_round(self.round_figures.outcome)
                events, previous, mark = 0, mark, time.perf_counter()
                self.round_seconds += mark - previous
                between_rounds()
            elif events > most_events:
                raise StalledError(f"it is still going after {most_events:,} events")
            return self.is_finished

        def turn_for_instant() -> Turn:
            return self.learning.problem.torch_state.turn(self.streams.integer(f"torch/actors/{self.round}/{events}"))

        for tap in self.network.taps.started:
            tap(self)
        try:
            # Stock actors compute in NumPy, which only one of torch's settings reaches. Batches take their own turns.
            needs_turns = self.cast.replacements() or flushes_denormals()
            await self.system.run(after_event, turn_for_instant if needs_turns else nullcontext)
        except StalledError as stall:
            raise StalledError(f"Round {self.round + 1} will never end: {stall}.") from None
        finally:
            self.network.taps.detach()

    def _close_round(self, outcome: Outcome) -> None:
        self.round += 1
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
            validation = self.learning.evaluator.metrics(outcome.weights, "validation")
        if validation and self.scenario.stops_early:
            self.stopping.consider(validation)
        record = result | {
            "left_out": outcome.left_out,
            "reason": outcome.abort_reason,
            "virtual_seconds": self.network.clock.now / 1e6,
            "validation": validation,
            **self.round_figures.close_round(self.round),
            "traffic": self.traffic.close_round(),
        }
        self.ledger.close_round(self.round)
        self.network.close_round(self.round)
        for tap in self.network.taps.round_ended:
            tap(record)
