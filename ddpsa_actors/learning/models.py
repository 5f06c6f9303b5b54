"""The built-in models, and the user's own."""

import math
from itertools import pairwise

import torch
from torch import nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.source_records import require_memory
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import load_reference

# The strided convolutions need this many pixels a side.
_LARGE_IMAGE = 20
_BYTES_PER_PARAMETER = 100


def build_model(scenario: Scenario, dataset: Dataset) -> nn.Module:
    """A model whose starting weights depend on the scenario's seed alone."""
    with torch.random.fork_rng(devices=[]):
        factory = scenario.model.factory and load_reference(scenario.model.factory, "model.factory")
        torch.default_generator.manual_seed(Streams(scenario.seed).integer("model"))
        if not factory:
            with torch.device("meta"):
                count = sum(parameter.numel() for parameter in _built_in(scenario, dataset).parameters())
            require_memory(
                f"A model of {count:,} parameters", _BYTES_PER_PARAMETER * count, scenario.training.memory_gb
            )
            return _built_in(scenario, dataset)
        try:
            model = factory()
        except Exception as error:
            raise InputError(f"model.factory: {scenario.model.factory} failed with {describe(error)}") from error
    if not isinstance(model, nn.Module):
        raise InputError(f"model.factory must return a torch.nn.Module, not {type(model).__name__}.")
    return model


def input_shape(kind: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape in which a built-in model takes one record."""
    if kind != "cnn":
        return (math.prod(shape),)
    if len(shape) not in (2, 3):
        raise InputError(
            f'model.kind = "cnn" needs images, [height, width] or [channels, height, width], not {list(shape)}.'
        )
    return shape if len(shape) == 3 else (1, *shape)


def _built_in(scenario: Scenario, dataset: Dataset) -> nn.Module:
    kind = scenario.model.kind
    shape = input_shape(kind, dataset.train.x.shape[1:])
    outputs = math.prod(dataset.train.y.shape[1:])
    if scenario.data.task == "classification":
        if outputs != 1:
            raise InputError(f"The built-in models take one label per record, but y has {outputs}.")
        outputs = len(dataset.classes)
        if outputs < 2:
            raise InputError(f"Classification needs two classes or more, but every label is {dataset.classes[0]!r}.")
    if kind == "linear":
        return nn.Linear(shape[0], outputs)
    return _cnn(shape, outputs) if kind == "cnn" else _mlp([shape[0], *scenario.model.hidden, outputs])


def _mlp(widths: list[int]) -> nn.Module:
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def _cnn(shape: tuple[int, ...], outputs: int) -> nn.Module:
    """On 28 x 28 images, the 26,010-parameter tanh network that is usual in private training."""
    if min(shape[1:]) >= _LARGE_IMAGE:
        stages = [(nn.Conv2d(shape[0], 16, 8, 2, 2), nn.MaxPool2d(2, 1)), (nn.Conv2d(16, 32, 4, 2), nn.MaxPool2d(2, 1))]
    else:
        widths = pairwise((shape[0], 16, 32))
        stages = [(nn.Conv2d(*pair, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)) for pair in widths]
    # Tanh is increasing, so pooling first gives the same function on fewer values.
    body = nn.Sequential(*(layer for stage in stages for layer in (*stage, nn.Tanh())), nn.Flatten())
    width = body(torch.zeros(1, *shape)).shape[1]
    model = nn.Sequential(*body, nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, outputs))
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
