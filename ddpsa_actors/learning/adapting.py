"""Adapts a user's model: to records of several tensors, to outputs with `.logits`, and away from BatchNorm."""

import inspect
from contextlib import suppress
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.inputs import Fields
from ddpsa_actors.learning.layout import copy_of

_MOST_GROUPS = 32
# A group of one value, as in the last layer of a network on small images, would always come out as zero.
_FEWEST_CHANNELS = 4


def take_fields(model: nn.Module) -> None:
    model.register_forward_pre_hook(_unpacked, with_kwargs=True, prepend=True)


def answer_with_logits(model: nn.Module) -> None:
    model.register_forward_hook(_logits)


def answers_with_logits(model: nn.Module) -> bool:
    return _logits in model._forward_hooks.values()


def as_given(model: nn.Module) -> nn.Module:
    """Returns a copy that is called as the user's own is."""
    model = copy_of(model)
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_unpacked, _logits)]:
            del hooks[key]
            model._forward_pre_hooks_with_kwargs.pop(key, None)
    return model


def _unpacked(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A `forward` that cannot take the tensors one by one gets them in one dict or tuple."""
    if not (arguments and isinstance(arguments[0], Fields)):
        return None
    by_position, by_name = arguments[0].arguments()
    forms = [(by_position, by_name)]
    if len(by_name) == 1 and isinstance(inner := next(iter(by_name.values())), dict):
        forms += [((), inner), ((inner,), {})]
    for form in [*forms, ((by_name or by_position,), {})]:
        with suppress(TypeError, ValueError):
            inspect.signature(model.forward).bind(*form[0], **form[1])
            return form
    return forms[0]


def _logits(model: nn.Module, arguments: object, outputs: Any) -> Any:
    return getattr(outputs, "logits", outputs)


def replace_batch_norm(model: nn.Module) -> nn.Module:
    """Returns a copy of the model with GroupNorm in place of each BatchNorm, so that records no longer mix.

    Scales and shifts are kept, and running statistics are dropped. The model that is passed stays as it is.
    """
    holder = nn.Sequential(copy_of(model))
    found = {path: each for path, each in holder.named_modules(remove_duplicate=False) if isinstance(each, _BatchNorm)}
    replacements = {layer: _group_norm(layer, path.partition(".")[2]) for path, layer in found.items()}
    for path, layer in found.items():
        parent, _, name = path.rpartition(".")
        setattr(holder.get_submodule(parent), name, replacements[layer])
    return holder[0]


def batch_norm_advice(model: nn.Module) -> str:
    """Says how to rid this model of its batch statistics."""
    layers = {path: each for path, each in model.named_modules() if isinstance(each, _BatchNorm)}
    if not (extended := [path for path, each in layers.items() if _does_more(each)]):
        return "model = ddpsa_actors.replace_batch_norm(model) puts GroupNorm in its place."
    advice = (
        f"Layer {extended[0] or 'model'!r} does more than BatchNorm does, so replace each such layer yourself, with a "
        "GroupNorm and whatever else it applies."
    )
    has_statistics = all(each.running_mean is not None for each in layers.values())
    return advice + (" Or call .eval() on each BatchNorm layer, which fixes its statistics." if has_statistics else "")


def _does_more(layer: _BatchNorm) -> bool:
    return type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward)


def _group_norm(layer: _BatchNorm, path: str) -> nn.GroupNorm:
    name, channels = f"Layer {path or 'model'!r} ({type(layer).__name__})", layer.num_features
    if _does_more(layer):
        raise InputError(f"{name} does more than BatchNorm does. Replace it yourself, or call its .eval().")
    if not channels:
        raise InputError(f"{name} has no shape yet. Call the model once first.")
    most = 1 if isinstance(layer, nn.BatchNorm1d) else max(1, min(_MOST_GROUPS, channels // _FEWEST_CHANNELS))
    groups = max(count for count in range(1, most + 1) if channels % count == 0)
    norm = nn.GroupNorm(groups, channels, layer.eps, layer.affine)
    norm.weight, norm.bias = layer.weight, layer.bias
    return norm.train(layer.training)
