"""The models and records that every contender gets. Imports no contender."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.contender import Work

IMAGES = 600
PAPER_RECORDS = 6000
PAPER_EPSILON = 0.1
FEDAVG_BOUND, FEDAVG_RATE = 0.1, 0.1


def image_task(kind: str) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    labels = torch.randint(10, (IMAGES,))
    if kind == "mlp":
        return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10)), torch.rand(IMAGES, 784), labels
    model = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, 2), nn.MaxPool2d(2, 1), nn.Tanh()),
        *(nn.Conv2d(16, 32, 4, 2), nn.MaxPool2d(2, 1), nn.Tanh()),
        *(nn.Flatten(), nn.Linear(512, 32), nn.Tanh(), nn.Linear(32, 10)),
    )
    # The default memory format: with channels last, Opacus 1.6 gets the second convolution's gradients wrong.
    return model, torch.rand(IMAGES, 1, 28, 28), labels


class CharacterModel(nn.Module):
    """LEAF's model for Shakespeare: the next character from the last 80, by two stacked LSTMs."""

    def __init__(self, lstm: Callable[..., nn.Module], width: int) -> None:
        super().__init__()
        self.characters, self.lstm = nn.Embedding(80, 8), lstm(8, width, num_layers=2, batch_first=True)
        self.head = nn.Linear(width, 80)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.characters(x))[0][:, -1])


def text_task(width: int, lstm: Callable[..., nn.Module] = nn.LSTM) -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    x, y, stock = torch.randint(80, (64, 80)), torch.randint(80, (64,)), CharacterModel(nn.LSTM, width)
    model = CharacterModel(lstm, width)
    for name, each in model.named_parameters():
        each.detach().copy_(stock.get_parameter(name))
    return model, x, y


class OwnClass(nn.Sequential):
    """The same layers in a user's class, which runs under vmap where a stock sequence takes the whole batch."""


def task_named(kind: str) -> tuple[nn.Module, Tensor, Tensor]:
    if kind.startswith("own "):
        model, x, y = image_task(kind.removeprefix("own "))
        return OwnClass(*model), x, y
    return text_task(int(kind.removeprefix("lstm-"))) if kind.startswith("lstm") else image_task(kind)


def paper_task() -> tuple[nn.Module, Tensor, Tensor]:
    torch.manual_seed(0)
    x = torch.rand(PAPER_RECORDS, 2)
    return nn.Linear(2, 1), x, x.sum(1, keepdim=True) + 1


def federated(train: Callable[[float, int, Callable[[Any], None]], None], rounds: int) -> Work:
    """`train(epsilon, rounds, on_round)` calls `on_round` with each round's averaged gradient.

    Simulators draw different noise, so their gradients are compared at an epsilon that leaves next to none.
    """
    gradients: list[Any] = []
    train(1e12, 5, gradients.append)

    def timed() -> float:
        ends: list[float] = []
        train(PAPER_EPSILON, rounds + 1, lambda gradient: ends.append(time.perf_counter()))
        return (ends[-1] - ends[0]) / rounds  # The mean, so that pauses count; start-up does not.

    return Work(timed, np.array(gradients))


def image_clients(clients: int, images: int) -> tuple[nn.Module, list[tuple[Tensor, Tensor]]]:
    model = image_task("cnn")[0]
    return model, [(torch.rand(images, 1, 28, 28), torch.randint(10, (images,))) for _ in range(clients)]


def averaged(train: Callable[[float, int, Callable[[Any], None]], None], rounds: int) -> Work:
    """`train(noise_multiplier, rounds, on_round)` calls `on_round` with a function that gives the weights."""
    weights: list[Any] = []
    train(0.0, 3, lambda now: weights.append(now()))

    def timed() -> float:
        ends: list[float] = []
        train(1.0, rounds + 1, lambda now: ends.append(time.perf_counter()))
        return (ends[-1] - ends[0]) / rounds

    return Work(timed, np.diff(weights, axis=0))
