"""What is being learned: the data, the starting model and the task."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.data.source_records import Array
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.models import Shape
from ddpsa_actors.learning.tasks.task import Task
from ddpsa_actors.learning.torch_state import TorchState


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    model: nn.Module
    """As it starts. Whoever computes with it takes a copy."""
    task: Task[Any]
    torch_state: TorchState
    record_shape: tuple[int, ...] | None
    """The shape that a built-in model wants. Any other model gets the records as they are."""

    @property
    def loss(self) -> Loss:
        return self.task.loss

    @property
    def device(self) -> torch.device:
        return self.torch_state.device

    def tensors(self, records: Records) -> tuple[Tensor, Tensor]:
        return as_input(records.x, self.model, self.device, self.record_shape), as_input(
            records.y, self.model, self.device
        )


def working_dtype(model: nn.Module) -> torch.dtype:
    return next(iter(Layout(model).parameters.values())).dtype


def as_input(array: Array, model: nn.Module, device: torch.device, record_shape: Shape | None = None) -> Tensor:
    """Fractions take the model's type. Whole numbers keep theirs, unless the model is a built-in one."""
    with warnings.catch_warnings(
        action="ignore", category=UserWarning
    ):  # Of a read-only array, which nothing writes to.
        values = torch.from_numpy(np.ascontiguousarray(array))
    if record_shape is not None:
        values = values.reshape(len(values), *record_shape)
    return values.to(device, working_dtype(model) if values.is_floating_point() or record_shape else values.dtype)
