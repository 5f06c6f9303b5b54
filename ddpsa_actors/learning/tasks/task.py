"""What regression and classification have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.isolation.loss import BatchLoss, PerRecord, is_torch_loss_module
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.tasks.answers import Undefined
from ddpsa_actors.learning.tasks.custom_losses import (
    TorchLossCall,
    call_on_the_labels,
    torch_loss_calls,
)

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
        """Raises `Undefined`."""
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
        made_up = tree_map_only(
            Tensor, lambda each: torch.rand(2, *each.shape[1:], generator=generator).to(each), outputs
        )
        if (number := 0 if is_torch_loss_module(loss.function) else call_on_the_labels(loss, made_up, pair)) is None:
            if not isinstance(outputs, Tensor):
                raise Undefined(
                    "the model returns several values, and the loss hands none of them to one of torch's own"
                )
            return self._reading_by_trial(PerRecord(loss.function), made_up, pair)
        if not (calls := torch_loss_calls(loss, made_up, pair)):
            raise Undefined(f"{type(loss.function).__name__} compares no outputs with labels")
        call = calls[number]
        read = self._torch_loss_reading(call.name)
        if is_torch_loss_module(loss.function):  # It hands on what it gets, and need not be watched each time.
            return lambda outputs, targets: read(
                call._replace(input=outputs, target=loss.targets_for(outputs, targets))
            )

        def watched(outputs: Tensor, targets: Tensor) -> Answer:
            if len(calls := torch_loss_calls(loss, outputs, targets)) <= number or calls[number].name != call.name:
                raise Undefined(f"the loss does not always call {call.name}")
            return read(calls[number])

        return watched

    @abstractmethod
    def _read_as_usual(self, outputs: Tensor, targets: Tensor) -> Answer: ...

    @abstractmethod
    def _torch_loss_reading(self, name: str) -> Callable[[TorchLossCall], Answer]: ...

    @abstractmethod
    def _reading_by_trial(self, loss: Loss, outputs: Tensor, targets: Tensor) -> Callable[[Tensor, Tensor], Answer]: ...
