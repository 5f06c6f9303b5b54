"""The learner and the evaluator, which are the costly part of a simulation. Runs can share them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.algorithm import Procedure
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.layout import Layout, bytes_in
from ddpsa_actors.learning.learner import Learner, LearnerSettings
from ddpsa_actors.learning.local_training import LocalSgd
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.cohorts import sampling_could_amplify
from ddpsa_actors.privacy.guarantee import Guarantee, Phase
from ddpsa_actors.runtime.streams import Key, Streams, streams_of
from ddpsa_actors.scenario.choosing import Choices
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.arguments import custom_metrics
from ddpsa_actors.simulation.assembly.checks import about_model, checked_loss
from ddpsa_actors.simulation.assembly.mechanisms import procedure_for
from ddpsa_actors.simulation.assembly.memory import require_memory_for
from ddpsa_actors.simulation.assembly.privacy import guarantee_for, placement_for, unit_for

MakeLearner = Callable[[Problem, LearnerSettings], Learner]


@dataclass(frozen=True)
class LearningParts:
    problem: Problem
    learner: Learner
    evaluator: Evaluator
    supplied: Supplied
    warnings: list[str]
    key: Key | None = field(repr=False)
    """The key of all secret draws, or None if they follow from the seed."""
    public_counts: Ints | None = None
    """Each client's number of records as the parties are told it, where the true one is not public."""
    phases: tuple[Phase, ...] = ()
    """The phases that share training's budget."""
    statistics: Any = None
    """The `Sums` that were taken before training, if all rows are covered."""
    chosen: Choices = field(default_factory=dict)
    """The values for the keys that the scenario left to the run."""

    @property
    def record_counts(self) -> Ints:
        return self.problem.dataset.units if self.public_counts is None else self.public_counts

    def guarantee_for(self, scenario: Scenario, clients: int | None = None) -> Guarantee:
        return guarantee_for(
            scenario.with_chosen(self.chosen), clients or len(self.record_counts), self.supplied, self.phases
        )


def learning_around(
    problem: Problem,
    scenario: Scenario,
    supplied: Supplied,
    make_learner: MakeLearner = Learner,
    key: Key | None = None,
) -> LearningParts:
    metrics = custom_metrics(scenario, supplied)
    procedure = procedure_for(scenario, supplied, parameters := Layout(problem.model).size)
    length = sum(procedure.sent.values()) if procedure else parameters
    require_memory_for(scenario, problem.dataset, length, bytes_in(problem.model), supplied)
    warnings = problem.dataset.warnings + checked_loss(problem)
    with problem.torch_settings.scoped():
        learner = make_learner(
            problem, learner_settings(scenario, problem.dataset.sizes, streams_of(scenario.seed, key), procedure)
        )
        evaluator = Evaluator(learner.problem, learner.engine.chunk_records, metrics, scenario.stopping.metric)
        warnings += about_model(learner.problem, learner.engine, supplied.model)
    return LearningParts(problem, learner, evaluator, supplied, warnings, key)


def learner_settings(
    scenario: Scenario, record_counts: Ints, streams: Streams, procedure: Procedure | None = None
) -> LearnerSettings:
    training, watched = scenario.training, frozenset(map(index_of, scenario.observe.clients))
    sgd = local_sgd(scenario, record_counts) if scenario.privacy.unit == "client" else None
    return LearnerSettings(
        sgd,
        scenario.releases_per_round,
        training.sample_rate,
        watched,
        training.memory_gb,
        streams,
        scenario.privacy.covers_all_rows,
        procedure,
    )


def local_sgd(scenario: Scenario, record_counts: Ints) -> LocalSgd:
    training, clients = scenario.training, len(record_counts)
    return LocalSgd(
        training.local_steps,
        training.local_learning_rate,
        expected_batches=training.sample_rate * np.maximum(1, record_counts),
        proximal=training.proximal,
        takes_all_records=training.sample_rate == 1,
        hides_others=scenario.privacy.covers_all_rows
        or sampling_could_amplify(scenario, unit_for(scenario, clients), placement_for(scenario, clients)),
    )
