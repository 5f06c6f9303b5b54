"""What a model's outputs say, once it is known how they are meant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor


class Undefined(Exception):
    """A metric cannot be known to be right. The message says why."""


@dataclass(frozen=True)
class Choices:
    """These are a classifier's answers, with one row for each label and records in order."""

    scores: Tensor
    """[labels, classes]. The highest is the answer."""
    truth: Tensor
    """Negative where a label is ignored."""
    log_probabilities: Callable[[Tensor], Tensor] | None
    """From scores, if the loss takes them for probabilities in any form."""

    @property
    def predicted(self) -> Tensor:
        return self.scores.argmax(1)

    def ranks(self) -> Tensor | None:
        """Returns [labels, classes], each column in the order of that class's probability.

        With two, any scores tell that.
        """
        scores = self.scores.double()
        if scores.shape[1] == 2:
            return scores - scores.flip(1)
        return self.log_probabilities(scores) if self.log_probabilities else None

    def probabilities(self) -> Tensor | None:
        return self.log_probabilities(self.scores.double()).exp() if self.log_probabilities else None


def from_logits(scores: Tensor, truth: Tensor) -> Choices:
    return Choices(scores, truth, partial(torch.log_softmax, dim=1))


def from_log_probabilities(scores: Tensor, truth: Tensor) -> Choices:
    """Some models hand such a loss other scores, which still have a highest."""
    totals = scores.float().exp().sum(1)
    return from_logits(scores, truth) if bool(((totals - 1).abs() < 0.02).all()) else Choices(scores, truth, None)


def from_margins(margins: Tensor, flags: Tensor, are_logits: bool = True) -> Choices:
    """Each value is a yes or a no of its own, and says yes above zero."""
    scores = torch.stack([torch.zeros_like(margins), margins], dim=-1).reshape(-1, 2)
    return from_logits(scores, _flags(flags)) if are_logits else Choices(scores, _flags(flags), None)


def from_chances(chances: Tensor, flags: Tensor) -> Choices:
    return from_margins(chances.double().logit().clamp(-1e300, 1e300), flags)


def _flags(flags: Tensor) -> Tensor:
    if not bool(((flags == 0) | (flags == 1)).all()):
        raise Undefined("the loss takes each label for a yes or a no, and some are neither")
    return flags.reshape(-1).long()


def classes_last(values: Tensor, axis: int) -> Tensor:
    return values.movedim(axis, -1).reshape(-1, values.shape[axis])


def likeliest(distributions: Tensor) -> Tensor:
    """Returns the class of each one-hot or smoothed row. A row of zeros is ignored."""
    highest, truth = distributions.max(1)
    if bool((((distributions == highest[:, None]).sum(1) > 1) & (highest > 0)).any()):
        raise Undefined("some labels give several classes the same weight, so none is the true one")
    return torch.where(highest > 0, truth, -1)
