"""Labels as targets: their form, cross-entropy, accuracy and the metrics of a classifier."""

import math
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.labels import IGNORED_LABEL, as_labels, indices, names_for
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.isolation.loss import BatchLoss, PerRecord
from ddpsa_actors.learning.losses import Loss, WeightedByLabel, class_scores, cross_entropy
from ddpsa_actors.learning.tasks.answers import Choices, Undefined, from_logits
from ddpsa_actors.learning.tasks.class_metrics import Outcomes
from ddpsa_actors.learning.tasks.custom_losses import (
    AS_CHOICES,
    LISTED,
    SIGNED,
    TorchLossCall,
    choices_by_trial,
    torch_loss_calls,
)
from ddpsa_actors.learning.tasks.task import LazyMetrics, Tally, Task
from ddpsa_actors.scenario.modes import METRICS_BY_TASK

CURVES = "curves"
"""The curves are asked for under this name, as a metric is."""


class LabelForm(NamedTuple):
    labels: list[int] | None = None
    """What stands for each class in place of its position."""
    classes: list[str] | None = None
    """Their names from then on, if those change."""
    ignored: int = IGNORED_LABEL


INDICES = LabelForm()


def label_form(loss: Loss, outputs: Tensor, targets: Tensor, classes: list[str]) -> LabelForm:
    """Only the shapes and types of `outputs` and `targets` count."""
    for call in torch_loss_calls(BatchLoss(loss), outputs, torch.zeros_like(targets)):
        if call.name in SIGNED and len(classes) == 2 and not call.target.any():
            return LabelForm([-1, 1])
        ignored = call.options.get("ignore_index", IGNORED_LABEL)
        end = -1 if call.name == LISTED else ignored
        if end < 0 and str(end) in map(_whole, classes):
            labels = [int(_whole(name)) for name in classes]
            return LabelForm(labels, indices(max(labels) + 1), end)
        if ignored != IGNORED_LABEL:
            return LabelForm(ignored=ignored)
    return INDICES


def _whole(name: str) -> str:
    return name.removesuffix(".0")


class Classification(Task[Choices]):
    metric_names = METRICS_BY_TASK["classification"]

    def __init__(
        self, custom_loss: Loss | None = None, form: LabelForm = INDICES, weights: list[float] | None = None
    ) -> None:
        """`weights` are by class."""
        super().__init__(custom_loss)
        self._ignored = form.ignored
        if custom_loss is None:
            self.loss = (
                partial(cross_entropy, class_weights=torch.tensor(weights, dtype=torch.float64))
                if weights
                else cross_entropy
            )
            return
        self.loss = PerRecord(custom_loss)
        if weights:
            labels = form.labels or range(len(weights))
            lowest = min(form.ignored, *labels)
            by_label = torch.ones(max(labels) - lowest + 1, dtype=torch.float64)
            by_label[torch.tensor(labels) - lowest] = torch.tensor(weights, dtype=torch.float64)
            self.loss = WeightedByLabel(self.loss, by_label, lowest)

    def output_width(self, dataset: Dataset) -> int:
        if (labels := math.prod(dataset.train.y.shape[1:])) != 1:
            raise InputError(f"The built-in models take one label per record, but y has {labels}.")
        if len(dataset.classes) < 2:
            raise InputError(f"Classification needs two classes or more, and the labels are {dataset.classes}.")
        return len(dataset.classes)

    def counted_records(self, targets: Tensor) -> Tensor | None:
        counted = (targets != self._ignored).unsqueeze(-1).flatten(1).any(1)
        return None if bool(counted.all()) or targets.is_floating_point() else counted

    def tallies(self, targets: Tensor) -> Callable[[Collection[str]], Tally]:
        return lambda names: _Verdicts(self, "auc" in names or CURVES in names)

    def predictions(self, outputs: Tensor, targets: Tensor, classes: list[str]) -> tuple[Array, Array | None]:
        choices = self.read(outputs, self._stand_ins(outputs, targets))
        width = choices.scores.shape[1]
        shape: tuple[int, ...] = (len(targets), -1)
        if len(choices.truth) == len(targets):
            shape = (len(targets),)
        elif len(choices.truth) == targets.numel():
            shape = tuple(targets.shape)
        names = as_labels(names_for(classes, width))
        probabilities = choices.probabilities()
        by_class = None if probabilities is None else probabilities.reshape(*shape, width).numpy(force=True)
        return names[choices.predicted.reshape(shape).numpy(force=True)], by_class

    def _stand_ins(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Labels that the loss can read: all 1, or else one-hot."""
        with suppress(Undefined):
            self.read(outputs, ones := torch.ones_like(targets))
            return ones
        first = torch.zeros_like(targets)
        if first.ndim > 1:
            first[:, 0] = 1
        return first

    def _read_as_usual(self, outputs: Tensor, targets: Tensor) -> Choices:
        return from_logits(class_scores(outputs, targets), targets.reshape(-1))

    def _torch_loss_reading(self, name: str) -> Callable[[TorchLossCall], Choices]:
        if name not in AS_CHOICES:
            raise Undefined(f"{name} does not say which class the outputs choose")
        return AS_CHOICES[name]

    def _reading_by_trial(self, loss: Loss, outputs: Tensor, targets: Tensor) -> Callable[[Tensor, Tensor], Choices]:
        return choices_by_trial(loss, outputs, targets)


@dataclass
class _Verdicts:
    task: Classification
    with_ranks: bool
    parts: list[Outcomes] = field(default_factory=list)

    def add(self, outputs: Tensor, targets: Tensor) -> None:
        choices = self.task.read(outputs, targets)
        if bool(choices.scores.sum().isnan()) and bool(choices.scores[choices.truth >= 0].isnan().any()):
            raise Undefined("some outputs are not numbers")
        self.parts.append(Outcomes.of(choices, self.with_ranks))

    def metrics(self) -> LazyMetrics:
        outcomes = Outcomes.joined(self.parts)
        if not len(outcomes.truth):
            raise Undefined("all its labels are ignored")
        return {name: getattr(outcomes, name) for name in (*self.task.metric_names[1:], CURVES)}
