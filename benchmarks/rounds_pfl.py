"""The paper's task in pfl-research, which shares no secrets and sends no messages.

pfl has no per-record clipping, so the algorithm does it. It skips pfl's per-user metrics and weighting,
and clips and draws noise with NumPy, which is faster here than torch and pfl's Laplace mechanism.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm.base import FederatedAlgorithm
from pfl.common_types import Population
from pfl.context import CentralContext
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import AlgorithmHyperParams, ModelHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.stats import MappedVectorStatistics
from torch import Tensor, nn

from benchmarks.contender import Work
from benchmarks.workloads import PAPER_RECORDS, federated, paper_task

Tensors = dict[str, Tensor]
RecordGradients = Callable[[Tensors, Tensor, Tensor], Tensors]


def _by_torch_func(model: nn.Module) -> RecordGradients:
    def loss(parameters: Tensors, record: Tensor, target: Tensor) -> Tensor:
        return (torch.func.functional_call(model, parameters, (record,)) - target).square().mean()

    return torch.vmap(torch.func.grad(loss), (None, 0, 0))


def _by_hand(parameters: Tensors, x: Tensor, y: Tensor) -> Tensors:
    backprops = 2 * (nn.functional.linear(x, parameters["weight"], parameters["bias"]) - y)
    return {"weight": backprops * x, "bias": backprops}


class _MedianClipping(FederatedAlgorithm):
    def __init__(
        self, gradients: RecordGradients, clients: int, epsilon: float, rounds: int, on_round: Callable[[Any], None]
    ) -> None:
        super().__init__()
        self._gradients, self._clients, self._epsilon = gradients, clients, epsilon
        self._rounds, self._on_round = rounds, on_round
        self._noise = np.random.default_rng(0)

    def get_next_central_contexts(self, model: Any, iteration: int, *parameters: Any) -> Any:
        context = CentralContext(iteration, False, self._clients, Population.TRAIN, *parameters)
        return (context,) if iteration < self._rounds else None, model, Metrics()

    @torch.no_grad()
    def simulate_one_user(self, model: Any, user_dataset: Any, central_context: Any) -> Any:
        parameters, update = model.variable_map, {}
        for name, gradients in self._gradients(parameters, *user_dataset.raw_data).items():
            rows = gradients.numpy().reshape(len(gradients), -1)
            norms = np.abs(rows) @ np.ones(rows.shape[1], rows.dtype)
            ordered = np.sort(norms)
            bound = (ordered[len(rows) // 2] + ordered[(len(rows) - 1) // 2]) / 2
            noise = self._noise.laplace(0, bound * len(parameters) / self._epsilon, rows.shape[1])
            noisy = np.minimum(1, bound / norms) @ rows + noise.astype(rows.dtype)
            update[name] = torch.from_numpy(noisy.reshape(gradients.shape[1:]))
        return MappedVectorStatistics(update), Metrics()

    def process_aggregated_statistics(self, central_context: Any, metrics: Any, model: Any, statistics: Any) -> Any:
        descent = statistics.apply_elementwise(lambda total: total / -PAPER_RECORDS)
        stepped = model.apply_model_update(descent)
        self._on_round(-np.concatenate([each.numpy().ravel() for _, each in descent.items()]))
        return stepped


def in_the_clear(clients: int, rounds: int, gradients: str) -> Work:
    def train(epsilon: float, rounds: int, on_round: Callable[[Any], None]) -> None:
        model, x, y = paper_task()
        model.loss = model.metrics = None  # PyTorchModel asks for them; this algorithm calls neither.
        users = list(zip(x.chunk(clients), y.chunk(clients), strict=True))
        data = FederatedDataset.from_slices(users, get_user_sampler("minimize_reuse", range(clients)))
        compute = _by_hand if gradients == "hand" else _by_torch_func(model)
        _MedianClipping(compute, clients, epsilon, rounds, on_round).run(
            AlgorithmHyperParams(),
            SimulatedBackend(data, data),
            PyTorchModel(model, torch.optim.SGD, torch.optim.Adam(model.parameters(), 0.001)),
            ModelHyperParams(),
            send_metrics_to_platform=False,
        )

    return federated(train, rounds)
