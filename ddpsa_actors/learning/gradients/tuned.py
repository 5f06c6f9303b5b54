"""One forward and one backward pass for a whole batch, tapped at the tuned layers.

A tapped layer computes with detached parameters. So if autograd still finds a gradient for one of
them, the model used it somewhere else too, and the pass leaves that layer to the general path.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from ddpsa_actors.learning.gradients.compact_forms import CompactForm, Outer
from ddpsa_actors.learning.gradients.layers import Rule, rule_for
from ddpsa_actors.learning.losses import Loss


class TunedLayer(NamedTuple):
    module: nn.Module
    rule: Rule
    names: dict[str, str]
    """From "weight" or "bias", where trainable, to its name in the model."""


class Tapped(NamedTuple):
    layer: TunedLayer
    inputs: Tensor
    backprops: Tensor

    def forms(self, dtype: torch.dtype) -> dict[str, CompactForm]:
        module, rule, names = self.layer
        inputs = self.inputs.to(dtype) if self.inputs.is_floating_point() else self.inputs
        backprops = self.backprops.to(dtype)
        found, weight = {}, None
        if "weight" in names:
            weight = found[names["weight"]] = rule.weight(module, inputs, backprops)
        if "bias" in names and rule.bias:
            found[names["bias"]] = weight.backprops if isinstance(weight, Outer) else rule.bias(backprops)
        return found


class _Call(NamedTuple):
    inputs: Tensor
    version: int
    edge: GradientEdge


def tunable_layers(model: nn.Module) -> list[TunedLayer]:
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    layers = []
    for path, module in model.named_modules():
        trainable = {name: each for name, each in module.named_parameters(recurse=False) if each.requires_grad}
        if trainable and (rule := rule_for(module)) and all(owners[id(each)] == 1 for each in trainable.values()):
            layers.append(TunedLayer(module, rule, {name: f"{path}.{name}".lstrip(".") for name in trainable}))
    return layers


def tapped_pass(
    model: nn.Module, loss: Loss, layers: list[TunedLayer], x: Tensor, y: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, list[Tapped]]:
    """Each record's loss, and the layers that this pass proved to be used once, on one row per record."""
    with _tapping(layers) as calls:
        losses = loss(model(x), y)
        used_once = [(layer, calls[layer.module][0]) for layer in layers if len(calls[layer.module]) == 1]
        if not used_once or not losses.requires_grad:
            return losses.detach(), []
        edges = [call.edge for _, call in used_once]
        parameters = [getattr(layer.module, name) for layer, _ in used_once for name in layer.names]
        total = (losses if weights is None else losses * weights).sum()
        found = torch.autograd.grad(total, [*edges, *parameters], allow_unused=True)
    used_elsewhere = {
        id(each) for each, stray in zip(parameters, found[len(edges) :], strict=True) if stray is not None
    }
    return losses.detach(), [
        Tapped(layer, call.inputs, backprops)
        for (layer, call), backprops in zip(used_once, found, strict=False)
        if backprops is not None
        and len(calls[layer.module]) == 1
        and call.inputs._version == call.version
        and layer.rule.is_batched(layer.module, call.inputs)
        and len(call.inputs) == len(x)
        and (call.inputs.dtype == backprops.dtype or not call.inputs.is_floating_point())
        and not (used_elsewhere and any(id(each) in used_elsewhere for each in layer.module.parameters()))
    ]


@contextmanager
def _tapping(layers: list[TunedLayer]) -> Iterator[dict[nn.Module, list[_Call]]]:
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)

    def forward(layer: TunedLayer, input: Tensor) -> Tensor:  # Named as in torch, for callers who use the keyword.
        outputs = layer.rule.forward(layer.module, input)
        if torch.is_grad_enabled():
            # The outputs need a graph node of their own, one that a later in-place operation cannot bypass.
            if outputs._is_view():
                outputs = outputs.clone()
            if not outputs.requires_grad:
                outputs.add_(outputs.new_zeros((), requires_grad=True))
            calls[layer.module].append(_Call(input.detach(), input._version, get_gradient_edge(outputs)))
        return outputs

    for layer in layers:
        vars(layer.module)["forward"] = partial(forward, layer)
    try:
        yield calls
    finally:
        for layer in layers:
            del vars(layer.module)["forward"]
