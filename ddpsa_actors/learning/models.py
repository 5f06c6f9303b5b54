"""The built-in models."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn

from ddpsa_actors.errors import InputError

Shape = tuple[int, ...]

# The strided convolutions need this many pixels a side.
_LARGE_IMAGE = 20
_COLOUR_CHANNELS = 1, 3, 4


class Architecture(ABC):
    def input_shape(self, shape: Shape) -> Shape:
        """Returns the shape in which it takes a record of that shape."""
        return (math.prod(shape),)

    @abstractmethod
    def build(self, shape: Shape, outputs: int) -> nn.Module: ...


class Linear(Architecture):
    def build(self, shape: Shape, outputs: int) -> nn.Module:
        return nn.Linear(shape[0], outputs)


@dataclass(frozen=True)
class Mlp(Architecture):
    hidden: list[int]

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        widths = pairwise([shape[0], *self.hidden, outputs])
        layers = [layer for pair in widths for layer in (nn.Linear(*pair), nn.ReLU())]
        return nn.Sequential(*layers[:-1])


class ChannelsFirst(nn.Module):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images.movedim(-1, 1)


class Cnn(Architecture):
    """On 28 x 28 images, this is the 26,010-parameter tanh network that is usual in private training."""

    def input_shape(self, shape: Shape) -> Shape:
        if len(shape) not in (2, 3):
            raise InputError(
                f'model.kind = "cnn" needs images, [height, width] with any channels first or last, not {list(shape)}.'
            )
        return shape if len(shape) == 3 else (1, *shape)

    def build(self, shape: Shape, outputs: int) -> nn.Module:
        if shape[2] in _COLOUR_CHANNELS and min(shape[:2]) > max(_COLOUR_CHANNELS):
            return nn.Sequential(ChannelsFirst(), *self._of_channels_first((shape[2], *shape[:2]), outputs))
        return self._of_channels_first(shape, outputs)

    def _of_channels_first(self, shape: Shape, outputs: int) -> nn.Sequential:
        if min(shape[1:]) >= _LARGE_IMAGE:
            stages = [
                (nn.Conv2d(shape[0], 16, 8, 2, 2), nn.MaxPool2d(2, 1)),
                (nn.Conv2d(16, 32, 4, 2), nn.MaxPool2d(2, 1)),
            ]
        else:
            widths = pairwise((shape[0], 16, 32))
            stages = [(nn.Conv2d(*pair, 3, padding=1), nn.MaxPool2d(2, ceil_mode=True)) for pair in widths]
        # Tanh is increasing, so pooling first gives the same function on fewer values.
        body = nn.Sequential(*(layer for stage in stages for layer in (*stage, nn.Tanh())), nn.Flatten())
        width = body(torch.zeros(1, *shape)).shape[1]
        model = nn.Sequential(*body, nn.Linear(width, 32), nn.Tanh(), nn.Linear(32, outputs))
        return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
