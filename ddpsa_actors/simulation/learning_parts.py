"""The costly part of a simulation: data in memory and models ready to compute. Runs can share one."""

from dataclasses import dataclass

from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied


@dataclass(frozen=True)
class LearningParts:
    problem: Problem
    learner: Learner
    evaluator: Evaluator
    supplied: Supplied
    warnings: list[str]
