"""What the evaluation of a release asks about the trained model's answers on the test rows."""

import copy
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.learning.evaluation import Evaluator, Weights
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.survey.metrics import Measured, RightAnswers, Scores
from ddpsa_actors.learning.survey.questions import Rows
from ddpsa_actors.learning.survey.survey import Variable
from ddpsa_actors.learning.tasks.classification import Classification


def answers_to_survey(
    evaluator: Evaluator, problem: Problem, weights: Weights, is_by_client: bool, seed: Callable[[int], int]
) -> tuple[list[Variable], Rows]:
    """The variables follow from what the model says of a blank record, so that no test row chooses them."""
    dataset, owners = problem.dataset, problem.dataset.test_clients
    assert owners is not None
    task, of_blanks = copy.copy(problem.task), list[Floats]()  # A copy forgets how validation rows were read.
    public = Layout(problem.with_personal().model).weights() if callable(weights) else weights
    for x, y in problem.public_records():
        with suppress(Exception):  # The model or the loss may take only some blank records.
            of_blanks += list(evaluator.answers_by_record(public, task, x, y, int))
    has_two_classes = any(np.isfinite(each[1]) for each in of_blanks)
    persons = dataset.persons["test"] if dataset.persons else None
    order = np.lexsort([owners] if persons is None else [persons, owners])[(owners < 0).sum() :]
    values = np.full((len(order), 3), np.nan)
    if of_blanks:
        values = evaluator.answers_by_record(weights, task, *problem.tensors(dataset.test), seed, owners)[order]
    asked: list[tuple[Variable, Floats]] = [(Measured(), values[:, :1]), (Measured(), values[:, 1:2])]
    if isinstance(problem.task, Classification):
        asked = [(Scores(), values[:, 1:]) if has_two_classes else (RightAnswers(), values[:, :1])]
    sizes = np.bincount(owners[order], minlength=len(dataset.sizes))
    rows = Rows.of([each for _, each in asked], sizes, is_by_client, None if persons is None else persons[order])
    return [each for each, _ in asked], rows
