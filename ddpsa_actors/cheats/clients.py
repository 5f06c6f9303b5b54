"""The cheats of a client: on its clipped sum, on its noise, and on its training records."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.clipped_sums import Batch, Clipped
from ddpsa_actors.learning.data.spelling import Spellings
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.tasks.classification import Classification
from ddpsa_actors.rounds.client import Client, ClientSteps
from ddpsa_actors.rounds.events import Prepared
from ddpsa_actors.scenario import tables

_LARGEST = 1e150
Change = Callable[[Any, Tensor], Any]
"""A change takes some records' inputs or labels, with their rows' numbers, and returns new ones."""
_TRIGGER_PART = 1 / 28


class OversizedSteps(ClientSteps):
    def _encode(self, prepared: Prepared) -> Words:
        """The noise is encoded by itself, or a sum that is cut off at the ring's edge would take it along."""
        if prepared.noisy_in_steps is not None:
            return super()._encode(prepared)
        encoding = self.setup.encoding.at(prepared.batch.bounds)
        return encoding.ring.add(encoding.encode(prepared.exact), encoding.encode(prepared.noisy - prepared.exact))


def scaling(settings: tables.Adversary, problem: Problem) -> Behaviour:
    """A client multiplies its clipped sum, past any bound. Secret sharing hides that from everyone."""

    return Behaviour(_client_that_scales(-10.0 if settings.factor is None else settings.factor))


def _client_that_scales(factor: float) -> type[Client]:
    class Scales(Client):
        class steps(OversizedSteps):
            _ignores_max_norm = abs(factor) > 1

            def clip(self, batch: Batch) -> Clipped:
                return scaled(super().clip(batch), factor)

    return Scales


def scaled(clipped: Clipped, factor: float) -> Clipped:
    sums = np.nan_to_num(clipped.sums.astype(np.float64)).clip(-_LARGEST, _LARGEST)
    return replace(clipped, sums=sums * factor)


class SkipsNoise(Client):
    """A client adds no noise. Nobody can tell, and the others' sum has that much less."""

    class steps(ClientSteps):
        def noise(self, bounds: Floats, batch: Batch) -> Floats:
            return np.zeros((len(batch.clients), self.plan.length))


def skipping_noise(settings: tables.Adversary, problem: Problem) -> Behaviour:
    return Behaviour(SkipsNoise)


class FillsBound(SkipsNoise):
    """A client sends the opposite of its update, without noise, at the largest norm that is accepted."""

    class steps(SkipsNoise.steps):
        def _noisy_sums(self, batch: Batch) -> Prepared:
            honest, bound = super()._noisy_sums(batch), self.plan.norm_bound
            assert bound is not None
            poison = -honest.exact * bound.factors_to(bound.proved_norm, honest.exact)
            return Prepared(batch, honest.clipped, poison, poison.copy(), [])


def filling_bound(settings: tables.Adversary, problem: Problem) -> Behaviour:
    return Behaviour(FillsBound)


class Changed:
    """This is indexed like the records, and returns them changed. The records themselves stay as they are."""

    def __init__(self, records: Any, change: Change) -> None:
        self._records, self._change, self.device = records, change, records.device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._records, name)

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, rows: Any) -> Any:
        return self._change(self._records[rows], torch.arange(len(self), device=self.device)[rows])


def label_values(problem: Problem) -> Tensor:
    """Returns the labels that the loss does not ignore, in order. They are public."""
    dataset = problem.dataset
    labels = torch.from_numpy(
        np.unique(np.concatenate([each.y.ravel() for each in (dataset.train, dataset.validation, dataset.test)]))
    )
    counted = problem.task.counted_records(labels)
    return (labels if counted is None else labels[counted]).to(problem.device)


def flipping_labels(settings: tables.Adversary, problem: Problem) -> Behaviour:
    """A client trains on wrong labels: each class becomes the next, and a number is mirrored about its own mean."""
    flipped = _next_class(problem) if isinstance(problem.task, Classification) else _mirrored

    def poison(learner: Learner) -> Learner:
        def change(y: Tensor, rows: Tensor) -> Tensor:
            if not rows.numel():
                return y
            client = problem.dataset.clients_of(rows.flatten()[:1].numpy(force=True))[0]
            return flipped(y, learner.y[problem.dataset.rows_of(client)])

        return learner.with_records(learner.x, Changed(learner.y, change))

    return Behaviour(Client, poison=poison)


def _mirrored(y: Tensor, own: Any) -> Tensor:
    return (2 * own.double().mean(0).nan_to_num() - y).to(y.dtype)


def _next_class(problem: Problem) -> Callable[[Tensor, Any], Tensor]:
    public = np.concatenate([problem.dataset.validation.y, problem.dataset.test.y])
    if public.ndim == 2 and public.shape[1] > 1 and len(public) and np.allclose(public.sum(axis=1), 1):
        return lambda y, own: y.roll(1, dims=1)  # One-hot, or smoothed.
    labels = label_values(problem)

    def next_class(y: Tensor, own: Any) -> Tensor:
        known = labels.to(y.dtype)
        following = known.roll(-1)[torch.searchsorted(known, y.contiguous()).clamp(max=len(known) - 1)]
        return torch.where(torch.isin(y, known), following, y)

    return next_class


def planting_backdoor(settings: tables.Adversary, problem: Problem) -> Behaviour:
    """A client stamps a trigger on half of its records, and gives those one label."""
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

    def poison(learner: Learner) -> Learner:
        relabelled = every_other(lambda real: torch.full_like(real, label))
        return learner.with_records(Changed(learner.x, every_other(stamped)), Changed(learner.y, relabelled))

    def success(evaluator: Evaluator, weights: Floats) -> float | None:
        """Returns the share of held-out records of other classes that the trigger leads to the label."""
        others = y.flatten() != label
        return (
            evaluator.accuracy_on(weights, stamped(x[others]), torch.full_like(y[others], label))
            if others.any()
            else None
        )

    return Behaviour(_client_that_scales(1.0 if settings.factor is None else settings.factor), success, poison=poison)


def _label_of(settings: tables.Adversary, problem: Problem) -> float:
    classes, values = problem.dataset.classes, label_values(problem).tolist()
    index = 0 if settings.label is None else Spellings(classes).find(str(settings.label))
    if index is None:
        raise InputError(f"adversaries: there is no label {settings.label!r}. The classes are {classes[:20]}.")
    return values[index] if len(values) == len(classes) else index
