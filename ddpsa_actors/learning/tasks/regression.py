"""Numbers as targets: squared error, R² and the mean absolute error."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.isolation.loss import PerRecord
from ddpsa_actors.learning.losses import Loss, squared_error
from ddpsa_actors.learning.tasks.answers import Undefined
from ddpsa_actors.learning.tasks.custom_losses import AS_VALUES, TorchLossCall, require_best_at_targets
from ddpsa_actors.learning.tasks.task import LazyMetrics, Tally, Task
from ddpsa_actors.scenario.modes import METRICS_BY_TASK


class Regression(Task[Tensor]):
    metric_names = METRICS_BY_TASK["regression"]

    def __init__(self, custom_loss: Loss | None = None, scaling: tuple[float, float] | None = None) -> None:
        """`scaling` has the centre and the spread by which the targets were scaled."""
        super().__init__(custom_loss)
        self._scaling, self.spread = scaling, scaling[1] if scaling else 1.0
        self.loss_unit = self.spread * self.spread
        self.loss = squared_error if custom_loss is None else PerRecord(custom_loss)

    def in_own_units(self, values: Any) -> Any:
        return values.double() * self.spread + self._scaling[0] if self._scaling else values

    def output_width(self, dataset: Dataset) -> int:
        return math.prod(dataset.train.y.shape[1:])

    def tallies(self, targets: Tensor) -> Callable[[Collection[str]], Tally]:
        variation = float((targets.double() - targets.double().mean(0)).square().sum())
        return lambda names: _Errors(self, variation, targets.numel(), "mae" in names)

    def predictions(self, outputs: Tensor, targets: Tensor, classes: list[str]) -> tuple[Array, None]:
        return self.in_own_units(self.values(outputs, targets)).double().numpy(force=True), None

    def by_record(self, outputs: Tensor, targets: Tensor) -> Array:
        """They are the mean size of a record's errors, and its target if it has only one."""
        errors = (self.values(outputs, targets).double() - targets).abs().reshape(len(targets), -1) * self.spread
        nothing = torch.full_like(errors[:, 0], math.nan)
        own = self.in_own_units(targets).reshape(-1).double() if errors.shape[1] == 1 else nothing
        return torch.stack([errors.mean(1), own, nothing], 1).numpy(force=True)

    def values(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if (values := self.read(outputs, targets)).numel() != targets.numel():
            raise Undefined("the loss does not take one output for each target")
        return values.reshape(targets.shape)

    def _read_as_usual(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs

    def _torch_loss_reading(self, name: str) -> Callable[[TorchLossCall], Tensor]:
        if name not in AS_VALUES:
            raise Undefined(f'{name} is a loss for labels, and data.task is "regression"')
        return AS_VALUES[name]

    def _reading_by_trial(self, loss: Loss, outputs: Tensor, targets: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        require_best_at_targets(loss, outputs, targets)
        return self._read_as_usual


@dataclass
class _Errors:
    task: Regression
    variation: float
    count: int
    wants_absolute: bool
    squared: float = 0.0
    absolute: float = 0.0

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        values = self.task.values(outputs, targets)
        self.squared += float((values - targets).square().sum(dtype=torch.float64))
        if self.wants_absolute:
            self.absolute += float(functional.l1_loss(values.double(), targets.double(), reduction="sum"))

    def metrics(self) -> LazyMetrics:
        return {"r2": self._r2, "mae": lambda: self.task.spread * self.absolute / self.count}

    def _r2(self) -> float:
        if not self.variation:
            raise Undefined("all its targets are equal")
        return 1 - self.squared / self.variation
