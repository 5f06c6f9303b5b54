"""The models and records that every contender gets. Needs torch alone."""

import torch
from torch import Tensor, nn

RECORDS = 600


def image_task(kind: str) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    labels = torch.randint(10, (RECORDS,))
    if kind == "mlp":
        return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), torch.rand(RECORDS, 784), labels
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 2), nn.MaxPool2d(2, 1), nn.Tanh()),
        *(nn.Conv2d(16, 32, 4, 2), nn.MaxPool2d(2, 1), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )
    # The default memory format: with channels last, Opacus 1.6 gives other gradients than a one-record loop.
    return model, torch.rand(RECORDS, 1, 28, 28), labels
