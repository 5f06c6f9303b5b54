"""Takes a scenario from its files to what training needs. Where all rows are covered, private sums come in between."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from ddpsa_actors.actors.cast import Cast, cast_for
from ddpsa_actors.learning.extractor import FeatureStore
from ddpsa_actors.learning.held_records import refuse_held_records
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.ledger import STATISTICS
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.streams import Key, streams_of
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario.choosing import Choices
from ddpsa_actors.scenario.loading import with_seeded_default
from ddpsa_actors.scenario.modes import SECRET
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.arguments import custom_metrics
from ddpsa_actors.simulation.assembly.data import public_features, split_for
from ddpsa_actors.simulation.assembly.findings import (
    about_findings,
    base_outputs,
    chosen_for,
    counts_from,
    features_from,
)
from ddpsa_actors.simulation.assembly.learning import LearningParts, MakeLearner, learning_around, problem_for
from ddpsa_actors.simulation.assembly.mechanisms import claims_epsilon
from ddpsa_actors.simulation.assembly.models import at_base_rates
from ddpsa_actors.simulation.assembly.privacy import guarantee_for
from ddpsa_actors.simulation.assembly.statistics import phases_for, rows_of, variables_of
from ddpsa_actors.simulation.surveying import Sums


class Preparation:
    def __init__(self, scenario: Scenario, supplied: Supplied, key: Key | None = None) -> None:
        """Reads the data. `key` is that of a secret run which goes on, and a new one gets its own from the system."""
        self.scenario, self._supplied = scenario, supplied
        self.key = Key.fresh() if key is None and scenario.privacy.randomness == SECRET else key
        custom_metrics(scenario, supplied)  # A mistake there shows before the data is read.
        self.split = split_for(scenario, supplied)
        self._phases = phases_for(scenario, self.split.source)
        self.statistics = self.sums_under(scenario) if scenario.privacy.covers_all_rows else None

    def sums_under(self, scenario: Scenario) -> Sums:
        """Returns the sums of statistics before they are taken, for this scenario or for one with other faults."""
        training = guarantee_for(scenario, len(self.split.sizes), self._supplied, self._phases)
        return Sums(STATISTICS, scenario, training, self._supplied)

    async def take_statistics(
        self, actors: Cast | None = None, observers: Iterable[Observer] = (), into: Sums | None = None
    ) -> None:
        if sums := into or self.statistics:
            variables, rows = variables_of(self.scenario, self.split.source), rows_of(self.scenario, self.split)
            streams = streams_of(self.scenario.seed, self.key)
            await sums.take(variables, rows, streams, cast_for(sums.scenario, actors), observers)

    def learning(
        self, make_learner: MakeLearner = Learner, store: FeatureStore | None = None, chosen: Choices | None = None
    ) -> LearningParts:
        """Any statistics must have been taken, or restored. `chosen` is what a run that goes on chose when it began."""
        scenario, supplied, split, sums = self.scenario, self._supplied, self.split, self.statistics
        if sums is None:
            problem = problem_for(scenario, supplied, split, public_features(scenario, split), store)
            return self._learning_around(problem, scenario, make_learner)
        features = features_from(scenario, supplied, split.source, sums.findings)
        chosen = chosen or chosen_for(scenario, supplied, split, features, sums.findings)
        scenario = scenario.with_chosen(chosen)
        problem = problem_for(scenario, supplied, split, features, store)
        if features.centring:
            at_base_rates(problem.model, base_outputs(scenario, split.source, sums.findings))
        learning = self._learning_around(problem, scenario, make_learner)
        about_sums = sums.warnings + ([] if sums.failure else [*about_findings(scenario, split.source, sums.findings)])
        return replace(
            learning,
            warnings=learning.warnings + about_sums,
            public_counts=counts_from(sums.findings, len(split.sizes)),
            phases=tuple(sums.as_taken if each == sums.phase else each for each in self._phases),
            statistics=sums,
            chosen=chosen,
        )

    def _learning_around(self, problem: Problem, scenario: Scenario, make_learner: MakeLearner) -> LearningParts:
        if claims_epsilon(scenario, self._supplied):
            refuse_held_records(problem, self._supplied.data)
        return learning_around(problem, scenario, self._supplied, make_learner, self.key)


def prepare_learning(
    scenario: Scenario, supplied: Supplied, actors: Cast | None = None, observers: Iterable[Observer] = ()
) -> LearningParts:
    preparation = Preparation(scenario, supplied)
    if preparation.statistics:
        run_blocking(partial(preparation.take_statistics, actors, observers))
    return preparation.learning()


def repeatable_learning(
    scenario: Scenario, supplied: Supplied, actors: Cast | None = None, observers: Iterable[Observer] = ()
) -> LearningParts:
    """A probe, an audit or a check publishes nothing, so it draws from the seed unless the scenario itself says not."""
    return prepare_learning(with_seeded_default(scenario), supplied, actors, observers)
