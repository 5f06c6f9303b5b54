"""A loss for each record, whether built in or the user's."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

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


def shaped_like(outputs: Tensor, targets: Tensor) -> Tensor:
    """Returns the targets as torch's elementwise losses demand them, if there is one for each output."""
    if isinstance(outputs, Tensor) and outputs.numel() == targets.numel():
        return targets.reshape(outputs.shape).to(outputs.dtype)
    return targets


@dataclass(frozen=True)
class WeightedByLabel:
    loss: Loss
    weights: Tensor
    """By label, from `lowest` up."""
    lowest: int

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.loss(outputs, targets)
        return losses * self.weights.to(losses)[targets.reshape(len(targets)) - self.lowest]


class PerRecord:
    """This calls the user's loss on batches of one record, so that no reduction or broadcast can mix records."""

    def __init__(self, loss: Loss, casts_targets: bool = True) -> None:
        self._ignored: int | None = None
        is_mean = getattr(loss, "reduction", None) == "mean"
        if is_mean and isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            self._ignored = loss.ignore_index
        # A weighted mean of one record would cancel its class weight, and one of no labels is NaN.
        if is_mean and (getattr(loss, "weight", None) is not None or type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss)):
            loss = copy.copy(loss)
            vars(loss)["reduction"] = "none"
        self._loss, self._casts_targets = loss, casts_targets

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if len(targets) == 1:
            return self._of_one(outputs, targets)[None]
        if not isinstance(outputs, Tensor) and not all(isinstance(each, Tensor) for each in tree_leaves(outputs)):
            return self._one_by_one(outputs, targets)  # As when a language model also returns its cache.
        batches_of_one = tree_map(lambda each: each[:, None], (outputs, targets))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return torch.vmap(self._of_one)(*batches_of_one)
        except RuntimeError:  # The loss branches on its values.
            return self._one_by_one(outputs, targets)

    def _one_by_one(self, outputs: Tensor, targets: Tensor) -> Tensor:
        rows = (itemgetter(slice(row, row + 1)) for row in range(len(targets)))
        return torch.stack([self._of_one(*tree_map_only(Tensor, row, (outputs, targets))) for row in rows])

    def _of_one(self, outputs: Tensor, target: Tensor) -> Tensor:
        losses = self._loss(outputs, shaped_like(outputs, target) if self._casts_targets else target)
        if self._ignored is None or losses.numel() == 1 or losses.shape != target.shape:
            return losses.mean()
        return losses.sum() / (target != self._ignored).sum().clamp(min=1)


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
