"""The task, the starting model and torch's settings, which with the data make the problem."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.data.source_records import require_memory
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.models import Architecture, Cnn, Linear, Mlp, Shape
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.supplied import Supplied, supplied_records
from ddpsa_actors.learning.tasks import Classification, Regression, Task
from ddpsa_actors.learning.torch_state import TorchState
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_reference
from ddpsa_actors.simulation.assembly.data import dataset_for, has_classes

_TASKS: dict[str, Callable[[Loss | None], Task]] = {"regression": Regression, "classification": Classification}
_BYTES_PER_PARAMETER = 100
# A factory's file runs once in a process, and may choose torch's default type as it does.
_DEFAULT_DTYPE_OF: WeakKeyDictionary[Any, torch.dtype] = WeakKeyDictionary()


def problem_for(scenario: Scenario, supplied: Supplied) -> Problem:
    state, task = torch_state_for(scenario), _TASKS[scenario.data.task](supplied.loss)
    with state.turn():
        source = None if supplied.data is None else supplied_records(supplied.data, has_classes(scenario))
        dataset = dataset_for(scenario, source)
        model, record_shape = (supplied.model, None) if supplied.model is not None else _model(scenario, dataset, task)
        state = replace(state, default_dtype=torch.get_default_dtype())
        return _in_a_type_that_works(Problem(dataset, _own_copy(model), task, state, record_shape))


def starting_model(scenario: Scenario, dataset: Dataset) -> nn.Module:
    with TorchState(torch.device("cpu")).turn():
        return _model(scenario, dataset, _TASKS[scenario.data.task](None))[0]


def torch_state_for(scenario: Scenario) -> TorchState:
    if scenario.training.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f'training.device is "cuda", but torch {torch.__version__} finds no CUDA device.')
    return TorchState(torch.device(scenario.training.device), scenario.training.threads)


def _model(scenario: Scenario, dataset: Dataset, task: Task) -> tuple[nn.Module, Shape | None]:
    """A model whose starting weights depend on the seed alone, and the shape in which it wants a record."""
    settings, seed = scenario.model, Streams(scenario.seed).integer("model")
    if settings.factory:
        return _from_factory(settings.factory, seed), None
    architectures: dict[str, Architecture] = {"linear": Linear(), "mlp": Mlp(settings.hidden), "cnn": Cnn()}
    architecture = architectures[settings.kind]
    shape, outputs = architecture.input_shape(dataset.train.x.shape[1:]), task.output_width(dataset)
    torch.default_generator.manual_seed(seed)
    try:
        with torch.device("meta"):
            count = sum(parameter.numel() for parameter in architecture.build(shape, outputs).parameters())
        require_memory(f"A model of {count:,} parameters", _BYTES_PER_PARAMETER * count, scenario.training.memory_gb)
        return architecture.build(shape, outputs), shape
    except RuntimeError as error:
        raise InputError(f"The model is too large for this machine; see model.hidden. Torch says: {error}") from None


def _from_factory(reference: str, seed: int) -> nn.Module:
    factory = load_reference(reference, "model.factory")
    torch.default_generator.manual_seed(seed)
    try:
        torch.set_default_dtype(_DEFAULT_DTYPE_OF.setdefault(factory, torch.get_default_dtype()))
        model = factory()
    except Exception as error:
        raise InputError(f"model.factory: {reference} failed with {describe(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"model.factory must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def _own_copy(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    Layout(model)  # Refuses parameters that cannot be trained.
    try:
        return copy.deepcopy(model)
    except Exception as error:
        raise InputError(f"The model cannot be copied with copy.deepcopy: {describe(error)}") from error


def _in_a_type_that_works(problem: Problem) -> Problem:
    """A model written for a default type of float64 may make tensors that it cannot use under float32."""
    if Layout(problem.model).dtype != torch.float64:
        return problem
    x, y = problem.tensors(Records(*(array[:1] for array in problem.dataset.train)))
    for dtype in (problem.torch_state.default_dtype, torch.float64):
        state = replace(problem.torch_state, default_dtype=dtype)
        with state.turn(), suppress(Exception):  # Any other failure is met, and named, by a client.
            problem.loss(copy.deepcopy(problem.model).to(problem.device)(x.clone()), y)
            return replace(problem, torch_state=state)
    return problem
