"""The form in which a user's loss wants its labels, where that is not positions among the classes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ddpsa_actors.learning.data.labels import IGNORED_LABEL, indices
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.tasks.stock_losses import LISTED, SIGNED, torch_loss_calls


class LabelForm(NamedTuple):
    labels: list[int] | None = None
    """What stands for each class in place of its position."""
    classes: list[str] | None = None
    """Their names from then on, if those change."""
    ignored: int = IGNORED_LABEL
    is_cast: bool = True
    """Whether labels take the outputs' shape and type if there is one for each."""


INDICES = LabelForm()


def label_form(loss: Loss, outputs: Tensor, targets: Tensor, classes: list[str]) -> LabelForm:
    """Only the shapes and types of `outputs` and `targets` count."""
    for call in torch_loss_calls(loss, outputs, torch.zeros_like(targets)):
        if call.name in SIGNED and len(classes) == 2 and not call.target.any():
            return LabelForm([-1, 1])
        ignored = call.options.get("ignore_index", IGNORED_LABEL)
        end = -1 if call.name == LISTED else ignored
        if end < 0 and str(end) in map(_whole, classes):
            labels = [int(_whole(name)) for name in classes]
            return LabelForm(labels, indices(max(labels) + 1), end, call.name != LISTED)
        if call.name == LISTED or ignored != IGNORED_LABEL:
            return LabelForm(ignored=ignored, is_cast=call.name != LISTED)
    return INDICES


def _whole(name: str) -> str:
    return name.removesuffix(".0")
