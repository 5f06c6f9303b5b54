"""Per-sample gradient rules, which give a layer's gradients from its inputs and its backprops."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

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

Convolution = nn.Conv1d | nn.Conv2d | nn.Conv3d
_SHORT_ROW = 16


class Tapped(NamedTuple):
    """This is one call of a layer under its rule."""

    answer: Any
    inputs: Tensor
    tap: Tensor
    """Its gradient is the layer's backprops."""


class PerSampleRule(NamedTuple):
    """This is the rule of a layer with one input, one output, a weight and perhaps a bias."""

    forward: Callable[[Any, Tensor], Tensor]
    """Torch's own forward, on parameters that autograd does not follow."""
    is_batched: Callable[[Any, Tensor], bool]
    weight: Callable[[Any, Tensor, Tensor], CompactForm]
    bias: Callable[[Any, Tensor], CompactForm] | None = None

    def call(
        self, layer: "LayerWithRule", records: int, tap: Tensor | None, *arguments: Any, **keywords: Any
    ) -> Tapped:
        """Under torch.func the caller brings the tap, which is a tensor of zeros."""
        (inputs,) = *arguments, *keywords.values()
        inputs = layer.for_each_record(inputs, records)
        if tap is not None:
            return Tapped(type(layer.module).forward(layer.module, inputs) + tap, inputs, tap)
        outputs = self.forward(layer.module, inputs)
        outputs = _with_own_node(outputs) if torch.is_grad_enabled() else outputs
        return Tapped(outputs, inputs, outputs)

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

    def is_batched(self, layer: nn.Module, inputs: Tensor) -> bool:
        return inputs.ndim == 3

    def call(
        self, layer: "LayerWithRule", records: int, tap: Tensor | None, *arguments: Any, **keywords: Any
    ) -> Tapped:
        module, like = cast(nn.RNNBase, layer.module), layer.parameters()[0].detach()
        taps = [like.new_zeros((), requires_grad=True) if tap is None else tap]
        sequences = arguments[0] if arguments else keywords.get("input")
        if not (isinstance(sequences, Tensor) and sequences.ndim == 3):  # Packed records have no row of their own.
            return Tapped(type(module).forward(module, *arguments, **keywords), taps[0], taps[0])

        def zeros(*shape: int) -> Tensor:
            taps[0] = taps[0].expand(shape)
            return taps[0]

        return Tapped(*unrolled(module, zeros, *arguments, **keywords), taps[0])


def rule_for(layer: nn.Module) -> PerSampleRule | RecurrentRule | None:
    """Returns None unless the layer is torch's own, since a subclass, a patch or a computed weight
    could mean anything.
    """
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
    # A stand-in for the bias gives the outputs their graph node without a further pass over them.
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
    patches = (
        inputs.unflatten(1, (groups, -1)).movedim(2, -1).flatten(-2).contiguous().unflatten(-1, (inputs.shape[-1], -1))
    )
    for axis, (size, stride, dilation) in enumerate(zip(layer.kernel_size, layer.stride, layer.dilation, strict=True)):
        patches = patches.unfold(2 + axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
    patches = patches.movedim(2 + axes, -1)  # [records, groups, *positions, *kernel, channels]
    backprops = backprops.flatten(2).unflatten(1, (groups, -1))  # [records, groups, filters, positions]

    patch_size = layer.weight[0].numel()
    gradients = inputs.new_empty(*backprops.shape[:3], patch_size)
    step = records if inputs.is_cuda else max(1, CACHED_VALUES // patches[0].numel())
    for some_backprops, some_patches, out in zip(
        *(each.split(step) for each in (backprops, patches, gradients)), strict=True
    ):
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
    is_common: bool = False
    """It gets the same input for the whole batch, as an embedding of positions does."""

    def for_each_record(self, inputs: Tensor, records: int) -> Tensor:
        """A common input is given a row for each record. Otherwise their gradients would come back added up."""
        if not self.is_common:
            return inputs
        return inputs.expand(records, *inputs.shape[inputs.ndim > 1 and len(inputs) == 1 :])

    def parameters(self) -> list[nn.Parameter]:
        return [getattr(self.module, name) for name in self.names]


def layers_with_rules(model: nn.Module) -> list[LayerWithRule]:
    """Returns the layers with a per-sample rule whose trainable parameters no other layer shares."""
    owners = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    layers = []
    for path, module in model.named_modules():
        trainable = {name: each for name, each in module.named_parameters(recurse=False) if each.requires_grad}
        is_tied = any(owners[id(each)] > 1 for each in trainable.values())
        if trainable and not is_tied and (rule := rule_for(module)):
            layers.append(LayerWithRule(module, rule, {name: f"{path}.{name}".lstrip(".") for name in trainable}))
    return layers
