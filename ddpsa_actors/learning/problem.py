"""What is being learned: the data, the starting model, the task and any penalty."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.learning.extractor import Extractor
from ddpsa_actors.learning.inputs import Inputs, as_given, as_input, as_inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.kept_state import Snapshot, left_as_it_is
from ddpsa_actors.learning.isolation.model import IsolatedModel
from ddpsa_actors.learning.layout import Layout, copy_of, is_shared, thawed
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.reachable import closures, items
from ddpsa_actors.learning.tasks.task import Task
from ddpsa_actors.learning.torch_settings import TorchSettings

PenaltyTerm = Callable[[nn.Module], Tensor]


class Penalty:
    """This is a term of the loss on the parameters alone. It reads no record, so it needs no clipping or noise."""

    def __init__(self, term: PenaltyTerm, model: nn.Module, settings: TorchSettings, is_local: bool) -> None:
        """Local weights are private, so a penalty on them forgets each call, even in its closures."""
        self._term, self._settings = term, settings
        self._model = as_given(model)
        self._layout = Layout(self._model)
        held = (term, self._model) if is_local else ()
        self._snapshot = Snapshot(held, items, closures, skips=lambda each: each.requires_grad or is_shared(each))
        self(self._layout.weights())  # So that a mistake shows before round 1.

    def __call__(self, weights: Floats) -> Floats:
        """Returns the penalty's gradient at these weights."""
        parameters = list(self._layout.parameters.values())
        with self._settings.scoped(), self._snapshot.restored_afterwards():
            self._layout.load(weights)
            try:
                found = torch.autograd.grad(self._term(self._model), parameters, allow_unused=True)
            except Exception as error:
                raise InputError(
                    f"penalty must turn the model that it gets into one number, by torch: {describe(error)}"
                ) from error
            if all(each is None for each in found):
                raise InputError("penalty does not depend on the trainable parameters of the model that it gets.")
            gradient = np.zeros_like(weights)
            for span, each in zip(self._layout.spans.values(), found, strict=True):
                gradient[span] = 0 if each is None else each.to_dense().to("cpu", self._layout.dtype).flatten().numpy()
            return gradient


@dataclass(frozen=True)
class Problem:
    dataset: Dataset
    model: nn.Module
    """The model as it starts. Whoever computes with it takes a copy."""
    task: Task[Any]
    torch_settings: TorchSettings
    record_shape: tuple[int, ...] | None
    """The shape that a built-in model wants. Any other model gets the records as they are."""
    penalty: PenaltyTerm | None = None
    extractor: Extractor | None = None
    """It has been applied to the dataset, and is kept for new records."""
    personal: tuple[str, ...] = ()
    """The parameters that each client trains for itself. They are frozen in `model`, so no shared vector has them."""

    def with_personal(self) -> "Problem":
        """Returns the problem as a client has it, which trains the personal parameters too."""
        return replace(self, model=thawed(self.model, self.personal), personal=()) if self.personal else self

    @property
    def loss(self) -> Loss:
        return self.task.loss

    @property
    def is_built_in(self) -> bool:
        """Says whether both the model and the loss are ours."""
        return self.record_shape is not None and self.task.custom_loss is None

    @property
    def device(self) -> torch.device:
        return self.torch_settings.device

    def public_records(self, count: int = 1, only_warns: bool = False) -> Iterator[tuple[Inputs, Tensor]]:
        """Yields a few records at a time that are not for training. The model may take only some of them.

        Held-out records that are covered may lead to a warning or a refusal, and must decide nothing else.
        """
        dataset = self.dataset
        may_use_held_out = only_warns or dataset.test_clients is None
        for records in (dataset.validation, dataset.test) if may_use_held_out else ():
            if len(records.y) >= count:
                yield self.tensors(Records(*(array[:count] for array in records)))
        for blank in (np.ones, np.zeros):
            yield self.tensors(Records(*(blank((count, *array.shape[1:]), array.dtype) for array in dataset.train)))

    def outputs_on(self, public: Any) -> Any:
        """Returns what the starting model says of some public records, in evaluation mode and as one batch."""
        model = copy_of(self.model).eval()
        with torch.no_grad(), left_as_it_is(model):
            return model(public)

    def padding_rows(self) -> list[slice]:
        """Returns the spans of the weights that are an embedding's row for padding, unless another use trains them."""
        if not any(map(_has_padding, self.model.modules())):
            return []
        with self.torch_settings.scoped():
            model, (x, y) = copy_of(self.model), next(self.public_records())
            layout, rows = Layout(model), list[slice]()
            gradients = [torch.zeros_like(each) for each in layout.parameters.values()]
            with suppress(Exception):  # A client meets any failure, and names it.
                of = list(layout.parameters.values())
                gradients = IsolatedModel(model, self.loss).summed_gradient(x, y, Draws.of(x), of)[1] or gradients
        for (name, table), gradient in zip(layout.parameters.items(), gradients, strict=True):
            owners = [each for each in model.modules() if any(own is table for own in each.parameters(recurse=False))]
            places = {each.padding_idx if _has_padding(each) else None for each in owners}
            if len(places) == 1 and isinstance(row := places.pop(), int) and not gradient[row].any():
                start = layout.spans[name].start + row * table.shape[1]
                rows.append(slice(start, start + table.shape[1]))
        return rows

    def penalty_gradient(self, is_local: bool = False) -> Penalty | None:
        return self.penalty and Penalty(self.penalty, self.model, self.torch_settings, is_local)

    def tensors(self, records: Records) -> tuple[Inputs, Tensor]:
        x = as_inputs(records.x, self.model, self.device, self.record_shape)
        return x, as_input(records.y, self.model, self.device)


def _has_padding(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.padding_idx is not None
