"""The paper's task through the public API: three servers, additive shares, and the default diagnostics."""

from collections.abc import Callable
from typing import Any

import torch

import ddpsa_actors
from benchmarks.contender import Work
from benchmarks.workloads import (
    FEDAVG_BOUND,
    FEDAVG_RATE,
    PAPER_RECORDS,
    averaged,
    federated,
    image_clients,
    paper_task,
)
from ddpsa_actors.testing import Outcome


class _Gradients(ddpsa_actors.Observer):
    def __init__(self, on_round: Callable[[Any], None]) -> None:
        self._on_round = on_round

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Outcome):
            self._on_round(event.released / PAPER_RECORDS)


def secret_shared(clients: int, rounds: int, gradients: str) -> Work:
    model, x, y = paper_task()
    if gradients == "autograd":
        model = torch.nn.Sequential(model)  # Only a bare linear layer is taken in closed form.
    owners = torch.arange(PAPER_RECORDS) * clients // PAPER_RECORDS

    def train(epsilon: float, rounds: int, on_round: Callable[[Any], None]) -> None:
        scenario = {
            "data": {"split": [1, 0, 0], "partition": "column"},
            "federation": {"servers": 3},
            "training": {"rounds": rounds},
            "clipping": {"method": "median", "per": "tensor"},
            "privacy": {"epsilon_per_round": epsilon},
            "sharing": {"scheme": "additive"},
        }
        ddpsa_actors.run(scenario, model=model, data=(x, y, owners), observers=[_Gradients(on_round)])

    return federated(train, rounds)


def fedavg(clients: int, images: int, steps: int, rounds: int, covers: str) -> Work:
    def train(multiplier: float, rounds: int, on_round: Callable[[Any], None]) -> None:
        class Watches(ddpsa_actors.Observer):
            def measured(self, actor: str, event: object) -> None:
                if isinstance(event, Outcome):
                    on_round(event.weights.copy)

        model, data = image_clients(clients, images)
        training = {"optimizer": "sgd", "learning_rate": 1.0, "local_steps": steps, "local_learning_rate": FEDAVG_RATE}
        privacy = {"mechanism": "gaussian", "noise_multiplier": multiplier, "delta": 1e-5, "noise": "central"}
        scenario = {
            "data": {"task": "classification", "split": [1, 0, 0]},
            "training": training | {"rounds": rounds},
            "clipping": {"method": "static", "bound": FEDAVG_BOUND, "norm": "l2"},
            "privacy": (privacy if multiplier else {"mechanism": "none"}) | {"unit": "client", "covers": covers},
            "sharing": {"scheme": "seeded"},
        }
        ddpsa_actors.run(scenario, model=model, data=data, seed=0, observers=[Watches()])

    return averaged(train, rounds)
