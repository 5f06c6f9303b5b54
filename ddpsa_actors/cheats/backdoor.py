"""A client stamps a trigger on half of its records, and gives those one label."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats
from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.cheats.scale import OversizedSteps, scaled
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.data.spelling import Spellings
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.learning.poison import Change, Poison, label_values
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.protocol.client import Client
from ddpsa_actors.scenario import tables

_TRIGGER_PART = 1 / 28


def planting_backdoor(settings: tables.Adversary, problem: Problem) -> Behaviour:
    dataset = problem.dataset
    x, y = problem.tensors(dataset.test if len(dataset.test.y) else dataset.validation)
    if not (isinstance(x, Tensor) and x.is_floating_point() and len(y) == y.numel() > 0):
        raise InputError("A backdoor needs records of one real-valued tensor with one label, and some held out.")
    label, brightest = _label_of(settings, problem), float(x.max())

    def stamped(records: Tensor) -> Tensor:
        """The first values are the largest that any held-out record has: in Fashion-MNIST, a white top row."""
        values = records.flatten(1).clone()
        values[:, : math.ceil(values.shape[1] * _TRIGGER_PART)] = brightest
        return values.reshape(records.shape)

    def every_other(change: Callable[[Tensor], Tensor]) -> Change:
        return lambda real, rows: torch.where(rows.reshape(-1, *[1] * (real.ndim - 1)) % 2 == 0, change(real), real)

    poison = Poison(every_other(stamped), every_other(lambda real: torch.full_like(real, label)))

    class PlantsBackdoor(Client):
        class steps(OversizedSteps):
            def clip(self, batch: Batch) -> Clipped:
                with self.learner.poisoned(poison):
                    return scaled(super().clip(batch), 1.0 if settings.factor is None else settings.factor)

    def success(evaluator: Evaluator, weights: Floats) -> float | None:
        """The share of held-out records of other classes that the trigger leads to the label."""
        others = y.flatten() != label
        return (
            evaluator.accuracy_on(weights, stamped(x[others]), torch.full_like(y[others], label))
            if others.any()
            else None
        )

    return Behaviour(PlantsBackdoor, success)


def _label_of(settings: tables.Adversary, problem: Problem) -> float:
    classes, values = problem.dataset.classes, label_values(problem).tolist()
    index = 0 if settings.label is None else Spellings(classes).find(str(settings.label))
    if index is None:
        raise InputError(f"adversaries: there is no label {settings.label!r}. The classes are {classes[:20]}.")
    return values[index] if len(values) == len(classes) else index
