"""The task, with its labels in the form that the loss wants."""

import copy
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.dataset import Records
from ddpsa_actors.learning.data.labels import relabelled, weights_by_class
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.model_copies import copy_of
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.tasks.classification import Classification
from ddpsa_actors.learning.tasks.label_forms import INDICES, LabelForm, label_form
from ddpsa_actors.learning.tasks.regression import Regression
from ddpsa_actors.learning.tasks.task import Task
from ddpsa_actors.scenario.schema import Scenario


def task_for(scenario: Scenario, loss: Loss | None) -> Task[Any]:
    if loss is not None and not callable(loss):
        raise InputError(f"loss must be a function of outputs and targets, not {type(loss).__name__}.")
    return Classification(loss) if scenario.data.has_classes else Regression(loss)


def with_labels_and_weights(problem: Problem, scenario: Scenario) -> Problem:
    settings, dataset, loss = scenario.data, problem.dataset, problem.task.custom_loss
    if not settings.has_classes or (loss is None and not settings.class_weights):
        return problem
    form, weights = INDICES if loss is None else _label_form(problem, loss), None
    if settings.class_weights:
        if loss is not None and math.prod(dataset.train.y.shape[1:]) > 1:
            raise InputError(
                "With your own loss, data.class_weights needs one label per record. Weigh them in the loss."
            )
        weights = weights_by_class(settings.class_weights, dataset.classes, settings.positive or ())
    if form.labels:
        splits: dict[str, Any] = {name: getattr(dataset, name) for name in ("train", "validation", "test")}
        splits = {name: Records(x, relabelled(y, form.labels)) for name, (x, y) in splits.items()}
        dataset = replace(dataset, classes=form.classes or dataset.classes, **splits)
    return replace(problem, dataset=dataset, task=Classification(loss, form, weights))


def _label_form(problem: Problem, loss: Loss) -> LabelForm:
    x, y = problem.tensors(Records(*(np.zeros_like(array[[0, 0]]) for array in problem.dataset.train)))
    with (
        problem.torch_settings.scoped(),
        torch.no_grad(),
        suppress(Exception),
    ):  # A client meets any failure, and names it.
        return label_form(loss, copy_of(problem.model).eval()(x), y, problem.dataset.classes)
    return INDICES


def loss_warnings(problem: Problem) -> list[str]:
    """A loss that has a gradient when its outputs have none reads parameters, which cannot be those of our copy."""
    if problem.task.custom_loss is None:
        return []
    x, y = problem.tensors(Records(*(np.zeros_like(array[:1]) for array in problem.dataset.train)))
    with problem.torch_settings.scoped(), suppress(Exception):  # A client meets any failure, and names it.
        with torch.no_grad():
            outputs = copy_of(problem.model).eval()(x)
        if copy.deepcopy(problem.loss)(outputs, y).requires_grad:
            return [
                "The loss reads parameters that it is not given, and that part has no effect: the run trains a copy "
                "of the model. Pass a term on the model's parameters as penalty=fn(model)."
            ]
    return []
