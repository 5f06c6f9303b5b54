"""A scenario's federation, under the collectors that make each round's record."""

import hashlib
import json
import math
from collections.abc import Iterable
from functools import cache
from inspect import get_annotations
from typing import Any

import numpy as np

from ddpsa_actors.actors.cast import Cast, cast_for
from ddpsa_actors.cheats.cheat import Cheats
from ddpsa_actors.cheats.collectors import CheatWatch, IsolationWatch
from ddpsa_actors.errors import InputError
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.federation.private_sum import Client
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.algorithm import AlgorithmTrainer
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.learning.evaluation import Metrics, Weights
from ddpsa_actors.learning.layout import Layout, marks_in
from ddpsa_actors.learning.survey.answers import answers_to_survey
from ddpsa_actors.privacy.guarantee import Guarantee
from ddpsa_actors.privacy.ledger import EVALUATION, ledger_of
from ddpsa_actors.privacy.statement import against_publishing
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.state import Remembering, State, Stateful
from ddpsa_actors.runtime.streams import streams_of
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Stopping
from ddpsa_actors.simulation.assembly.arguments import is_lower_better
from ddpsa_actors.simulation.assembly.learning import LearningParts
from ddpsa_actors.simulation.assembly.models import optimizer_for
from ddpsa_actors.simulation.assembly.network import devices_for
from ddpsa_actors.simulation.assembly.privacy import obstacles_for, plan_for, warnings_for
from ddpsa_actors.simulation.assembly.setup import cheats_for, training_setup
from ddpsa_actors.simulation.collectors.diagnostics import BufferTime, RoundDiagnostics, RoundTime, WrapCounter
from ddpsa_actors.simulation.collectors.traffic import BufferSample, ExchangeSample, QueuedExchangeSample, TrafficMeter
from ddpsa_actors.simulation.federation import Federation
from ddpsa_actors.simulation.surveying import Sums


class StoppingRule(Remembering):
    remembers = ("reason", "best", "waited")

    def __init__(self, settings: Stopping, is_lower_better: bool) -> None:
        self._settings = settings
        self._sign = -1 if is_lower_better else 1
        self.reason: str | None = None
        self.best = -math.inf
        self.waited = 0

    def consider(self, validation: Metrics) -> None:
        settings, value = self._settings, validation.get(self._settings.metric)
        goodness = -math.inf if value is None else self._sign * value
        if goodness > self.best + settings.min_improvement:
            self.best, self.waited = goodness, 0
        else:
            self.waited += 1
        if settings.target is not None and goodness >= self._sign * settings.target:
            self.reason = "target"
        elif settings.patience is not None and self.waited >= settings.patience:
            self.reason = "plateau"


_OURS = __name__.partition(".")[0]
Marks = list[str]
"""One for each number, text and array that an attribute leads to."""


class UnlistedState:
    """This compares each of a user's objects with how it began, in the attributes that no built-in class has."""

    def __init__(self) -> None:
        self._watched: list[tuple[Any, dict[str, Marks]]] = []
        self._changed_before: list[str] = []

    def watch(self, instance: Any) -> None:
        """Watches the instance from now on, if a user's class is among its bases."""
        if instance is not None and _custom_bases(instance.__class__):
            self._watched.append((instance, _marks_of(instance)))

    def checkpoint_state(self) -> State:
        return {"changed": self.changed()}

    def restore_state(self, state: State) -> None:
        self._changed_before = state["changed"]

    def require_nothing_lost(self) -> None:
        """Refuses to go on from a checkpoint that lacks something, since the result could silently be another."""
        if self._changed_before:
            raise InputError(
                f"{', '.join(self._changed_before)} changed during the run, and no checkpoint holds that, so the run "
                "cannot be resumed. Nothing was touched. List it in the class's `remembers`, or in a compressor keep "
                "it in `state`, and start again."
            )

    def changed(self) -> list[str]:
        """Returns each attribute that has changed, as `Class.attribute`."""
        found = {
            f"{_custom_bases(instance.__class__)[0].__name__}.{name}"
            for instance, before in self._watched
            for name, marks in _marks_of(instance).items()
            if marks != before.get(name, [])
        }
        return sorted(found)


def _marks_of(instance: Any) -> dict[str, Marks]:
    kind: type = type(instance)
    of_classes = {name: each for base in reversed(_custom_bases(kind)) for name, each in vars(base).items()}
    of_classes |= {name: each for own in vars(instance).get("_of_classes", {}).values() for name, each in own.items()}
    skipped = _built_in_names(kind).union(getattr(instance, "remembers", ()))
    held = {name: each for name, each in (of_classes | vars(instance)).items() if name not in skipped}
    return {name: marks_in(each) for name, each in held.items() if not name.startswith("__")}


@cache
def _custom_bases(kind: type) -> list[type]:
    return [base for base in kind.__mro__[:-1] if base.__module__.partition(".")[0] != _OURS]


@cache
def _built_in_names(kind: type) -> frozenset[str]:
    """Returns the attributes that our own classes declare."""
    ours = (base for base in kind.__mro__ if base not in _custom_bases(kind))
    return frozenset(name for base in ours for name in (*vars(base), *get_annotations(base)))


class Tally(Remembering):
    """This counts how the rounds of training ended."""

    remembers = ("completed", "with_clients_left_out", "outcomes_hash")
    completed = with_clients_left_out = 0
    outcomes_hash = b""

    def add(self, outcome: Outcome, result: dict[str, Any]) -> None:
        self.completed += outcome.abort_reason is None
        self.with_clients_left_out += outcome.abort_reason is None and bool(outcome.left_out)
        self.outcomes_hash = hashlib.sha256(self.outcomes_hash + json.dumps(result).encode()).digest()


def _further_collectors(setup: Setup, cheats: Cheats) -> list[WrapCounter | CheatWatch | RoundTime]:
    """Returns the collectors that only some runs have. Each adds its keys to a round's record."""
    scenario = setup.scenario
    collectors: list[WrapCounter | CheatWatch | RoundTime] = []
    if setup.plan.lattice and setup.scheme:
        collectors.append(WrapCounter(setup.plan))
    if cheats.all or setup.protocol.defences:
        watch = IsolationWatch if scenario.cheaters(PARAMETER_SERVER) else CheatWatch
        collectors.append(watch(setup, cheats))
    if scenario.devices:
        timer = BufferTime if scenario.federation.buffer else RoundTime
        collectors.append(timer(scenario, devices_for(scenario, setup.record_counts)))
    return collectors


class Simulation(Federation):
    def __init__(
        self,
        scenario: Scenario,
        learning: LearningParts,
        observers: Iterable[Observer] = (),
        actors: Cast | None = None,
        is_chosen: bool = False,
    ) -> None:
        """`is_chosen` says whether a sweep chooses between this run and others."""
        problem, supplied, scenario = learning.problem, learning.supplied, scenario.with_chosen(learning.chosen)
        layout, streams = Layout(problem.model), streams_of(scenario.seed, learning.key)
        counts, guarantee = learning.record_counts, learning.guarantee_for(scenario)
        penalty = None if problem.personal else problem.penalty_gradient(is_local=scenario.releases_per_round > 1)
        plan = plan_for(scenario, guarantee, counts, layout.groups(scenario.clip_per), supplied)
        self.optimizer = optimizer_for(scenario, supplied, layout, penalty, problem.padding_rows())
        setup = training_setup(plan, scenario, counts, layout.weights(), streams, self.optimizer, penalty, supplied)
        self.learning, self.warnings = learning, warnings_for(scenario, setup.plan, problem.dataset)
        with learning.learner.torch_scope():
            cast, cheats = cast_for(scenario, actors), cheats_for(setup, problem)
        self.tally, self.unlisted = Tally(), UnlistedState()
        self.diagnostics = RoundDiagnostics(setup, problem.task.loss_unit)
        self.stopping = StoppingRule(
            scenario.stopping, is_lower_better(scenario.stopping.metric, supplied.metrics or {})
        )

        messages_per_upload = max(1, len(setup.servers))
        sends_only_uploads = (
            cast.client is Client and not (cheats.all or setup.protocol.is_own) and scenario.stages == 1
        )
        is_buffered = bool(scenario.federation.buffer)
        self.traffic = TrafficMeter(setup.servers, messages_per_upload if sends_only_uploads else 0)
        sample = BufferSample if is_buffered else QueuedExchangeSample if scenario.devices else ExchangeSample
        self.exchange = sample(setup.plan.length, setup.expected_cohort * messages_per_upload)
        self._further = _further_collectors(setup, cheats)
        collectors = self.traffic, self.diagnostics, self.exchange, *self._further
        super().__init__(setup, learning.learner, cast, [*collectors, *observers], None, cheats, self.unlisted.watch)

        self.statistics: Sums | None = learning.statistics
        self.obstacles = obstacles_for(scenario, supplied, problem.dataset, is_chosen)
        if self.statistics and self.statistics.failure:
            self.obstacles.append(f"{self.statistics.failure} Ease the faults.")
        is_publishable = not [*against_publishing(guarantee, self.unverified), *self.obstacles]
        self.evaluation = Sums(EVALUATION, scenario, guarantee, supplied) if is_publishable else None
        """The sums behind the test metrics of a release, which only a publishable run has."""
        self.ledger = ledger_of(self.account, {each.phase.name: each.account for each in self.sums_outside_training})

    @property
    def sums_outside_training(self) -> list[Sums]:
        return [each for each in (self.statistics, self.evaluation) if each]

    async def evaluate(self, observers: Iterable[Observer] = ()) -> None:
        """Takes the sums of the trained model's answers on the test rows, if the run is to be published."""
        if self.evaluation and not self.tally.completed:
            self.obstacles.append("No round of training completed. Ease the faults.")
        if self.evaluation and not np.isfinite(self.parameter_server.weights).all():
            self.obstacles.append("The run diverged. Lower training.learning_rate.")
        if (sums := self.evaluation) is None or sums.findings or self.obstacles:
            return
        variables, rows = answers_to_survey(
            self.learning.evaluator,
            self.learning.problem,
            self.trained(),
            self.setup.plan.guarantee.unit.is_whole_client,
            seed=lambda start: self.streams.torch_seed(f"torch/evaluation/{start}", sums.rounds[0]),
        )
        await sums.take(variables, rows, self.streams, self.cast, observers)

    def trained(self) -> Weights:
        """Returns the model's weights as they are now, or what gives those of each client's own model."""
        server, trainer, states = self.parameter_server, self.learning.learner.trainer, self.parties.executor.states
        if not (isinstance(trainer, AlgorithmTrainer) and trainer.procedure.personalises and states):
            return server.weights
        batch = Batch((), self.round + 1, server.weights, None, 0, server.sent_back, states.by_client)
        return lambda client: trainer.own_weights(batch.of((client,)))

    def fresh_guarantee(self) -> Guarantee:
        """Works the guarantee out again from its scenario, since a party could have changed the run's own."""
        return self.learning.guarantee_for(self.scenario)

    @property
    def is_finished(self) -> bool:
        return super().is_finished or self.stopping.reason is not None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.tally.outcomes_hash + self.parameter_server.weights.tobytes()).hexdigest()

    def stateful_parts(self) -> dict[str, Stateful]:
        """Returns what a checkpoint holds. New actors touch their alarms, so the network is restored after them."""
        names = "network", "ledger", "tally", "diagnostics", "traffic", "exchange", "stopping", "unlisted"
        sums: dict[str, Stateful] = {each.phase.name: each for each in self.sums_outside_training}
        return {"federation": self} | {name: getattr(self, name) for name in names} | sums

    def _close_round(self, outcome: Outcome) -> None:
        super()._close_round(outcome)
        record = self.record_of(outcome)
        self.tally.add(outcome, {key: record[key] for key in ("round", "status", "included")})
        record["validation"] = self._validation(outcome)
        for collector in (self.diagnostics, *self._further):
            record |= collector.close_round(outcome)
        record["traffic"] = self.traffic.close_round()
        for hook in self.network.hooks.round_ended:
            hook(record)

    def _validation(self, outcome: Outcome) -> dict[str, Any] | None:
        if outcome.abort_reason is not None or self.round % self.scenario.training.evaluate_every:
            return None
        validation = self.learning.evaluator.round_metrics(self.trained(), "validation")
        if validation and self.scenario.stops_early:
            self.stopping.consider(validation)
        return validation
