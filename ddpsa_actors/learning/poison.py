"""Training records as a cheating client would have them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.learning.problem import Problem

Change = Callable[[Any, Tensor], Any]
"""From some records' inputs or labels, and their rows' numbers, to new ones."""


class Poison(NamedTuple):
    x: Change
    y: Change


class Changed:
    """Indexed like the records, which stay as they are."""

    def __init__(self, records: Any, change: Change) -> None:
        self._records, self._change, self.device = records, change, records.device

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, rows: Any) -> Any:
        return self._change(self._records[rows], torch.arange(len(self), device=self.device)[rows])


def label_values(problem: Problem) -> Tensor:
    """The labels that the loss does not ignore, in order. They are public."""
    dataset = problem.dataset
    labels = torch.from_numpy(
        np.unique(np.concatenate([each.y.ravel() for each in (dataset.train, dataset.validation, dataset.test)]))
    )
    counted = problem.task.counted_records(labels)
    return (labels if counted is None else labels[counted]).to(problem.device)
