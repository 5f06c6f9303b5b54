"""What is being learned: the data, the starting model and the task."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.extractor import Extractor
from ddpsa_actors.learning.inputs import Inputs, as_input, as_inputs
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.penalty import Penalty, PenaltyTerm
from ddpsa_actors.learning.tasks.task import Task
from ddpsa_actors.learning.torch_settings import TorchSettings


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    model: nn.Module
    """As it starts. Whoever computes with it takes a copy."""
    task: Task[Any]
    torch_settings: TorchSettings
    record_shape: tuple[int, ...] | None
    """The shape that a built-in model wants. Any other model gets the records as they are."""
    penalty: PenaltyTerm | None = None
    extractor: Extractor | None = None
    """It has been applied to the dataset, and is kept for new records."""

    @property
    def loss(self) -> Loss:
        return self.task.loss

    @property
    def device(self) -> torch.device:
        return self.torch_settings.device

    def penalty_gradient(self) -> Penalty | None:
        return self.penalty and Penalty(self.penalty, self.model, self.torch_settings)

    def tensors(self, records: Records) -> tuple[Inputs, Tensor]:
        return as_inputs(records.x, self.model, self.device, self.record_shape), as_input(
            records.y, self.model, self.device
        )
