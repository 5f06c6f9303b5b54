"""The learner and the evaluator."""

from collections.abc import Callable

import numpy as np

from ddpsa_actors.arrays import Ints
from ddpsa_actors.learning.data.source_records import require_memory
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.learner import Learner, LearnerSettings
from ddpsa_actors.learning.local_work import LocalTraining, LocalWork
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.figures import own_metrics
from ddpsa_actors.simulation.assembly.problem import problem_for
from ddpsa_actors.simulation.assembly.sharing import scheme_for
from ddpsa_actors.simulation.learning_parts import LearningParts

MakeLearner = Callable[[Problem, LearnerSettings], Learner]

_WORKING_VECTORS = 12
_BYTES_PER_MESSAGE = 500
_BYTES_PER_CLIENT = 1000
_BYTES_PER_ACTIVE_CLIENT = 4000


def prepare_learning(scenario: Scenario, supplied: Supplied, make_learner: MakeLearner = Learner) -> LearningParts:
    metrics = own_metrics(scenario, supplied)
    problem = problem_for(scenario, supplied)
    _require_memory(scenario, problem)
    with problem.torch_state.turn():
        learner = make_learner(problem, learner_settings(scenario, problem.dataset.sizes))
        evaluator = Evaluator(problem, learner.engine.chunk_records, metrics, scenario.stopping.metric)
    return LearningParts(problem, learner, evaluator, supplied)


def learner_settings(scenario: Scenario, record_counts: Ints) -> LearnerSettings:
    training, work = scenario.training, LocalWork()
    if scenario.privacy.unit == "client":
        expected_batches = training.sample_rate * np.maximum(1, record_counts)
        work = LocalTraining(training.local_learning_rate, expected_batches, training.local_steps)
    watched = frozenset(map(index_of, scenario.observe.clients))
    return LearnerSettings(work, training.sample_rate, watched, training.memory_gb, Streams(scenario.seed))


def _require_memory(scenario: Scenario, problem: Problem) -> None:
    federation, clients = scenario.federation, len(problem.dataset.sizes)
    cohort = federation.clients_per_round or min(clients, round(1.5 * federation.client_rate * clients) + 10)
    parameters, servers = Layout(problem.model).size, scenario.servers
    # All of a round's shares are in flight at once.
    scheme = scheme_for(scenario, parameters)
    vectors = cohort * (scheme.long_shares if scheme else 1) + 2 * servers + _WORKING_VECTORS
    actors = clients * _BYTES_PER_CLIENT + cohort * (_BYTES_PER_ACTIVE_CLIENT + servers * _BYTES_PER_MESSAGE)
    require_memory(
        f"A round of {cohort:,} clients, {servers} servers and {parameters:,} parameters",
        2 * problem.dataset.nbytes + 8 * parameters * vectors + actors,
        scenario.training.memory_gb,
    )
