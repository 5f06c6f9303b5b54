"""What a Python caller gives in place of the scenario's model, loss and data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.array_files import records_of_arrays
from ddpsa_actors.learning.data.source_records import Array, SourceRecords
from ddpsa_actors.learning.losses import Loss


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


def supplied_records(data: Sequence[Any], has_classes: bool) -> SourceRecords:
    if not isinstance(data, tuple | list) or len(data) not in (2, 3):
        raise InputError("data must be (x, y) or (x, y, client), as tensors or arrays.")
    x, y, *owners = map(_array, ("x", "y", "client"), data)
    return records_of_arrays(x, y, owners[0] if owners else None, has_classes, "data")


def _array(name: str, values: Any) -> Array:
    if hasattr(values, "toarray") or (isinstance(values, Tensor) and values.layout != torch.strided):
        raise InputError(f"data: {name} is sparse or ragged, and records must be dense. Use to_dense() or toarray().")
    try:
        if isinstance(values, Tensor):
            return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
        array = np.asarray(values)
        return np.array(array.tolist()) if array.dtype == object else array  # As pandas holds text.
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"data: {name} cannot be read as one dense array of records: {describe(error)}") from None
