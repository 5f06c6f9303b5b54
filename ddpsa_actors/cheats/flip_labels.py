"""A client trains on wrong labels: each class becomes the next, and a number is mirrored about the client's mean."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import rows_of
from ddpsa_actors.cheats.cheat import Behaviour
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.learning.poison import Poison, label_values
from ddpsa_actors.learning.problem import Problem
from ddpsa_actors.learning.tasks.classification import Classification
from ddpsa_actors.protocol.client import Client
from ddpsa_actors.protocol.client_steps import ClientSteps
from ddpsa_actors.scenario import tables


def flipping_labels(settings: tables.Adversary, problem: Problem) -> Behaviour:
    flipped = _next_class(problem) if isinstance(problem.task, Classification) else _mirrored

    class FlipsLabels(Client):
        class steps(ClientSteps):
            def clip(self, batch: Batch) -> Clipped:
                counts, (client,) = self.setup.record_counts, batch.clients
                own = self.learner.y[rows_of(client, counts)]
                with self.learner.poisoned(Poison(lambda x, rows: x, lambda y, rows: flipped(y, own))):
                    return super().clip(batch)

    return Behaviour(FlipsLabels)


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
