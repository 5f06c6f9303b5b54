"""DP-FedAvg's local training and clipping, by this project and by a plain torch loop."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from benchmarks.contender import Work, repeating
from benchmarks.workloads import task_named
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.scenario.loading import load_scenario
from ddpsa_actors.simulation.preparation import prepare_learning
from ddpsa_actors.simulation.simulation import Simulation

_CLIENTS, _STEPS, _RATE = 50, 5, 0.1


def _task(kind: str) -> tuple[nn.Module, Tensor, Tensor, np.ndarray]:
    model, x, y = task_named(kind)
    owners = np.repeat(np.arange(_CLIENTS), np.random.default_rng(0).integers(8, 13, _CLIENTS))
    return model, x[: len(owners)], y[: len(owners)], owners


def ours(kind: str) -> Work:
    model, x, y, owners = _task(kind)
    settings = {
        "data": {"task": "classification", "split": [1, 0, 0], "partition": "column"},
        "training": {"local_steps": _STEPS, "local_learning_rate": _RATE},
        "clipping": {"method": "static"},
        "privacy": {"mechanism": "gaussian", "noise_multiplier": 1.0, "delta": 1e-5, "unit": "client"},
    }
    scenario = load_scenario(settings)
    simulation = Simulation(scenario, prepare_learning(scenario, Supplied(model, data=(x, y, owners))))
    learner, setup = simulation.learning.learner, simulation.setup
    batches = [Batch(each, 1, setup.first_weights, np.ones(1)) for each in learner.computed_together(range(_CLIENTS))]
    return repeating(lambda: sum(learner.clipped(batch, setup.plan.clipper).sums.sum(axis=0) for batch in batches))


def plain_loop(kind: str) -> Work:
    model, x, y, owners = _task(kind)
    clients = [(x[owners == client], y[owners == client]) for client in range(_CLIENTS)]
    start, optimizer = parameters_to_vector(model.parameters()).detach(), torch.optim.SGD(model.parameters(), _RATE)

    def step() -> np.ndarray:
        total = torch.zeros_like(start)
        for inputs, labels in clients:
            vector_to_parameters(start.clone(), model.parameters())
            for _ in range(_STEPS):
                optimizer.zero_grad()
                functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
            update = start - parameters_to_vector(model.parameters()).detach()
            total.add_(update, alpha=min(1, 1 / float(update.norm())))
        return total.numpy()

    return repeating(step)
