"""Tuned layers and other parameters in a single pass per record, for a model with random layers.

Two passes would draw two masks for one record. Here the tuned layers stay compact, and only the others are written out.
"""

import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ddpsa_actors.learning.gradients.general import Parameters, as_function_of
from ddpsa_actors.learning.gradients.hooked_pass import HookedLayer, hooked_pass, standing_in
from ddpsa_actors.learning.gradients.tunable import LayerWithRule
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.losses import Loss


class Gradients(NamedTuple):
    losses: Tensor
    hooked: list[HookedLayer]
    materialised: dict[str, Tensor]


def vectorised(
    model: nn.Module,
    loss: Loss,
    layers: list[LayerWithRule],
    shapes: list[torch.Size],
    others: Parameters,
    x: Inputs,
    y: Tensor,
) -> Gradients:
    """`shapes` are those of one record's outputs at each layer. The gradient of a zero added there is the backprop."""
    call = as_function_of(model, others)
    numbers = {layer.module: number for number, layer in enumerate(layers)}

    def one_loss(
        parameters: dict[str, Tensor], zeros: list[Tensor], record: Inputs, target: Tensor
    ) -> tuple[Tensor, Any]:
        seen = {}

        def forward(layer: LayerWithRule, inputs: Tensor) -> Tensor:
            seen[numbers[layer.module]] = inputs = layer.for_each_record(inputs, 1)
            return type(layer.module).forward(layer.module, inputs) + zeros[numbers[layer.module]]

        with standing_in(layers, forward):
            value = loss(call(parameters, record[None]), target[None])[0]
        return value, (value, seen)

    zeros = [layer.parameters()[0].new_zeros(shape) for layer, shape in zip(layers, shapes, strict=True)]
    each_record = torch.vmap(
        torch.func.grad(one_loss, (0, 1), has_aux=True), (None, None, 0, 0), randomness="different"
    )
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        (gradients, backprops), (losses, inputs) = each_record(
            {name: each.detach() for name, each in others.items()}, zeros, x, y
        )
    return Gradients(
        losses, [HookedLayer(layer, inputs[at][:, 0], backprops[at]) for at, layer in enumerate(layers)], gradients
    )


def looped(
    model: nn.Module, loss: Loss, layers: list[LayerWithRule], others: Parameters, x: Inputs, y: Tensor
) -> Gradients | None:
    """None if the records do not all use the layers alike."""
    rows = (slice(row, row + 1) for row in range(len(x)))
    passes = [hooked_pass(model, loss, layers, x[row].clone(), y[row], others=list(others.values())) for row in rows]
    shapes = {tuple(each.inputs.shape for each in one.hooked) for one in passes}
    if len(shapes) > 1 or len(passes[0].hooked) < len(layers):
        return None
    hooked = [
        HookedLayer(own[0].layer, torch.cat([each.inputs for each in own]), torch.cat([each.backprops for each in own]))
        for own in zip(*(one.hooked for one in passes), strict=True)
    ]
    by_parameter = zip(others.items(), *(one.of_others for one in passes), strict=True)
    gradients = {
        name: torch.stack([torch.zeros_like(parameter) if each is None else each.to_dense() for each in found])
        for (name, parameter), *found in by_parameter
    }
    return Gradients(torch.cat([one.losses for one in passes]), hooked, gradients)
