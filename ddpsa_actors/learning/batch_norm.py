"""BatchNorm mixes the records of a batch, so it is refused, or replaced by GroupNorm on request."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.layout import copy_of

_MOST_GROUPS = 32
# A group of one value, as in the last layer of a network on small images, would always come out as zero.
_FEWEST_CHANNELS = 4


def refuse_batch_norm(model: nn.Module) -> None:
    for path, layer in model.named_modules():
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"Layer {path or 'model'!r} ({type(layer).__name__}) normalises over the batch, and here a batch is "
                f"one record. {_advice(model)}"
            )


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


def _advice(model: nn.Module) -> str:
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
