"""DP-FedAvg in pfl-research, with its own algorithm and its own central Gaussian mechanism. It shares no secrets."""

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.federated_dataset import FederatedDataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from benchmarks.contender import Work
from benchmarks.workloads import FEDAVG_BOUND, FEDAVG_RATE, averaged, image_clients


def in_the_clear(clients: int, images: int, steps: int, rounds: int) -> Work:
    def train(multiplier, rounds, on_round):
        model, users = image_clients(clients, images)
        model.loss = lambda x, y: functional.cross_entropy(model(x), y)
        model.metrics = lambda x, y: {}

        class Watches(TrainingProcessCallback):
            def after_central_iteration(self, aggregate_metrics, trained, *, central_iteration):
                on_round(lambda: parameters_to_vector(model.parameters()).detach().numpy().copy())
                return False, Metrics()

        data = FederatedDataset.from_slices(users, get_user_sampler("minimize_reuse", range(clients)))
        noise = CentrallyAppliedPrivacyMechanism(GaussianMechanism(FEDAVG_BOUND, multiplier or 1e-9))
        FederatedAveraging().run(
            NNAlgorithmParams(rounds, 10**9, train_cohort_size=clients, val_cohort_size=None),
            SimulatedBackend(data, data, postprocessors=[noise]),
            PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), 1.0)),
            NNTrainHyperParams(local_num_epochs=steps, local_learning_rate=FEDAVG_RATE, local_batch_size=None),
            NNEvalHyperParams(local_batch_size=None),
            callbacks=[Watches()],
            send_metrics_to_platform=False,
        )

    return averaged(train, rounds)
