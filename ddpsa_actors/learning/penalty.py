"""A term of the loss on the parameters alone. It reads no record, so it needs neither clipping nor noise."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.adapting import as_given
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.torch_settings import TorchSettings

PenaltyTerm = Callable[[nn.Module], Tensor]


class Penalty:
    def __init__(self, term: PenaltyTerm, model: nn.Module, state: TorchSettings) -> None:
        self._term, self._state = term, state
        self._model = as_given(model)
        self._layout = Layout(self._model)
        self(self._layout.weights())  # So that a mistake shows before round 1.

    def __call__(self, weights: Floats) -> Floats:
        """Its gradient."""
        with self._state.scoped():
            self._layout.load(weights)
            try:
                found = torch.autograd.grad(
                    self._term(self._model), list(self._layout.parameters.values()), allow_unused=True
                )
            except Exception as error:
                raise InputError(
                    f"penalty must turn the model that it gets into one number, by torch: {describe(error)}"
                ) from error
            if all(each is None for each in found):
                raise InputError("penalty does not depend on the trainable parameters of the model that it gets.")
            gradient = np.zeros_like(weights)
            for span, each in zip(self._layout.spans.values(), found, strict=True):
                gradient[span] = 0 if each is None else each.to_dense().to("cpu", self._layout.dtype).flatten().numpy()
            return gradient
