"""The arithmetic of a round of the paper's task in bare NumPy: no actors, messages, checks or readings."""

from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.contender import Work
from benchmarks.workloads import PAPER_RECORDS, federated, paper_task


def secret_shared(clients: int, rounds: int) -> Work:
    model, x, y = paper_task()
    start = np.concatenate([each.detach().numpy().ravel() for each in model.parameters()]).astype(float)
    inputs = np.vstack([x.numpy().T, np.ones(PAPER_RECORDS)]).reshape(3, clients, -1)
    targets, generator = y.numpy().reshape(clients, -1), np.random.default_rng(0)

    def train(epsilon: float, rounds: int, on_round: Callable[[Any], None]) -> None:
        weights, mean, square = start, 0.0, 0.0
        for step in range(1, rounds + 1):
            gradients = 2 * (np.tensordot(weights, inputs, 1) - targets) * inputs
            norms = np.stack([np.abs(gradients[:2]).sum(0), np.abs(gradients[2])])
            bounds = np.median(norms, axis=2, keepdims=True)
            sums = (gradients * np.minimum(1, bounds / norms)[[0, 0, 1]]).sum(2)
            noisy = sums + generator.laplace(size=sums.shape) * bounds[[0, 0, 1], :, 0] * 2 / epsilon
            masks = generator.integers(2**64, size=(2, *noisy.shape), dtype=np.uint64)
            last = np.rint(noisy * 1e10).astype(np.int64).view(np.uint64) - masks[0] - masks[1]
            gradient = (masks.sum(axis=(0, 2)) + last.sum(1)).view(np.int64) / 1e10 / PAPER_RECORDS
            on_round(gradient)
            mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
            weights = weights - 0.001 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)

    return federated(train, rounds)
