"""One forward and one backward pass for a whole batch, with a hook at each layer that has a per-sample rule.

A hooked layer computes with detached parameters. So if autograd still finds a gradient for one of them, the model used
it somewhere else too, and the pass leaves that layer to the general path.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ddpsa_actors.learning.gradients.compact_forms import CompactForm
from ddpsa_actors.learning.gradients.layers import LayerWithRule
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.losses import Loss


class HookedLayer(NamedTuple):
    """This is what went into a layer and what came back to it, with one row per record."""

    layer: LayerWithRule
    inputs: Tensor
    backprops: Tensor

    def forms(self, dtype: torch.dtype) -> dict[str, CompactForm]:
        """Returns the per-record gradients of its trainable parameters, by their names in the model."""
        module, rule, names, _ = self.layer
        inputs = self.inputs.to(dtype) if self.inputs.is_floating_point() else self.inputs
        return rule.forms(module, names, inputs, self.backprops.to(dtype))


class _Call(NamedTuple):
    inputs: Tensor
    version: int
    """The version of the inputs, which a later write in place would raise."""
    edge: GradientEdge
    """Where the gradient of the outputs arrives."""

    def has_row_per_record(self, layer: LayerWithRule, records: int) -> bool:
        return layer.rule.is_batched(layer.module, self.inputs) and len(self.inputs) == records

    def fits(self, backprops: Tensor) -> bool:
        """Says whether the inputs are still those that the layer computed with."""
        was_cast = self.inputs.is_floating_point() and self.inputs.dtype != backprops.dtype
        return self.inputs._version == self.version and not was_cast


class Pass(NamedTuple):
    losses: Tensor
    hooked: list[HookedLayer]
    """The layers that it proved to be used once, on one row per record."""
    of_others: Sequence[Tensor | None] = ()
    """The whole batch's gradients of further parameters."""
    layers_called: int = 0


def hooked_pass(
    model: nn.Module,
    loss: Loss,
    layers: list[LayerWithRule],
    x: Inputs,
    y: Tensor,
    weights: Tensor | None = None,
    others: Sequence[Tensor] = (),
) -> Pass:
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)

    def forward(layer: LayerWithRule, *arguments: Any, **keywords: Any) -> Any:
        answer, inputs, tap = layer.rule.call(layer, len(y), None, *arguments, **keywords)
        if torch.is_grad_enabled():
            calls[layer.module].append(_Call(inputs.detach(), inputs._version, get_gradient_edge(tap)))
        return answer

    with standing_in(layers, forward):
        losses = loss(model(x), y)
        used_once = [layer for layer in layers if len(calls[layer.module]) == 1]
        called = sum(bool(calls[layer.module]) for layer in layers)
        if not used_once or not losses.requires_grad:
            return Pass(losses.detach(), [], layers_called=called)
        total = (losses if weights is None else losses * weights).sum()
        found = _backprops(total, used_once, [*(calls[layer.module][0].edge for layer in used_once), *others])
    hooked = []
    for layer, backprops in zip(used_once, found, strict=False):
        call, *repeats = calls[layer.module]  # Activation checkpointing calls a layer again on the way back.
        if backprops is not None and not repeats and call.fits(backprops) and call.has_row_per_record(layer, len(x)):
            hooked.append(HookedLayer(layer, call.inputs, backprops))
    return Pass(losses.detach(), hooked, found[len(used_once) :], called)


def _backprops(total: Tensor, layers: list[LayerWithRule], edges: list[GradientEdge | Tensor]) -> list[Tensor | None]:
    """Returns the gradient at each layer's outputs.

    None if it has none, or if its parameters were used elsewhere too.
    """
    parameters = [(number, each) for number, layer in enumerate(layers) for each in layer.parameters()]
    wanted: list[Any] = [*edges, *(each for _, each in parameters)]
    found = torch.autograd.grad(total, wanted, allow_unused=True)
    at_outputs, strays = found[: len(edges)], found[len(edges) :]
    used_elsewhere = {number for (number, _), stray in zip(parameters, strays, strict=True) if stray is not None}
    return [None if number in used_elsewhere else each for number, each in enumerate(at_outputs)]


@contextmanager
def standing_in(layers: list[LayerWithRule], forward: Callable[..., Any]) -> Iterator[None]:
    """Inside it, a call of one of the layers goes to `forward`, with the layer before its arguments."""
    for layer in layers:
        vars(layer.module)["forward"] = partial(forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer.module)["forward"]
