"""Labels as targets: their form, cross-entropy, accuracy and the metrics of a classifier."""

import math
import warnings
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ddpsa_actors.arrays import Floats, Ints, Mask
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.labels import IGNORED_LABEL, as_labels, indices, names_for
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.learning.isolation.loss import BatchLoss, PerRecord
from ddpsa_actors.learning.losses import Loss, WeightedByLabel, class_scores, cross_entropy
from ddpsa_actors.learning.tasks.custom_losses import (
    AS_CHOICES,
    LISTED,
    SIGNED,
    Choices,
    TorchLossCall,
    Undefined,
    choices_by_trial,
    from_logits,
    torch_loss_calls,
)
from ddpsa_actors.learning.tasks.task import LazyMetrics, Tally, Task
from ddpsa_actors.scenario.modes import METRICS_BY_TASK

_MOST_RANKED_CLASSES = 1000
_MOST_DRAWN_CLASSES = 20
_CURVE_POINTS = 200
_VANISHING, _WIDEST_MARGIN = 1e-5, 600
"""Float32 has few digits left of a smaller loss, and float64 cannot hold the loss of a much wider margin."""
CURVES = "curves"
"""The curves are asked for under this name, as a metric is."""
_BY_SCORES = {"auc", "brier", "predicted_to_observed", CURVES}


@dataclass(frozen=True)
class Outcomes:
    """These are the true and the predicted classes of the labels that count.

    Its metrics are scikit-learn's, which is imported only when one is asked for.
    """

    truth: Ints
    predicted: Ints
    classes: int
    ranks: Floats | None
    risks: Floats | None
    """Each class's probability, if the loss takes the scores for probabilities."""

    @classmethod
    def of(cls, choices: Choices, with_ranks: bool) -> "Outcomes":
        is_counted, classes = choices.truth >= 0, choices.scores.shape[1]

        def counted(values: Tensor | None) -> Any:
            return None if values is None else values[is_counted].nan_to_num().numpy(force=True)

        truth, predicted = (each[is_counted].numpy(force=True) for each in (choices.truth, choices.predicted))
        if not with_ranks or classes > _MOST_RANKED_CLASSES:
            return cls(truth, predicted, classes, None, None)
        return cls(truth, predicted, classes, counted(choices.ranks()), counted(choices.probabilities()))

    @classmethod
    def joined(cls, parts: list["Outcomes"]) -> "Outcomes":
        def whole(name: str) -> Any:
            own = [getattr(part, name) for part in parts]
            return None if any(each is None for each in own) else np.concatenate(own)

        return cls(whole("truth"), whole("predicted"), parts[0].classes, whole("ranks"), whole("risks"))

    def accuracy(self) -> float:
        return int(np.count_nonzero(self.truth == self.predicted)) / len(self.truth)

    def auc(self) -> float:
        from sklearn.metrics import roc_auc_score

        return float(np.mean([roc_auc_score(*pair) for pair in self._against_the_rest().values()]))

    def f1(self) -> float:
        from sklearn.metrics import f1_score

        if self.classes == 2 and not (self.truth.any() or self.predicted.any()):
            raise Undefined("class 1 is neither among the labels nor predicted")
        with warnings.catch_warnings(action="ignore"):  # It doubts that many classes are classes.
            return float(f1_score(self.truth, self.predicted, average="binary" if self.classes == 2 else "macro"))

    def balanced_accuracy(self) -> float:
        from sklearn.metrics import recall_score

        present = self._present()
        with warnings.catch_warnings(action="ignore"):
            return float(recall_score(self.truth, self.predicted, labels=present, average="macro"))

    def brier(self) -> float:
        """With two classes it is the squared error of one risk, and with more the sum over all."""
        errors = self._risks() - (self.truth[:, None] == np.arange(self.classes))
        return float(np.square(errors[:, self.classes == 2 :]).sum(axis=1).mean())

    def predicted_to_observed(self) -> float | None:
        """It is that of the rarer of two classes, and other tasks have none."""
        if self.classes != 2:
            return None
        self._present()
        return float(self._risks()[:, self._rarer].sum() / np.count_nonzero(self.truth == self._rarer))

    @property
    def _rarer(self) -> int:
        return int(self.truth.mean() <= 0.5)

    def _require_few_classes(self) -> None:
        if self.classes > _MOST_RANKED_CLASSES:
            raise Undefined(f"there are over {_MOST_RANKED_CLASSES:,} classes")

    def _risks(self) -> Floats:
        self._require_few_classes()
        if self.risks is None:
            raise Undefined("the loss does not take the scores for probabilities")
        return self.risks

    def _calibration(self) -> dict[str, list[list[float]]]:
        """Returns the mean risk and the observed rate in groups of equal size, for each class or the rarer of two."""
        from sklearn.calibration import calibration_curve

        curves, bins = {}, int(np.clip(len(self.truth) // 30, 2, 10))
        with suppress(Undefined):
            for label in [self._rarer] if len(self._present()) == self.classes == 2 else self._present():
                risks = self._risks()[:, label].clip(0, 1)
                observed, predicted = calibration_curve(self.truth == label, risks, n_bins=bins, strategy="quantile")
                curves[str(label)] = np.column_stack([predicted, observed]).tolist()
        return curves

    def curves(self) -> dict[str, Any] | None:
        """Returns counts by true and predicted class for a report, and any ROC and calibration curves."""
        from sklearn.metrics import confusion_matrix, roc_curve

        if self.classes > _MOST_DRAWN_CLASSES:
            return None
        curves = {}
        with suppress(Undefined):
            for label, pair in self._against_the_rest().items():
                points = np.column_stack(roc_curve(*pair)[:2])
                shown = np.unique(np.linspace(0, len(points) - 1, _CURVE_POINTS).astype(int))
                curves[str(label)] = points[shown].tolist()
        counts = confusion_matrix(self.truth, self.predicted, labels=range(self.classes))
        return {"confusion": counts.tolist(), "roc": curves, "calibration": self._calibration()}

    def _present(self) -> list[int]:
        if len(present := np.unique(self.truth).tolist()) < 2:
            raise Undefined("all its labels are of one class")
        return present

    def _against_the_rest(self) -> dict[int, tuple[Mask, Floats]]:
        self._require_few_classes()
        if self.ranks is None:
            raise Undefined(
                "the loss does not take the scores for probabilities, so they cannot be compared across records"
            )
        present = self._present()
        return {label: (self.truth == label, self.ranks[:, label]) for label in present[self.classes == 2 :]}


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
        by_class = torch.tensor(weights, dtype=torch.float64) if weights else None
        if custom_loss is None:
            self.loss = cross_entropy if by_class is None else partial(cross_entropy, class_weights=by_class)
        elif by_class is None:
            self.loss = PerRecord(custom_loss)
        else:
            labels = form.labels or range(len(by_class))
            lowest = min(form.ignored, *labels)
            by_label = torch.ones(max(labels) - lowest + 1, dtype=torch.float64)
            by_label[torch.tensor(labels) - lowest] = by_class
            self.loss = WeightedByLabel(PerRecord(custom_loss), by_label, lowest)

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
        return lambda names: _Verdicts(self, not _BY_SCORES.isdisjoint(names))

    def predictions(self, outputs: Tensor, targets: Tensor, classes: list[str]) -> tuple[Array, Array | None]:
        choices = self.read(outputs, self._readable_labels(outputs, targets))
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

    def by_record(self, outputs: Tensor, targets: Tensor) -> Array:
        """They are the share of a record's labels that are right, and with one of two classes its score and label."""
        choices = self.read(outputs, targets)
        truth, predicted = (each.reshape(len(targets), -1) for each in (choices.truth, choices.predicted))
        right = (truth == predicted).sum(1).double() / (truth >= 0).sum(1)
        margins = labels = torch.full_like(right, math.nan)
        if choices.scores.shape == (len(targets), 2):
            margins, labels = choices.scores.double().diff()[:, 0], truth[:, 0].double()
        return torch.stack([right, margins.where(labels >= 0, math.nan), labels], 1).numpy(force=True)

    def untied(self, losses: Tensor, outputs: Tensor, targets: Tensor) -> Tensor:
        try:
            choices = self.read(outputs, targets)
        except Undefined:
            return losses
        scores, truth = choices.scores.double(), choices.truth[:, None].clamp(min=0)
        margins = scores.gather(1, truth)[:, 0] - scores.scatter(1, truth, -math.inf).logsumexp(1)
        margins = margins.clamp(max=_WIDEST_MARGIN) + (margins - _WIDEST_MARGIN).clamp(0, 1e30).log1p()
        exact = (functional.softplus(-margins) * (choices.truth >= 0)).reshape(len(losses), -1).mean(1)
        return torch.where((losses >= 0) & (losses < _VANISHING), exact / (1 + exact / _VANISHING), losses)

    def _readable_labels(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Returns labels that the loss can read: all 1, or else one-hot."""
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
