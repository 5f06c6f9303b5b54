"""The problem, with the learner and the evaluator for it. They are a simulation's costly part, which runs can share."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import nn

from ddpsa_actors.arrays import Ints
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.algorithm import Procedure
from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.data.features import Features
from ddpsa_actors.learning.data.labels import class_weights_in, relabelled
from ddpsa_actors.learning.data.records import parts_of
from ddpsa_actors.learning.data.splitting import Split
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.extractor import Extractor, FeatureStore
from ddpsa_actors.learning.inputs import answer_with_logits, take_fields, working_dtype
from ddpsa_actors.learning.layout import Layout, bytes_in
from ddpsa_actors.learning.learner import Learner, LearnerSettings
from ddpsa_actors.learning.local_training import LocalSgd
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.tasks.classification import INDICES, Classification, LabelForm, label_form
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.privacy.cohorts import sampling_could_amplify
from ddpsa_actors.privacy.guarantee import Guarantee, Phase
from ddpsa_actors.runtime.streams import Key, Streams, streams_of
from ddpsa_actors.scenario.choosing import Choices
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.arguments import custom_metrics
from ddpsa_actors.simulation.assembly.checks import about_model, checked_loss, require_fitting_records
from ddpsa_actors.simulation.assembly.data import dataset_of
from ddpsa_actors.simulation.assembly.mechanisms import procedure_for
from ddpsa_actors.simulation.assembly.memory import require_memory_for
from ddpsa_actors.simulation.assembly.models import (
    custom_loss,
    custom_model,
    extractor_for,
    freeze_personal,
    model_for_records,
    task_for,
)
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


def problem_for(
    scenario: Scenario, supplied: Supplied, split: Split, features: Features, store: FeatureStore | None = None
) -> Problem:
    def dataset_with(dtype: DTypeLike, extractor: Extractor | None) -> Dataset:
        if extractor is None:
            return dataset_of(scenario, split, features, dtype)
        memory_gb = scenario.training.memory_gb
        return dataset_of(scenario, split, features, dtype, lambda x: extractor.of_all(x, store, memory_gb).__getitem__)

    return problem_on(dataset_with, scenario, supplied)


def problem_on(
    dataset_with: Callable[[DTypeLike, Extractor | None], Dataset], scenario: Scenario, supplied: Supplied
) -> Problem:
    """The dataset is made only once the model is known, since it takes the model's type of number."""
    settings = _torch_settings_for(scenario)
    if not (supplied.penalty is None or callable(supplied.penalty)):
        raise InputError(f"penalty must be a function of the model, not {type(supplied.penalty).__name__}.")
    with settings.scoped():
        own, extractor = custom_model(scenario, supplied), extractor_for(scenario, settings)
        dtype = np.float32 if own is None or working_dtype(own) == torch.float32 else np.float64
        dataset = dataset_with(dtype, extractor)
        model, record_shape = (own, None) if own is not None else model_for_records(scenario, dataset)
        task = task_for(scenario, custom_loss(scenario, supplied), dataset.features.target)
        is_recurrent = any(isinstance(each, nn.RNNBase) for each in model.modules())
        settings = replace(settings, default_dtype=torch.get_default_dtype(), uses_cudnn=not is_recurrent)
        if parts_of(dataset.train.x):
            take_fields(model)
        problem = Problem(dataset, model.to(settings.device), task, settings, record_shape, supplied.penalty, extractor)
        if own is not None and _is_read_at_logits(problem):
            answer_with_logits(model)
        problem = _in_a_type_that_works(problem)
        if own is not None:
            require_fitting_records(problem)
    problem = _with_labels_and_weights(problem, scenario)
    return replace(problem, personal=freeze_personal(problem.model, scenario, supplied))


def _torch_settings_for(scenario: Scenario) -> TorchSettings:
    if scenario.training.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f'training.device is "cuda", but torch {torch.__version__} finds no CUDA device.')
    return TorchSettings(torch.device(scenario.training.device), scenario.training.threads)


def _is_read_at_logits(problem: Problem) -> bool:
    """Says whether the model answers with an object that has `logits`, and the loss cannot take that whole."""
    has_logits = False
    for x, y in problem.public_records():
        with torch.no_grad(), suppress(Exception):  # A failure of the model is met, and named, by a client.
            has_logits = hasattr(outputs := problem.outputs_on(x.clone()), "logits")
            if has_logits and problem.task.custom_loss is not None:
                copy.deepcopy(problem.loss)(outputs, y)
                return False
            return has_logits
    return has_logits


def _in_a_type_that_works(problem: Problem) -> Problem:
    """A model written for a default type of float64 may make tensors that it cannot use under float32."""
    if Layout(problem.model).dtype != torch.float64:
        return problem
    for dtype, (x, y) in product((problem.torch_settings.default_dtype, torch.float64), problem.public_records()):
        state = replace(problem.torch_settings, default_dtype=dtype)
        with state.scoped(), suppress(Exception):  # Any other failure is met, and named, by a client.
            copy.deepcopy(problem.loss)(problem.outputs_on(x.clone()), y)
            return replace(problem, torch_settings=state)
    return problem


def _with_labels_and_weights(problem: Problem, scenario: Scenario) -> Problem:
    settings, dataset, loss = scenario.data, problem.dataset, problem.task.custom_loss
    if not settings.has_classes or (loss is None and not settings.class_weights):
        return problem
    form, weights = INDICES if loss is None else _label_form(problem, loss), None
    if settings.class_weights:
        if loss is not None and math.prod(dataset.train.y.shape[1:]) > 1:
            raise InputError(
                "With your own loss, data.class_weights needs one label per record. Weigh them in the loss."
            )
        weights = class_weights_in(settings, dataset.classes)
    if form.labels:
        splits: dict[str, Any] = {name: getattr(dataset, name) for name in ("train", "validation", "test")}
        splits = {name: Records(x, relabelled(y, form.labels)) for name, (x, y) in splits.items()}
        dataset = replace(dataset, classes=form.classes or dataset.classes, **splits)
    return replace(problem, dataset=dataset, task=Classification(loss, form, weights))


def _label_form(problem: Problem, loss: Loss) -> LabelForm:
    x, y = problem.tensors(Records(*(np.zeros_like(array[[0, 0]]) for array in problem.dataset.train)))
    # A client meets any failure, and names it.
    with problem.torch_settings.scoped(), torch.no_grad(), suppress(Exception):
        return label_form(loss, problem.outputs_on(x), y, problem.dataset.classes)
    return INDICES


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
        settings = learner_settings(scenario, problem.dataset.sizes, streams_of(scenario.seed, key), procedure)
        learner = make_learner(problem, settings)
        evaluator = Evaluator(learner.problem, learner.engine.chunk_records, metrics, scenario.stopping.metric)
        warnings += about_model(learner.problem, learner.engine, supplied.model)
    return LearningParts(problem, learner, evaluator, supplied, warnings, key)


def learner_settings(
    scenario: Scenario, record_counts: Ints, streams: Streams, procedure: Procedure | None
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
