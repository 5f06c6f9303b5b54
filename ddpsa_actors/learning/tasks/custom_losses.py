"""What a model's outputs say, and how to read them as the user's loss does: by its torch loss, or else by trial."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ddpsa_actors.learning.data.labels import IGNORED_LABEL
from ddpsa_actors.learning.isolation.loss import BatchLoss, on_device_of
from ddpsa_actors.learning.losses import Loss, class_scores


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
        """Returns [labels, classes] values that rise with each class's probability. With two classes, any scores do."""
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
    return from_logits(scores, truth) if _are_near_one(scores.float().exp().sum(1)) else Choices(scores, truth, None)


def _are_near_one(totals: Tensor) -> bool:
    return bool(((totals - 1).abs() < 0.02).all())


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


_DISTANCES = "mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss"
SIGNED = "soft_margin_loss", "hinge_embedding_loss"
"""Their labels are -1 and 1."""
LISTED = "multilabel_margin_loss"
"""Its labels are lists of classes that end with -1."""
_TRIED_RECORDS = 8
_UNKNOWN = "the loss is none of torch's own, and trials do not show that it takes the outputs for"


class TorchLossCall(NamedTuple):
    name: str
    input: Tensor
    target: Tensor
    options: dict[str, Any]


def _indices_or_distributions(read: Callable[[Tensor, Tensor], Choices], call: TorchLossCall) -> Choices:
    scores = classes_last(call.input, 1)
    if call.target.shape == call.input.shape:
        return read(scores, likeliest(classes_last(call.target, 1)))
    labels = call.target.reshape(-1)
    return read(scores, labels.masked_fill(labels == call.options.get("ignore_index", IGNORED_LABEL), -1))


def _distributions(call: TorchLossCall) -> tuple[int, Tensor]:
    """Reads a loss that does not say on which axis the classes lie."""
    target = call.target.exp() if call.options.get("log_target") else call.target
    long_axes = [axis for axis in range(1, target.ndim) if target.shape[axis] > 1]
    axes = [axis for axis in long_axes if _are_near_one(target.sum(axis))]
    if len(axes) != 1 or target.shape != call.input.shape:
        raise Undefined(f"{call.name} got labels that are not one-hot along one axis")
    return axes[0], likeliest(classes_last(target, axes[0]))


def _divergence(call: TorchLossCall) -> Choices:
    axis, truth = _distributions(call)
    return from_log_probabilities(classes_last(call.input, axis), truth)


def _nearest(call: TorchLossCall) -> Choices:
    """Reads a regression loss on labels as choosing the nearest label."""
    if call.input.ndim == 1 or call.input.shape[1:].numel() == 1:
        return from_margins(call.input.double() - 0.5, call.target, are_logits=False)
    axis, truth = _distributions(call)
    return Choices(classes_last(call.input, axis), truth, None)


AS_CHOICES: dict[str, Callable[[TorchLossCall], Choices]] = {
    "cross_entropy": partial(_indices_or_distributions, from_logits),
    "nll_loss": partial(_indices_or_distributions, from_log_probabilities),
    "multi_margin_loss": partial(_indices_or_distributions, partial(Choices, log_probabilities=None)),
    "kl_div": _divergence,
    "binary_cross_entropy": lambda call: from_chances(call.input, call.target),
    "binary_cross_entropy_with_logits": lambda call: from_margins(call.input, call.target),
    "multilabel_soft_margin_loss": lambda call: from_margins(call.input, call.target),
    "soft_margin_loss": lambda call: from_margins(call.input, (call.target + 1) / 2),
    **dict.fromkeys(_DISTANCES, _nearest),
}
AS_VALUES: dict[str, Callable[[TorchLossCall], Tensor]] = {
    **dict.fromkeys((*_DISTANCES, "binary_cross_entropy"), lambda call: call.input),
    "binary_cross_entropy_with_logits": lambda call: call.input.sigmoid(),
    "poisson_nll_loss": lambda call: call.input.exp() if call.options.get("log_input", True) else call.input,
}
_NAMES = {getattr(functional, name): name for name in (*AS_CHOICES, *AS_VALUES, *SIGNED, LISTED, "ctc_loss")}


class _Watch(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[TorchLossCall] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _NAMES:
            self.calls.append(TorchLossCall(_NAMES[func], args[0], args[1], kwargs or {}))
        return func(*args, **(kwargs or {}))


def torch_loss_calls(loss: BatchLoss, outputs: Tensor, targets: Tensor) -> list[TorchLossCall]:
    """Returns those that the loss makes, or begins to make before it fails."""
    with loss.forgetting():
        targets = loss.targets_for(outputs, targets).clone()
    quietly = warnings.catch_warnings(action="ignore")
    with loss.forgetting(), _Watch() as watch, suppress(Exception), quietly, on_device_of(targets):
        loss.function(outputs, targets)
    return watch.calls


def call_on_the_labels(loss: BatchLoss, outputs: Tensor, targets: Tensor) -> int | None:
    """Returns the number of the one call that gets the labels as they are, and outputs that do not depend on them."""
    values = (0, 1, 0.25) if targets.is_floating_point() else (0, 1)
    trials = [torch_loss_calls(loss, outputs, torch.full_like(targets, value)) for value in values]
    found = [
        number
        for number, calls in enumerate(zip(*trials, strict=False))
        if all(
            _is_label(value, call) and torch.equal(call.input, calls[0].input)
            for value, call in zip(values, calls, strict=True)
        )
        and not len(calls[0].input.flatten()) % len(targets)
    ]
    return found[0] if len(found) == 1 else None


def _is_label(value: float, call: TorchLossCall) -> bool:
    target = call.target
    counted = target[target != call.options.get("ignore_index", IGNORED_LABEL)] if value else target[target >= -1]
    expected = 2 * value - 1 if call.name in SIGNED and value in (0, 1) else value
    if counted.numel() and bool((counted == expected).all()):
        return True
    is_by_class = target.ndim == 2 and target.shape[1] > 1 and call.name in ("cross_entropy", "kl_div", *_DISTANCES)
    return is_by_class and bool((target.argmax(1) == value).all() and (target.amax(1) > target.amin(1)).all())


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
    """Returns where the loss turns from no to yes: at 0 as for logits, or at a half as for probabilities."""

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
    """Says whether it likes scores best that peak at each label's own class, in that label's own place."""
    places = class_scores(torch.arange(outputs.numel(), device=outputs.device).view(outputs.shape), targets)
    classes = places.shape[1]
    labels = torch.randint(classes, targets.shape, generator=torch.Generator().manual_seed(0)).to(targets)

    def peaking_at(chosen: Tensor) -> float:
        scores = torch.full_like(outputs, 0.1 / classes, memory_format=torch.contiguous_format)
        scores.view(-1)[places.gather(1, chosen.reshape(-1, 1))] = 0.9
        return float(loss(scores, labels).sum())

    labels_in_a_row = labels.reshape(-1)
    rivals = (labels_in_a_row + 1) % classes, labels_in_a_row.roll(-1), labels_in_a_row.roll(1)
    return all(peaking_at(labels) < peaking_at(each) for each in rivals if not torch.equal(each, labels_in_a_row))


def require_best_at_targets(loss: Loss, outputs: Tensor, targets: Tensor) -> None:
    """Otherwise the outputs are something else than predictions, such as their logarithms."""
    outputs, targets = (each.new_zeros(1, *each.shape[1:]) for each in (outputs, targets))

    def is_best(value: float) -> bool:
        lower, exact, higher = (float(loss(outputs + value * factor, targets + value)) for factor in (0.75, 1, 1.25))
        return exact <= min(lower, higher) and exact < max(lower, higher)

    values = (0.5, 8) if targets.is_floating_point() else (1, 8)
    with suppress(Exception):  # Made-up values may be none that the loss can take.
        if outputs.numel() == targets.numel() and all(map(is_best, values)):
            return
    raise Undefined(f"{_UNKNOWN} predictions of the targets")
