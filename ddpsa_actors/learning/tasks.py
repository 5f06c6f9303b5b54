"""A task owns its loss, and how outputs and labels are read."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.losses import Loss, PerRecord, cross_entropy, squared_error


class Task(ABC):
    loss: Loss
    score_name: ClassVar[str]

    def __init__(self, own_loss: Loss | None = None) -> None:
        self.loss = self.usual_loss if own_loss is None else PerRecord(own_loss)

    @staticmethod
    @abstractmethod
    def usual_loss(outputs: Tensor, targets: Tensor) -> Tensor: ...

    @abstractmethod
    def output_width(self, dataset: Dataset) -> int:
        """Of a built-in model."""

    @abstractmethod
    def tally(self, outputs: Tensor, targets: Tensor) -> float:
        """What some records add to the score. NaN where only the user's own loss can read the outputs."""

    @abstractmethod
    def scorer(self, targets: Tensor) -> Callable[[float], float]:
        """From the tally of a whole split, with these targets, to its score."""


class Regression(Task):
    score_name = "r2"
    usual_loss = staticmethod(squared_error)

    def output_width(self, dataset: Dataset) -> int:
        return math.prod(dataset.train.y.shape[1:])

    def tally(self, outputs: Tensor, targets: Tensor) -> float:
        if outputs.numel() != targets.numel():
            return math.nan
        return float((outputs.reshape(targets.shape) - targets).square().sum(dtype=torch.float64))

    def scorer(self, targets: Tensor) -> Callable[[float], float]:
        variation = float((targets.double() - targets.double().mean(0)).square().sum())
        return lambda squared_errors: 1 - squared_errors / (variation or math.nan)


class Classification(Task):
    score_name = "accuracy"
    usual_loss = staticmethod(cross_entropy)

    def output_width(self, dataset: Dataset) -> int:
        if (labels := math.prod(dataset.train.y.shape[1:])) != 1:
            raise InputError(f"The built-in models take one label per record, but y has {labels}.")
        if len(dataset.classes) < 2:
            raise InputError(f"Classification needs two classes or more, but every label is {dataset.classes[0]!r}.")
        return len(dataset.classes)

    def tally(self, outputs: Tensor, targets: Tensor) -> float:
        answers = outputs > 0 if outputs.numel() == targets.numel() else outputs.argmax(-1)
        if answers.numel() != targets.numel():
            return math.nan
        return float((answers.flatten() == targets.flatten()).sum())

    def scorer(self, targets: Tensor) -> Callable[[float], float]:
        counted = int((targets >= 0).sum())
        return lambda right_answers: right_answers / (counted or math.nan)
