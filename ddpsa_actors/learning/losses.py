"""A loss for each record, whether built in or the user's."""

import copy
from collections.abc import Callable
from operator import itemgetter

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_map

from ddpsa_actors.errors import InputError

Loss = Callable[[Tensor, Tensor], Tensor]
"""From a batch's outputs and targets to a loss per record, or their mean or sum."""


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    if _tensor(outputs).numel() != targets.numel():
        raise _mismatch(outputs, targets, "one output for each target")
    return _mean_per_record((outputs.reshape(targets.shape) - targets).square(), len(targets))


def cross_entropy(outputs: Tensor, targets: Tensor) -> Tensor:
    """Classes lie on the last axis; a record with several labels gets their mean."""
    if _tensor(outputs).ndim == 0 or outputs.numel() != targets.numel() * outputs.shape[-1]:
        raise _mismatch(outputs, targets, "a score for each class on the last axis")
    losses = functional.cross_entropy(outputs.reshape(targets.numel(), -1), targets.reshape(-1), reduction="none")
    return _mean_per_record(losses, len(targets))


class PerRecord:
    """Calls the user's loss on batches of one record, so that no reduction or broadcast can mix records."""

    def __init__(self, loss: Loss) -> None:
        if getattr(loss, "weight", None) is not None and getattr(loss, "reduction", None) == "mean":
            loss = copy.copy(loss)  # A weighted mean of one record would cancel its class weight.
            vars(loss)["reduction"] = "none"
        self._loss = loss

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if len(targets) == 1:
            return self._of_one(outputs, targets)[None]
        batches_of_one = tree_map(lambda each: each[:, None], (outputs, targets))
        try:
            return torch.vmap(self._of_one)(*batches_of_one)
        except RuntimeError:  # The loss branches on its values.
            rows = (tree_map(itemgetter(row), batches_of_one) for row in range(len(targets)))
            return torch.stack([self._of_one(*row) for row in rows])

    def _of_one(self, outputs: Tensor, target: Tensor) -> Tensor:
        if isinstance(outputs, Tensor) and outputs.numel() == target.numel():
            target = target.reshape(outputs.shape).to(outputs.dtype)  # As torch's elementwise losses demand.
        return self._loss(outputs, target).mean()


def _mean_per_record(losses: Tensor, records: int) -> Tensor:
    return losses.reshape(records) if losses.numel() == records else losses.reshape(records, -1).mean(1)


def _tensor(outputs: object) -> Tensor:
    if not isinstance(outputs, Tensor):
        raise InputError(f"the model must return one tensor, not a {type(outputs).__name__}.")
    return outputs


def _mismatch(outputs: Tensor, targets: Tensor, needed: str) -> InputError:
    return InputError(
        f"the model's outputs have shape {list(outputs.shape)} for targets of shape {list(targets.shape)}, "
        f"but the loss needs {needed}. Check data.task."
    )
