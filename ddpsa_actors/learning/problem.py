"""What is being learned: the data, the starting model and the task."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.tasks import Task
from ddpsa_actors.learning.torch_state import TorchState


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    model: nn.Module
    """As it starts. Whoever computes with it takes a copy."""
    task: Task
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
        dtype = next(iter(Layout(self.model).parameters.values())).dtype
        x, y = (torch.from_numpy(np.ascontiguousarray(array)) for array in records)
        if self.record_shape is not None:
            x = x.reshape(len(x), *self.record_shape).to(dtype)
        x, y = (each.to(self.device, dtype if each.is_floating_point() else each.dtype) for each in (x, y))
        return x, y
