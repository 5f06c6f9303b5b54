"""Per-sample gradient rules, which give a layer's gradients from its inputs and its backprops.

A hooked layer computes with detached parameters. So if autograd still finds a gradient for one of them, the model used
it somewhere else too, and the rule does not cover it. Such a parameter gets a copy for each record instead.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map

from ddpsa_actors.learning.gradients.compact_forms import (
    CACHED_VALUES,
    ChannelsLast,
    CompactForm,
    Dense,
    Lookup,
    Outer,
    summed_over_positions,
)
from ddpsa_actors.learning.gradients.recurrent import recurrent_forms, unrolled
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.model import Forward, IsolatedModel
from ddpsa_actors.learning.isolation.vectorised import Vectoriser, folded, unfolded

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
_SHORT_ROW = 16


Note = Callable[[Tensor, Tensor], None]
"""It takes a layer's inputs, and a tensor whose gradient is the layer's backprops. Both have a row for each record."""


class PerSampleRule(NamedTuple):
    """This is the rule of a layer with one input, one output, a weight and perhaps a bias."""

    forward: Callable[[Any, Tensor], Tensor]
    """Torch's own forward, on parameters that autograd does not follow."""
    is_batched: Callable[[Any, Tensor], bool]
    """Whether the layer takes the first axis of these inputs for a batch."""
    weight: Callable[[Any, Tensor, Tensor], CompactForm]
    bias: Callable[[Any, Tensor], CompactForm] | None = None
    takes_positions: bool = True
    """Whether the rule adds up over further axes, as over the frames of a record that is a video."""

    def call(
        self, layer: "LayerWithRule", vectoriser: Vectoriser | None, note: Note, *arguments: Any, **keywords: Any
    ) -> Tensor:
        """Stands in for the layer's `forward`. Without a vectoriser, the inputs have a row for each record."""
        (inputs,), module = (*arguments, *keywords.values()), layer.module

        def tapped(rows: Tensor) -> Tensor:
            outputs = self.forward(module, rows)
            if torch.is_grad_enabled():
                note(rows, outputs := _with_own_node(outputs))
            return outputs

        if vectoriser is None:
            return tapped(inputs)
        if self.is_batched(module, inputs) and len(inputs) == 1:
            return vectoriser.on_all(lambda rows: tapped(rows.squeeze(1)).unsqueeze(1), inputs)
        if self.takes_positions and inputs.ndim:
            return vectoriser.on_all(tapped, inputs)
        return type(module).forward(module, inputs)

    def forms(self, layer: Any, names: dict[str, str], inputs: Tensor, backprops: Tensor) -> dict[str, CompactForm]:
        found: dict[str, CompactForm] = {}
        weight = self.weight(layer, inputs, backprops) if "weight" in names else None
        if weight:
            found[names["weight"]] = weight
        if "bias" in names and self.bias:
            # An outer product's left side is the bias's gradient, whose norms are then taken once.
            found[names["bias"]] = weight.backprops if isinstance(weight, Outer) else self.bias(layer, backprops)
        return found


class RecurrentRule:
    forms = staticmethod(recurrent_forms)

    def call(
        self, layer: "LayerWithRule", vectoriser: Vectoriser | None, note: Note, input: Any, hx: Any = None
    ) -> Any:
        module, like = cast(nn.RNNBase, layer.module), layer.parameters()[0].detach()
        if not (vectoriser and torch.is_grad_enabled() and isinstance(input, Tensor) and input.ndim == 3):
            return type(module).forward(module, input, hx)
        axis, taps = 0 if module.batch_first else 1, []

        def tapped(sequences: Tensor, *first: Tensor) -> Any:
            records, states = len(sequences), tuple(folded(each, 1) for each in first)

            def zeros(batch: int, steps: int, values: int) -> Tensor:
                taps.append(like.new_zeros((), requires_grad=True).expand(records, batch // records * steps, values))
                return taps[0].view(batch, steps, values)

            start = states if len(states) > 1 else next(iter(states), None)
            (outputs, last), multiplied = unrolled(module, zeros, folded(sequences, axis), start)
            note(multiplied.view(records, -1, multiplied.shape[-1]), taps[0])
            last = tree_map(lambda each: unfolded(each, 1, records), last)
            return unfolded(outputs, axis, records), last

        return vectoriser.on_all(tapped, input, *(() if hx is None else tree_leaves(hx)))


def _rule_for(layer: nn.Module) -> PerSampleRule | RecurrentRule | None:
    """Only torch's own layers have a rule, since a subclass, a patch or a computed weight could mean anything."""
    kind, own = type(layer), dict(layer.named_parameters(recurse=False))
    names = getattr(layer, "_flat_weights_names", ("weight", "bias"))
    built_in = {name for name in names if getattr(layer, name, None) is not None}
    reads_whole_batch = getattr(layer, "scale_grad_by_freq", False) or getattr(layer, "max_norm", None) is not None
    if "forward" in vars(layer) or own.keys() != built_in or reads_whole_batch:
        return None
    if kind in (nn.RNN, nn.LSTM, nn.GRU):
        return RecurrentRule()
    is_gpt2s = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
    return _TRANSPOSED_LINEAR if is_gpt2s else _RULES.get(kind)


def _with_own_node(outputs: Tensor) -> Tensor:
    """Returns a node in autograd's graph that a later in-place operation cannot bypass."""
    if outputs._is_view():
        outputs = outputs.clone()
    if not outputs.requires_grad:
        outputs.add_(outputs.new_zeros((), requires_grad=True))
    return outputs


def _detached(layer: Convolution | nn.LayerNorm | nn.GroupNorm) -> tuple[Tensor, Tensor | None]:
    return layer.weight.detach(), None if layer.bias is None else layer.bias.detach()


def _linear_forward(layer: nn.Linear, inputs: Tensor) -> Tensor:
    outputs = functional.linear(inputs, layer.weight.detach())
    # A placeholder for the bias gives the outputs their graph node without a further pass over them.
    return outputs if layer.bias is None else outputs.add_(layer.bias.detach().requires_grad_())


def _linear_weight(layer: nn.Linear, inputs: Tensor, backprops: Tensor) -> CompactForm:
    if inputs.ndim == 2:
        return Outer(Dense(backprops), Dense(inputs))
    return summed_over_positions(backprops, inputs)


def _linear_bias(layer: nn.Module, backprops: Tensor) -> CompactForm:
    return Dense(backprops if backprops.ndim == 2 else backprops.flatten(1, -2).sum(1))


def _convolution_weight(layer: Convolution, inputs: Tensor, backprops: Tensor) -> CompactForm:
    """A convolution is a linear layer on patches: one small matrix product per record and group."""
    records, groups, axes = len(inputs), layer.groups, len(layer.kernel_size)
    if any(padding := layer._reversed_padding_repeated_twice):
        inputs = functional.pad(inputs, padding, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    # With channels last, a patch is copied in long runs.
    channels_last = inputs.unflatten(1, (groups, -1)).movedim(2, -1)
    patches = channels_last.flatten(-2).contiguous().unflatten(-1, (inputs.shape[-1], -1))
    for axis, (size, stride, dilation) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        patches = patches.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    patches = patches.movedim(2 + axes, -1)  # [records, groups, *positions, *kernel, channels]
    backprops = backprops.flatten(2).unflatten(1, (groups, -1))  # [records, groups, filters, positions]

    patch_size = layer.weight[0].numel()
    gradients = inputs.new_empty(*backprops.shape[:3], patch_size)
    step = records if inputs.is_cuda else max(1, CACHED_VALUES // patches[0].numel())
    parts = zip(backprops.split(step), patches.split(step), gradients.split(step), strict=True)
    for some_backprops, some_patches, out in parts:
        torch.matmul(some_backprops, _packed(some_patches).view(len(out), groups, -1, patch_size), out=out)
    return ChannelsLast(gradients.flatten(1), layer.weight.shape)


def _packed(patches: Tensor) -> Tensor:
    """Returns a contiguous copy.

    NumPy moves a short kernel row as one item, twice as fast as torch moves its numbers.
    """
    width, channels = patches.shape[-2:]
    if patches.is_cuda or patches.stride()[-2:] != (channels, 1) or width * channels > _SHORT_ROW:
        return patches.contiguous()
    rows = patches.flatten(-2).numpy()
    return torch.from_numpy(rows.view(f"V{rows.shape[-1] * rows.itemsize}").copy().view(rows.dtype))


def _embedding_weight(layer: nn.Embedding, tokens: Tensor, backprops: Tensor) -> CompactForm:
    tokens = tokens.reshape(len(tokens), -1).long()
    backprops = backprops.reshape(*tokens.shape, layer.embedding_dim)
    if layer.padding_idx is not None:
        backprops = backprops.masked_fill((tokens == layer.padding_idx)[..., None], 0)
    return Lookup.merged(backprops, tokens, layer.num_embeddings)


def _by_channel(layer: nn.Module, values: Tensor) -> CompactForm:
    return Dense(values.reshape(*values.shape[:2], -1).sum(2))


def _by_feature(layer: nn.LayerNorm | nn.RMSNorm, values: Tensor) -> CompactForm:
    return Dense(values.reshape(len(values), -1, layer.weight.numel()).sum(1))


def _has_an_axis_of_records(layer: nn.LayerNorm | nn.RMSNorm, inputs: Tensor) -> bool:
    return inputs.ndim > len(layer.normalized_shape)


LINEAR = PerSampleRule(
    forward=_linear_forward,
    is_batched=lambda layer, inputs: inputs.ndim >= 2,
    weight=_linear_weight,
    bias=_linear_bias,
)
_TRANSPOSED_LINEAR = PerSampleRule(
    forward=lambda layer, inputs: functional.linear(inputs, layer.weight.detach().mT, layer.bias.detach()),
    is_batched=lambda layer, inputs: inputs.ndim >= 2,
    weight=lambda layer, inputs, backprops: summed_over_positions(inputs, backprops),
    bias=_linear_bias,
)
_CONVOLUTION = PerSampleRule(
    forward=lambda layer, inputs: layer._conv_forward(inputs, *_detached(layer)),
    is_batched=lambda layer, inputs: inputs.ndim == len(layer.kernel_size) + 2,
    weight=_convolution_weight,
    bias=_by_channel,
    takes_positions=False,
)
_RULES: dict[type[nn.Module], PerSampleRule] = {
    nn.Linear: LINEAR,
    nn.Conv1d: _CONVOLUTION,
    nn.Conv2d: _CONVOLUTION,
    nn.Conv3d: _CONVOLUTION,
    nn.LayerNorm: PerSampleRule(
        forward=lambda layer, inputs: functional.layer_norm(
            inputs, layer.normalized_shape, *_detached(layer), layer.eps
        ),
        is_batched=_has_an_axis_of_records,
        weight=lambda layer, inputs, backprops: _by_feature(
            layer, backprops * functional.layer_norm(inputs, layer.normalized_shape, eps=layer.eps)
        ),
        bias=_by_feature,
    ),
    nn.RMSNorm: PerSampleRule(
        forward=lambda layer, inputs: functional.rms_norm(
            inputs, layer.normalized_shape, layer.weight.detach(), layer.eps
        ),
        is_batched=_has_an_axis_of_records,
        weight=lambda layer, inputs, backprops: _by_feature(
            layer, backprops * functional.rms_norm(inputs, layer.normalized_shape, eps=layer.eps)
        ),
    ),
    nn.GroupNorm: PerSampleRule(
        forward=lambda layer, inputs: functional.group_norm(inputs, layer.num_groups, *_detached(layer), layer.eps),
        is_batched=lambda layer, inputs: True,
        weight=lambda layer, inputs, backprops: _by_channel(
            layer, backprops * functional.group_norm(inputs, layer.num_groups, eps=layer.eps)
        ),
        bias=_by_channel,
        takes_positions=False,
    ),
    nn.Embedding: PerSampleRule(
        forward=lambda layer, tokens: functional.embedding(tokens, layer.weight.detach()),
        is_batched=lambda layer, tokens: tokens.ndim >= 1,
        weight=_embedding_weight,
    ),
}


class LayerWithRule(NamedTuple):
    module: nn.Module
    rule: PerSampleRule | RecurrentRule
    names: dict[str, str]
    """From each trainable parameter's name in the layer to its name in the model."""

    def parameters(self) -> list[nn.Parameter]:
        return [getattr(self.module, name) for name in self.names]


def layers_with_rules(model: nn.Module) -> list[LayerWithRule]:
    """Returns the layers with a per-sample rule whose trainable parameters no other layer shares."""
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    layers = []
    for path, module in model.named_modules():
        trainable = {name: each for name, each in module.named_parameters(recurse=False) if each.requires_grad}
        is_tied = any(owners[id(each)] > 1 for each in trainable.values())
        if trainable and not is_tied and (rule := _rule_for(module)):
            layers.append(LayerWithRule(module, rule, {name: f"{path}.{name}".lstrip(".") for name in trainable}))
    return layers


class HookedLayer(NamedTuple):
    """This is what went into a layer and what came back to it, with one row per record."""

    layer: LayerWithRule
    inputs: Tensor
    backprops: Tensor


class _Call(NamedTuple):
    inputs: Tensor
    version: int
    """The version of the inputs, which a later write in place would raise."""
    edge: GradientEdge
    """Where the gradient of the outputs arrives."""

    def fits(self, backprops: Tensor) -> bool:
        """Says whether the inputs are still those that the layer computed with."""
        was_cast = self.inputs.is_floating_point() and self.inputs.dtype != backprops.dtype
        return self.inputs._version == self.version and not was_cast


class Pass(NamedTuple):
    """A parameter that is in none of these has no gradient."""

    losses: Tensor
    hooked: list[HookedLayer]
    materialised: dict[str, Tensor]
    """The [records, ...] gradients of parameters that no rule covers."""
    uncovered: list[LayerWithRule]
    """The layers that were used in a way which their rule does not cover. The pass has not got their gradients."""

    def hooked_forms(self, dtype: torch.dtype) -> dict[str, CompactForm]:
        """Returns the per-record gradients of the hooked layers' trainable parameters, by their names in the model."""
        forms: dict[str, CompactForm] = {}
        for layer, inputs, backprops in self.hooked:
            inputs = inputs.to(dtype) if inputs.is_floating_point() else inputs
            forms |= layer.rule.forms(layer.module, layer.names, inputs, backprops.to(dtype))
        return forms


def hooked_pass(
    model: IsolatedModel,
    layers: list[LayerWithRule],
    others: dict[str, nn.Parameter],
    x: Inputs,
    y: Tensor,
    draws: Draws,
    weights: Tensor | None = None,
) -> Pass:
    """`weights` multiply the records' losses. It raises `NeedsLoop` for a model that cannot take them all at once."""
    calls: dict[nn.Module, list[_Call]] = defaultdict(list)

    def note(layer: LayerWithRule, inputs: Tensor, tap: Tensor) -> None:
        if tap.requires_grad:
            calls[layer.module].append(_Call(inputs.detach(), inputs._version, get_gradient_edge(tap)))

    def replacements(vectoriser: Vectoriser | None) -> dict[nn.Module, Forward]:
        return {each.module: partial(each.rule.call, each, vectoriser, partial(note, each)) for each in layers}

    copies: dict[Tensor, Tensor] = {
        each: each.detach().expand(len(y), *each.shape).requires_grad_() for each in others.values()
    }
    with model.all_at_once(x, y, draws, replacements, copies) as (_, losses):
        if not losses.requires_grad:
            return Pass(losses, [], {}, [])
        wanted: list[Any] = [*copies.values()]
        for layer in layers:
            wanted += [*layer.parameters(), *(each.edge for each in calls[layer.module])]
        total = (losses if weights is None else losses * weights).sum()
        gradients = iter(torch.autograd.grad(total, wanted, allow_unused=True))
    materialised = {name: each for name in others if (each := next(gradients)) is not None}
    found = Pass(losses.detach(), [], materialised, [])
    for layer in layers:
        of_parameters = [next(gradients) for _ in layer.names]
        is_used_elsewhere = any(each is not None for each in of_parameters)
        used = [(call, each) for call in calls[layer.module] if (each := next(gradients)) is not None]
        is_repeated = len(used) > 1 and not isinstance(layer.module, nn.RNNBase)
        if is_used_elsewhere or is_repeated or not all(call.fits(each) for call, each in used):
            found.uncovered.append(layer)
        elif len(used) > 1:  # Further calls of a recurrent layer are further steps.
            inputs, backprops = zip(*((call.inputs, each) for call, each in used), strict=True)
            found.hooked.append(HookedLayer(layer, torch.cat(inputs, 1), torch.cat(backprops, 1)))
        elif used:
            call, each = used[0]
            found.hooked.append(HookedLayer(layer, call.inputs, each))
    return found
