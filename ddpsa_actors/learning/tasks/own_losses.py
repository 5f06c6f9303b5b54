"""Finds out how a loss that is none of torch's own reads outputs, by what it makes of made-up ones."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from ddpsa_actors.learning.losses import Loss, class_scores
from ddpsa_actors.learning.tasks.answers import Choices, Undefined, from_margins

_TRIED_RECORDS = 8
_UNKNOWN = "the loss is none of torch's own, and trials do not show that it takes the outputs for"


def choices_by_trial(loss: Loss, outputs: Tensor, targets: Tensor) -> Callable[[Tensor, Tensor], Choices]:
    """`loss` gives one value for each record. Only the shapes and types of `outputs` and `targets` count."""
    outputs, targets = (each.new_zeros(_TRIED_RECORDS, *each.shape[1:]) for each in (outputs, targets))
    with suppress(Exception):  # Made-up values may be none that the loss can take.
        if outputs.shape[1:].numel() == targets.shape[1:].numel():
            threshold = _threshold(loss, outputs, targets)
            if threshold is not None:
                return lambda outputs, targets: from_margins(outputs.double() - threshold, targets, are_logits=False)
        elif _wants_highest_score(loss, outputs, targets):
            return lambda outputs, targets: Choices(class_scores(outputs, targets), targets.reshape(-1), None)
    raise Undefined(f"{_UNKNOWN} scores of classes")


def _threshold(loss: Loss, outputs: Tensor, targets: Tensor) -> float | None:
    """Where the loss turns from no to yes: at 0 as for logits, or at a half as for probabilities."""

    def preference(output: float) -> float:
        no, yes = (loss(outputs + output, targets + label)[0] for label in (0, 1))
        return float((no - yes) / (no.abs() + yes.abs()))

    rounding = 4 * torch.finfo(outputs.dtype).eps + 1e-5
    for threshold in (0.0, 0.5):
        with suppress(RuntimeError):
            if abs(preference(threshold)) < rounding and preference(threshold - 0.4) < 0 < preference(threshold + 0.4):
                return threshold
    return None


def _wants_highest_score(loss: Loss, outputs: Tensor, targets: Tensor) -> bool:
    """Whether it likes scores best that peak at each label's own class, in that label's own place."""
    places = class_scores(torch.arange(outputs.numel(), device=outputs.device).view(outputs.shape), targets)
    classes = places.shape[1]
    labels = torch.randint(classes, targets.shape, generator=torch.Generator().manual_seed(0)).to(targets)

    def peaking_at(chosen: Tensor) -> float:
        scores = torch.full_like(outputs, 0.1 / classes, memory_format=torch.contiguous_format)
        scores.view(-1)[places.gather(1, chosen.reshape(-1, 1))] = 0.9
        return float(loss(scores, labels).sum())

    shifted = [labels.reshape(-1).roll(step) for step in (-1, 1)]
    rivals = [
        each for each in ((labels + 1) % classes, *shifted) if not torch.equal(each.reshape(-1), labels.reshape(-1))
    ]
    return all(peaking_at(labels) < peaking_at(each) for each in rivals)


def require_best_at_targets(loss: Loss, outputs: Tensor, targets: Tensor) -> None:
    """Otherwise the outputs are something else than predictions, such as their logarithms."""
    outputs, targets = (each.new_zeros(1, *each.shape[1:]) for each in (outputs, targets))

    def is_best(value: float) -> bool:
        lower, exact, higher = (float(loss(outputs + value * factor, targets + value)) for factor in (0.75, 1, 1.25))
        return exact <= min(lower, higher) and exact < max(lower, higher)

    with suppress(Exception):  # Made-up values may be none that the loss can take.
        if outputs.numel() == targets.numel() and all(
            map(is_best, (0.5, 8) if targets.is_floating_point() else (1, 8))
        ):
            return
    raise Undefined(f"{_UNKNOWN} predictions of the targets")
