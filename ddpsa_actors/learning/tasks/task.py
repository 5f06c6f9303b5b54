"""What a task is, and the task whose targets are numbers. classification.py has the other."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map_only

from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.isolation.loss import BatchLoss, PerRecord, is_torch_loss_module
from ddpsa_actors.learning.losses import Loss, squared_error
from ddpsa_actors.learning.tasks.custom_losses import (
    AS_VALUES,
    TorchLossCall,
    Undefined,
    call_on_the_labels,
    require_best_at_targets,
    torch_loss_calls,
)
from ddpsa_actors.scenario.modes import METRICS_BY_TASK

Answer = TypeVar("Answer")
LazyMetrics = Mapping[str, Callable[[], Any]]
"""Each is worked out on request, and may raise `Undefined`."""


class Tally(Protocol):
    """A tally gathers the answers on one split, pass by pass."""

    def add(self, outputs: Tensor, targets: Tensor) -> None: ...

    def metrics(self) -> LazyMetrics: ...


class Task(ABC, Generic[Answer]):
    metric_names: ClassVar[tuple[str, ...]]
    loss: Loss
    """One value for each record."""
    loss_unit = 1.0
    """What a loss of 1 is in the target's own units."""

    def __init__(self, custom_loss: Loss | None) -> None:
        self.custom_loss = custom_loss
        self._reading: Callable[[Tensor, Tensor], Answer] | Undefined | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reading": None}

    @abstractmethod
    def output_width(self, dataset: Dataset) -> int:
        """Returns how many outputs a built-in model needs."""

    @abstractmethod
    def tallies(self, targets: Tensor) -> Callable[[Collection[str]], Tally]:
        """Returns the maker of tallies for a split with these targets, which takes the names of the wanted metrics."""

    @abstractmethod
    def predictions(self, outputs: Tensor, targets: Tensor, classes: list[str]) -> tuple[Array, Array | None]:
        """Returns the predictions, with probabilities if there are any.

        Only the shape and the type of `targets` count.
        """

    @abstractmethod
    def by_record(self, outputs: Tensor, targets: Tensor) -> Array:
        """Returns the [records, 3] numbers from which the metrics of a release are summed. It raises `Undefined`."""

    def in_own_units(self, values: Any) -> Any:
        """Undoes any scaling of outputs or targets."""
        return values

    def untied(self, losses: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns the records' losses, with any that have vanished in rounding put in the order of their outputs."""
        return losses

    def counted_records(self, targets: Tensor) -> Tensor | None:
        """Returns a mask of the records that have a loss, or None if all do."""
        return None

    def read(self, outputs: Tensor, targets: Tensor) -> Answer:
        """Returns what the outputs say, as the loss takes them. It raises `Undefined` if that cannot be known."""
        if self.custom_loss is None:
            return self._read_as_usual(outputs, targets)
        if self._reading is None:
            try:
                self._reading = self._custom_reading(BatchLoss(self.custom_loss), outputs, targets)
            except Undefined as reason:
                self._reading = reason
        if isinstance(self._reading, Undefined):
            raise Undefined(*self._reading.args)
        return self._reading(outputs, targets)

    def _custom_reading(self, loss: BatchLoss, outputs: Any, targets: Tensor) -> Callable[[Tensor, Tensor], Answer]:
        # Made up, so that no record decides how the outputs are read.
        generator, pair = torch.Generator().manual_seed(0), torch.zeros_like(targets[[0, 0]])

        def random_like(output: Tensor) -> Tensor:
            return torch.rand(2, *output.shape[1:], generator=generator).to(output)

        made_up, is_module = tree_map_only(Tensor, random_like, outputs), is_torch_loss_module(loss.function)
        number = 0 if is_module else call_on_the_labels(loss, made_up, pair)
        if number is None and isinstance(outputs, Tensor):
            return self._reading_by_trial(PerRecord(loss.function), made_up, pair)
        if number is None:
            raise Undefined("the model returns several values, and the loss hands none of them to one of torch's own")
        if not (calls := torch_loss_calls(loss, made_up, pair)):
            raise Undefined(f"{type(loss.function).__name__} compares no outputs with labels")
        call = calls[number]
        read = self._torch_loss_reading(call.name)

        def unwatched(outputs: Tensor, targets: Tensor) -> Answer:
            """One of torch's loss modules hands on what it gets."""
            return read(call._replace(input=outputs, target=loss.targets_for(outputs, targets)))

        def watched(outputs: Tensor, targets: Tensor) -> Answer:
            if len(calls := torch_loss_calls(loss, outputs, targets)) <= number or calls[number].name != call.name:
                raise Undefined(f"the loss does not always call {call.name}")
            return read(calls[number])

        return unwatched if is_module else watched

    @abstractmethod
    def _read_as_usual(self, outputs: Tensor, targets: Tensor) -> Answer: ...

    @abstractmethod
    def _torch_loss_reading(self, name: str) -> Callable[[TorchLossCall], Answer]: ...

    @abstractmethod
    def _reading_by_trial(self, loss: Loss, outputs: Tensor, targets: Tensor) -> Callable[[Tensor, Tensor], Answer]: ...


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
