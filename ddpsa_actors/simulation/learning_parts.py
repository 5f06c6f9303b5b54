"""The costly part of a simulation: data in memory and models ready to compute. Runs can share one."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import safetensors.torch

from ddpsa_actors.learning.data.source_records import require_memory
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.gradients.strategy import trial_records
from ddpsa_actors.learning.layout import Layout, saved_tensors
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.problem import Problem, Supplied, load_problem
from ddpsa_actors.learning.torch_state import reproducible, seed_torch
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import source_file

MakeLearner = Callable[[Scenario, Problem], Learner]

_WORKING_VECTORS = 12
_BYTES_PER_MESSAGE = 500
_BYTES_PER_CLIENT = 1000
_BYTES_PER_ACTIVE_CLIENT = 4000


@dataclass(frozen=True)
class LearningParts:
    problem: Problem
    learner: Learner
    evaluator: Evaluator

    def fingerprints(self, scenario: Scenario) -> dict[str, str]:
        """Hashes of what a resumed run must find unchanged."""
        model = hashlib.sha256(safetensors.torch.save(saved_tensors(self.problem.model)))
        references = [scenario.model.factory, *scenario.actors.model_dump().values()]
        files = {source_file(reference) for reference in references if reference}
        code = {
            f"code in {file.name}": hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file()
        }
        return {
            "input data": self.problem.dataset.fingerprint(),
            "starting model": model.hexdigest(),
            **code,
            "behaviour of the model or loss": self._behaviour(scenario),
        }

    def _behaviour(self, scenario: Scenario) -> str:
        """The starting losses of a few records, which tell of changes in code that no fingerprinted file holds."""
        x, y = trial_records(self.learner.x, self.learner.y)
        model = self.evaluator.model_with(Layout(self.problem.model).weights())
        with reproducible(scenario.training):
            seed_torch(0, x.device)
            try:
                return " ".join(f"{loss:.4g}" for loss in self.problem.loss(model(x), y).tolist())
            except Exception as error:  # The run itself reports it, with the client and the round.
                return type(error).__name__


def prepare_learning(scenario: Scenario, supplied: Supplied, make_learner: MakeLearner = Learner) -> LearningParts:
    with reproducible(scenario.training):
        problem = load_problem(scenario, supplied)
        _require_memory(scenario, problem)
        learner = make_learner(scenario, problem)
        return LearningParts(problem, learner, Evaluator(problem, learner.engine.chunk_records))


def _require_memory(scenario: Scenario, problem: Problem) -> None:
    federation, clients = scenario.federation, len(problem.dataset.sizes)
    cohort = federation.clients_per_round or min(clients, round(1.5 * federation.client_rate * clients) + 10)
    parameters, servers = Layout(problem.model).size, scenario.servers
    # All of a round's shares are in flight at once.
    vectors_each = servers if scenario.sharing.scheme in ("additive", "shamir") else 1
    vectors = cohort * vectors_each + 2 * servers + _WORKING_VECTORS
    actors = clients * _BYTES_PER_CLIENT + cohort * (_BYTES_PER_ACTIVE_CLIENT + servers * _BYTES_PER_MESSAGE)
    require_memory(
        f"A round of {cohort:,} clients, {servers} servers and {parameters:,} parameters",
        2 * problem.dataset.nbytes + 8 * parameters * vectors + actors,
        scenario.training.memory_gb,
    )
