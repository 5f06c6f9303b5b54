"""The task, the starting model and torch's settings, which with the data make the problem."""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.data.source_records import require_memory
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.models import Architecture, Cnn, Linear, Mlp, Shape
from ddpsa_actors.learning.problem import Problem, working_dtype
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.torch_state import TorchState
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_reference
from ddpsa_actors.simulation.assembly.data import dataset_for
from ddpsa_actors.simulation.assembly.task import task_for, with_labels_and_weights

_BYTES_PER_PARAMETER = 100
# A factory's file runs once in a process, and may choose torch's default type as it does.
_DEFAULT_DTYPE_OF: WeakKeyDictionary[Any, torch.dtype] = WeakKeyDictionary()


def problem_for(scenario: Scenario, supplied: Supplied) -> Problem:
    state = torch_state_for(scenario)
    with state.turn():
        own = own_model(scenario, supplied)
        dataset = dataset_for(
            scenario, supplied, np.float32 if own is None or working_dtype(own) == torch.float32 else np.float64
        )
        model, record_shape = (own, None) if own is not None else _new_model(scenario, dataset)
        state = replace(state, default_dtype=torch.get_default_dtype())
        problem = _in_a_type_that_works(Problem(dataset, model, task_for(scenario, supplied.loss), state, record_shape))
    return with_labels_and_weights(problem, scenario)


def starting_model(scenario: Scenario, supplied: Supplied, dataset: Dataset) -> nn.Module:
    with TorchState(torch.device("cpu")).turn():
        own = own_model(scenario, supplied)
        return _new_model(scenario, dataset)[0] if own is None else own


def own_model(scenario: Scenario, supplied: Supplied) -> nn.Module | None:
    """A copy of the caller's or the factory's."""
    if supplied.model is not None:
        return _own_copy(supplied.model)
    factory = scenario.model.factory
    return _own_copy(_from_factory(factory, Streams(scenario.seed).integer("model"))) if factory else None


def torch_state_for(scenario: Scenario) -> TorchState:
    if scenario.training.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f'training.device is "cuda", but torch {torch.__version__} finds no CUDA device.')
    return TorchState(torch.device(scenario.training.device), scenario.training.threads)


def _new_model(scenario: Scenario, dataset: Dataset) -> tuple[nn.Module, Shape]:
    return built_in_model(scenario, dataset.train.x.shape[1:], task_for(scenario, None).output_width(dataset))


def built_in_model(scenario: Scenario, record_shape: Shape, outputs: int) -> tuple[nn.Module, Shape]:
    """A model whose starting weights depend on the seed alone, and the shape in which it wants a record."""
    architectures: dict[str, Architecture] = {"linear": Linear(), "mlp": Mlp(scenario.model.hidden), "cnn": Cnn()}
    architecture = architectures[scenario.model.kind]
    shape = architecture.input_shape(record_shape)
    torch.default_generator.manual_seed(Streams(scenario.seed).integer("model"))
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
