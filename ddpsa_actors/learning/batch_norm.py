"""Replaces BatchNorm, through which one record reaches the others' gradients."""

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.model_copies import copy_of

_MOST_GROUPS = 32
# A group of one value, as in the last layer of a network on small images, would always come out as zero.
_FEWEST_CHANNELS = 4


def replace_batch_norm(model: nn.Module) -> nn.Module:
    """A copy with GroupNorm in place of each BatchNorm. Scales and shifts are kept, and running statistics dropped."""
    holder = nn.Sequential(copy_of(model))
    found = {path: each for path, each in holder.named_modules(remove_duplicate=False) if isinstance(each, _BatchNorm)}
    replacements = {layer: _group_norm(layer, path.partition(".")[2]) for path, layer in found.items()}
    for path, layer in found.items():
        parent, _, name = path.rpartition(".")
        setattr(holder.get_submodule(parent), name, replacements[layer])
    return holder[0]


def _group_norm(layer: _BatchNorm, path: str) -> nn.GroupNorm:
    name, channels = f"Layer {path or 'model'!r} ({type(layer).__name__})", layer.num_features
    if type(layer).forward not in (_BatchNorm.forward, nn.SyncBatchNorm.forward):
        raise InputError(f"{name} does more than BatchNorm does. Replace it yourself, or call its .eval().")
    if not channels:
        raise InputError(f"{name} has no shape yet. Call the model once first.")
    most = 1 if isinstance(layer, nn.BatchNorm1d) else max(1, min(_MOST_GROUPS, channels // _FEWEST_CHANNELS))
    groups = max(count for count in range(1, most + 1) if channels % count == 0)
    norm = nn.GroupNorm(groups, channels, layer.eps, layer.affine)
    norm.weight, norm.bias = layer.weight, layer.bias
    return norm.train(layer.training)
