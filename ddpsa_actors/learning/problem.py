"""What is being learned: the data, the starting model and the loss."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.array_files import table_of_arrays
from ddpsa_actors.learning.data.dataset import Dataset, Records, build_dataset, read_table
from ddpsa_actors.learning.data.source_records import Array, SourceRecords
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss, record_loss
from ddpsa_actors.learning.models import build_model, input_shape
from ddpsa_actors.learning.torch_state import device_for
from ddpsa_actors.scenario.refusals import refuse_unfit_federation
from ddpsa_actors.scenario.schema import Scenario


class SuppliedArguments(TypedDict, total=False):
    model: nn.Module
    """Replaces [model]. It is copied, and keeps its weights and dtype."""
    loss: Loss
    """Replaces the task's loss. It is called on batches of one record."""
    data: Sequence[Any]
    """Replaces the data source: (x, y) or (x, y, client). [data] still splits, scales and deals it."""


@dataclass(frozen=True)
class Supplied:
    """What a Python caller gives in place of the scenario's own."""

    model: nn.Module | None = None
    loss: Loss | None = None
    data: Sequence[Any] | None = None

    def names(self) -> list[str]:
        return [name for name, value in vars(self).items() if value is not None]


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    model: nn.Module
    """As it starts. Whoever computes with it takes a copy."""
    loss: Loss
    task: str
    device: torch.device
    record_shape: tuple[int, ...] | None
    """The shape that a built-in model wants. Any other model gets the records as they are."""

    def tensors(self, records: Records) -> tuple[Tensor, Tensor]:
        dtype = next(iter(Layout(self.model).parameters.values())).dtype
        x, y = (torch.from_numpy(np.ascontiguousarray(array)) for array in records)
        if self.record_shape is not None:
            x = x.reshape(len(x), *self.record_shape).to(dtype)
        x, y = (each.to(self.device, dtype if each.is_floating_point() else each.dtype) for each in (x, y))
        return x, y


def load_problem(scenario: Scenario, supplied: Supplied) -> Problem:
    device, task = device_for(scenario.training), scenario.data.task
    table = read_table(scenario) if supplied.data is None else _supplied_table(supplied.data, task)
    dataset = build_dataset(scenario, table)
    refuse_unfit_federation(scenario, len(dataset.sizes))
    is_built_in = supplied.model is None and scenario.model.kind != "custom"
    model = build_model(scenario, dataset) if supplied.model is None else supplied.model
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    Layout(model)
    try:
        model = copy.deepcopy(model)
    except Exception as error:
        raise InputError(f"The model cannot be copied with copy.deepcopy: {describe(error)}") from error
    shape = input_shape(scenario.model.kind, dataset.train.x.shape[1:]) if is_built_in else None
    return Problem(dataset, model, record_loss(task, supplied.loss), task, device, shape)


def _supplied_table(data: Sequence[Any], task: str) -> SourceRecords:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise InputError("data must be (x, y) or (x, y, client), as tensors or arrays.")
    x, y, *owners = map(_array, data)
    return table_of_arrays(x, y, owners[0] if owners else None, task, "data")


def _array(values: Any) -> Array:
    if not isinstance(values, Tensor):
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array  # As pandas holds text.
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
