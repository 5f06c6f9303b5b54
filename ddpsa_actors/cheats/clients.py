"""The cheats of a client: on its clipped sum, on its noise, and on its training records."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.cheats.cheat import Cheat
from ddpsa_actors.errors import InputError
from ddpsa_actors.federation.events import Prepared
from ddpsa_actors.federation.private_sum import Stages
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.data.spelling import Spellings
from ddpsa_actors.learning.evaluation import Evaluator
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.tasks.classification import Classification
from ddpsa_actors.scenario import tables

_LARGEST = 1e150
_TRIGGER_PART = 1 / 28
Change = Callable[[Any, Tensor], Any]
"""A change takes some records' inputs or labels, with their rows' numbers, and returns new ones."""


class Scales(Cheat):
    """A client multiplies its clipped sum, past any bound. Secret sharing hides that from everyone."""

    usual_factor = -10.0

    def stages(self, stages: Stages) -> Stages:
        factor = self.usual_factor if self.settings.factor is None else self.settings.factor

        def clip(batch: Batch) -> Clipped:
            clipped = stages.clip(batch)
            sums = np.nan_to_num(clipped.sums.astype(np.float64)).clip(-_LARGEST, _LARGEST)
            return replace(clipped, sums=sums * factor)

        def encode(prepared: Prepared) -> Words:
            """The noise is encoded by itself, or a sum that is cut off at the ring's edge would take it along."""
            if prepared.integer_noisy is not None:
                return stages.encode(prepared)
            encoding = stages.steps.setup.encoding.at(prepared.batch.bounds)
            return encoding.ring.add(*map(encoding.encode_sum, (prepared.exact, prepared.noisy - prepared.exact)))

        limit = Stages.of(stages.steps).limit if abs(factor) > 1 else stages.limit
        return stages._replace(clip=clip, limit=limit, encode=encode)


class SkipsNoise(Cheat):
    """A client adds no noise. Nobody can tell, and the others' sum has that much less."""

    def stages(self, stages: Stages) -> Stages:
        return stages._replace(noise=lambda bounds, batch: np.zeros((len(batch.clients), stages.steps.plan.length)))


class FillsBound(SkipsNoise):
    """A client sends the opposite of its update, without noise, at the largest norm that is accepted."""

    def stages(self, stages: Stages) -> Stages:
        def limit(release: Prepared) -> Prepared:
            honest, bound = stages.limit(release), stages.steps.plan.norm_bound
            poison = -honest.exact * (bound.factors_to(bound.proved_norm, honest.exact) if bound else 1)
            return Prepared(honest.batch, honest.clipped, poison, poison.copy())

        return super().stages(stages)._replace(limit=limit)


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
    parts = dataset.train, dataset.validation, dataset.test
    labels = torch.from_numpy(np.unique(np.concatenate([each.y.ravel() for each in parts])))
    counted = problem.task.counted_records(labels)
    return (labels if counted is None else labels[counted]).to(problem.device)


class FlipsLabels(Cheat):
    """A client trains on wrong labels: each class becomes the next, and a number is mirrored about its own mean."""

    def __init__(self, settings: tables.Adversary, problem: Problem) -> None:
        super().__init__(settings, problem)
        self._flipped = _next_class(problem) if isinstance(problem.task, Classification) else _mirrored

    def poisoned(self, learner: Learner) -> Learner:
        def change(y: Tensor, rows: Tensor) -> Tensor:
            if not rows.numel():
                return y
            client = learner.problem.dataset.clients_of(rows.flatten()[:1].numpy(force=True))[0]
            return self._flipped(y, learner.y[learner.problem.dataset.rows_of(client)])

        return learner.with_records(learner.x, Changed(learner.y, change))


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


class PlantsBackdoor(Scales):
    """A client stamps a trigger on half of its records, and gives those one label."""

    usual_factor = 1.0

    def __init__(self, settings: tables.Adversary, problem: Problem) -> None:
        super().__init__(settings, problem)
        dataset = problem.dataset
        x, y = problem.tensors(dataset.test if len(dataset.test.y) else dataset.validation)
        if not (isinstance(x, Tensor) and x.is_floating_point() and len(y) == y.numel() > 0):
            raise InputError("A backdoor needs records of one real-valued tensor with one label, and some held out.")
        self._held_out, self._label, self._brightest = (x, y), _label_of(settings, problem), float(x.max())
        self.success = self._rate_of_triggers

    def poisoned(self, learner: Learner) -> Learner:
        relabelled = _every_other(lambda real: torch.full_like(real, self._label))
        return learner.with_records(Changed(learner.x, _every_other(self._stamped)), Changed(learner.y, relabelled))

    def _stamped(self, records: Tensor) -> Tensor:
        """The first values are the largest that any held-out record has: in Fashion-MNIST, a white top row."""
        values = records.flatten(1).clone()
        values[:, : math.ceil(values.shape[1] * _TRIGGER_PART)] = self._brightest
        return values.reshape(records.shape)

    def _rate_of_triggers(self, evaluator: Evaluator, weights: Floats) -> float | None:
        """Returns the share of held-out records of other classes that the trigger leads to the label."""
        x, y = self._held_out
        if not (others := y.flatten() != self._label).any():
            return None
        return evaluator.accuracy_on(weights, self._stamped(x[others]), torch.full_like(y[others], self._label))


def _every_other(change: Callable[[Tensor], Tensor]) -> Change:
    return lambda real, rows: torch.where(rows.reshape(-1, *[1] * (real.ndim - 1)) % 2 == 0, change(real), real)


def _label_of(settings: tables.Adversary, problem: Problem) -> float:
    classes, values = problem.dataset.classes, label_values(problem).tolist()
    index = 0 if settings.label is None else Spellings(classes).find(str(settings.label))
    if index is None:
        raise InputError(f"adversaries: there is no label {settings.label!r}. The classes are {classes[:20]}.")
    return values[index] if len(values) == len(classes) else index
