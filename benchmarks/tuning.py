"""Tunes DP-FTRL and its rivals alike, by one random search each on a NumPy model of the task.

`python -m benchmarks.tuning` prints the settings that the sweep `dp-ftrl-tuned-rivals` holds. The model is twenty
times as fast as a run, takes its noise multiplier from the simulator's own accountant, and never sees the test set.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import toeplitz
from scipy.special import softmax

from ddpsa_actors.arrays import Floats
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.simulation.assembly.data import dataset_for
from ddpsa_actors.simulation.assembly.privacy import guarantee_for

CLIENTS, UPLOADS, CLASSES = 6000, 12_000, 10
TRIALS, FINALISTS = 150, 8
FIRST_SEED, FINAL_SEEDS = 101, (102, 103, 104)


class Rival(NamedTuple):
    noise: str
    bands: tuple[int, ...] = (1,)
    is_amplified: bool = False


RIVALS = {
    "correlated": Rival("servers", bands=(8, 16, 32, 48, 64)),
    "independent": Rival("servers"),
    "central-independent": Rival("central"),
    "central-amplified": Rival("central", is_amplified=True),
}


def drawn_settings(rival: Rival, generator: np.random.Generator) -> dict[str, Any]:
    cohort = int(generator.choice([50, 100, 200, 300, 500, 1000]))
    rounds, momentum, bound = UPLOADS // cohort, generator.choice([0, 0.5, 0.9]), generator.choice([0.5, 1, 2])
    travel = math.exp(generator.uniform(math.log(8), math.log(500)))  # How far all the steps could lead.
    sampled = {"federation.cohorts": "random", "federation.client_rate": cohort / CLIENTS, "federation.min_clients": 0}
    return (sampled if rival.is_amplified else {"federation.clients_per_round": cohort}) | {
        "training.rounds": rounds,
        "training.learning_rate": float(f"{travel * (1 - momentum) / (rounds * bound):.2g}"),
        "training.momentum": float(momentum),
        "training.schedule": str(generator.choice(["constant", "linear"])),
        "clipping.bound": float(bound),
        "privacy.noise": rival.noise,
        "privacy.bands": min(rounds, int(generator.choice(rival.bands))),
    }


class Task:
    """This is `dp-ftrl` with a tenth of the training set held out for validation."""

    def __init__(self) -> None:
        dataset = dataset_for(load_scenario("dp-ftrl", {"data.split": [0.9, 0.1, 0], "seed": FIRST_SEED}))
        self._x = _with_ones(dataset.train.x).reshape(CLIENTS, len(dataset.train.y) // CLIENTS, -1)
        self._y = np.eye(CLASSES, dtype=np.float32)[dataset.train.y].reshape(CLIENTS, -1, CLASSES)
        self._grams = self._x @ self._x.mT
        self._validation = _with_ones(dataset.validation.x), dataset.validation.y

    def accuracy(self, settings: dict[str, Any], seed: int) -> float:
        scenario, generator = load_scenario("dp-ftrl", settings), np.random.default_rng(seed)
        training, bound, guarantee = scenario.training, scenario.clipping.bound, guarantee_for(scenario, CLIENTS)
        assert guarantee.release is not None
        cohort = round(guarantee.cohorts.expected_size)
        scale = bound * guarantee.release.noise_per_sensitivity * math.sqrt(guarantee.placement.draws_in_sum(cohort))
        weights, velocity = np.zeros((2, self._x.shape[2], CLASSES), np.float32)
        for number, noise in enumerate(_noise(training.rounds, scenario.privacy.bands, weights.size, generator)):
            clients = np.arange(number * cohort, (number + 1) * cohort) % CLIENTS
            if guarantee.client_sampling_amplifies:
                clients = np.flatnonzero(generator.random(CLIENTS) < cohort / CLIENTS)
            total = self._clipped_sum(weights, clients, bound) + scale * noise.reshape(weights.shape)
            velocity = training.momentum * velocity + total / cohort
            decay = 1 - number / training.rounds if settings["training.schedule"] == "linear" else 1
            weights -= training.learning_rate * decay * velocity
        x, y = self._validation
        return float(np.mean((x @ weights).argmax(axis=1) == y))

    def _clipped_sum(self, weights: Floats, clients: Any, bound: float) -> Floats:
        x, y = self._x[clients].reshape(-1, len(weights)), self._y[clients]
        errors = (softmax(x @ weights, axis=1).reshape(y.shape) - y) / y.shape[1]
        norms = np.sqrt((errors * (self._grams[clients] @ errors)).sum(axis=(1, 2)))
        return x.T @ (errors * (bound / np.maximum(norms, bound))[:, None, None]).reshape(-1, CLASSES)


def _with_ones(x: Floats) -> Floats:
    return np.column_stack([x.reshape(len(x), -1), np.ones(len(x))]).astype(np.float32)


def _noise(rounds: int, bands: int, length: int, generator: np.random.Generator) -> Floats:
    column = np.zeros(rounds, np.float32)
    column[:bands] = np.cumprod([1, *((lag - 1.5) / lag for lag in range(1, bands))])
    return np.tril(toeplitz(column)) @ generator.standard_normal((rounds, length), np.float32)


def tuned(task: Task, rival: Rival) -> tuple[float, dict[str, Any]]:
    """Returns the best mean validation accuracy among the finalists, and its settings."""
    generator = np.random.default_rng(0)
    tried = [drawn_settings(rival, generator) for _ in range(TRIALS)]
    finalists = sorted(tried, key=lambda each: task.accuracy(each, FIRST_SEED))[-FINALISTS:]
    means = [float(np.mean([task.accuracy(each, seed) for seed in FINAL_SEEDS])) for each in finalists]
    return max(means), finalists[int(np.argmax(means))]


if __name__ == "__main__":
    model_of_task = Task()
    for name, each in RIVALS.items():
        print(name, *tuned(model_of_task, each), flush=True)
