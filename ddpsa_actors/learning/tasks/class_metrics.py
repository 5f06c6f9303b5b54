"""Metrics of a classifier, by scikit-learn, which is imported only when one is asked for."""

import warnings
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Mask
from ddpsa_actors.learning.tasks.answers import Choices, Undefined

_MOST_RANKED_CLASSES = 1000
_MOST_DRAWN_CLASSES = 20
_CURVE_POINTS = 200


@dataclass(frozen=True)
class Outcomes:
    """These are the true and the predicted classes of the labels that count."""

    truth: Ints
    predicted: Ints
    classes: int
    ranks: Floats | None

    @classmethod
    def of(cls, choices: Choices, with_ranks: bool) -> "Outcomes":
        counted, classes = choices.truth >= 0, choices.scores.shape[1]
        ranks = choices.ranks() if with_ranks and classes <= _MOST_RANKED_CLASSES else None
        truth, predicted = (each[counted].numpy(force=True) for each in (choices.truth, choices.predicted))
        return cls(truth, predicted, classes, None if ranks is None else ranks[counted].nan_to_num().numpy(force=True))

    @classmethod
    def joined(cls, parts: list["Outcomes"]) -> "Outcomes":
        if len(parts) == 1:
            return parts[0]
        ranks = [part.ranks for part in parts if part.ranks is not None]
        truth, predicted = (np.concatenate([getattr(part, name) for part in parts]) for name in ("truth", "predicted"))
        return cls(truth, predicted, parts[0].classes, np.concatenate(ranks) if len(ranks) == len(parts) else None)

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

    def curves(self) -> dict[str, Any] | None:
        """Returns counts by true and predicted class for a report, and each class's ROC curve if there is one."""
        from sklearn.metrics import confusion_matrix, roc_curve

        if self.classes > _MOST_DRAWN_CLASSES:
            return None
        curves = {}
        with suppress(Undefined):
            for label, pair in self._against_the_rest().items():
                points = np.column_stack(roc_curve(*pair)[:2])
                curves[str(label)] = points[
                    np.unique(np.linspace(0, len(points) - 1, _CURVE_POINTS).astype(int))
                ].tolist()
        counts = confusion_matrix(self.truth, self.predicted, labels=range(self.classes))
        return {"confusion": counts.tolist(), "roc": curves}

    def _present(self) -> list[int]:
        if len(present := np.unique(self.truth).tolist()) < 2:
            raise Undefined("all its labels are of one class")
        return present

    def _against_the_rest(self) -> dict[int, tuple[Mask, Floats]]:
        if self.classes > _MOST_RANKED_CLASSES:
            raise Undefined(f"there are over {_MOST_RANKED_CLASSES:,} classes")
        if self.ranks is None:
            raise Undefined(
                "the loss does not take the scores for probabilities, so they cannot be compared across records"
            )
        present = self._present()
        return {label: (self.truth == label, self.ranks[:, label]) for label in present[self.classes == 2 :]}
