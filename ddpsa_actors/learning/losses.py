"""The built-in losses, which give a value for each record."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.labels import IGNORED_LABEL

Loss = Callable[[Tensor, Tensor], Tensor]
"""A loss takes a batch's outputs and targets, and returns a loss per record, or their mean or sum."""


def squared_error(outputs: Tensor, targets: Tensor) -> Tensor:
    if _tensor(outputs).numel() != targets.numel():
        raise _mismatch(outputs, targets, "one output for each target")
    return _mean_per_record((outputs.reshape(targets.shape) - targets).square(), len(targets))


def cross_entropy(outputs: Tensor, targets: Tensor, class_weights: Tensor | None = None) -> Tensor:
    """A record with several labels gets the mean over those that are not ignored."""
    scores = class_scores(outputs, targets)
    weights = None if class_weights is None else _padded(class_weights, scores.shape[1]).to(scores)
    losses = functional.cross_entropy(scores, targets.reshape(-1), weights, reduction="none")
    if len(losses) == len(targets):
        return losses
    by_record = losses.reshape(len(targets), -1)
    counted = (targets != IGNORED_LABEL).reshape(by_record.shape).sum(1)
    return by_record.mean(1) * (by_record.shape[1] / counted.clamp(min=1).double()).to(losses.dtype)


def class_scores(outputs: Tensor, targets: Tensor) -> Tensor:
    """Returns [labels, classes] scores.

    In `outputs`, classes lie on the last axis, or on the one that the targets lack.
    """
    if _tensor(outputs).ndim == targets.ndim + 1 and outputs.shape[:-1] != targets.shape:
        axes = (axis for axis in range(1, outputs.ndim) if outputs.select(axis, 0).shape == targets.shape)
        outputs = outputs.movedim(next(axes, -1), -1)
    if outputs.ndim == 0 or outputs.numel() != targets.numel() * outputs.shape[-1]:
        raise _mismatch(outputs, targets, "a score for each class of each label")
    return outputs.reshape(targets.numel(), -1)


def _padded(class_weights: Tensor, classes: int) -> Tensor:
    """A user's model may have outputs for classes that the data lacks."""
    return functional.pad(class_weights, (0, classes - len(class_weights)), value=1)


@dataclass(frozen=True)
class WeightedByLabel:
    loss: Loss
    weights: Tensor
    """By label, from `lowest` up."""
    lowest: int

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.loss(outputs, targets)
        return losses * self.weights.to(losses)[targets.reshape(len(targets)) - self.lowest]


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
