"""The models that may see a whole batch: sequences of torch's own layers, each of which treats every row alone."""

from torch import nn

from ddpsa_actors.learning.models import ChannelsFirst

_HOOKS = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
BY_VALUE = nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Sigmoid, nn.Tanh
_FEWEST_AXES: dict[type[nn.Module], int] = {
    **dict.fromkeys(BY_VALUE, 1),
    **dict.fromkeys((nn.Linear, nn.GroupNorm, ChannelsFirst), 2),
    **dict.fromkeys((nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d), 3),
    **dict.fromkeys((nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d), 4),
    **dict.fromkeys((nn.Conv3d, nn.MaxPool3d, nn.AvgPool3d, nn.AdaptiveAvgPool3d), 5),
}
"""With fewer axes, such a layer would take the records for features or for channels."""


def is_stock(model: nn.Module, axes: int) -> bool:
    """Says whether the model keeps apart the rows of any tensor with so many axes, at any weights."""
    has_global_hooks = any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS)
    return not has_global_hooks and _axes_after(model, axes) > 0


def _axes_after(layer: nn.Module, axes: int) -> int:
    """Returns how many axes the layer's outputs have, or 0 if it is not known to keep rows apart."""
    kind, is_patched = type(layer), any(callable(each) for each in vars(layer).values())
    if not axes or is_patched or any(getattr(layer, f"_{each}") for each in _HOOKS):
        return 0
    if kind is nn.Sequential:
        for each in layer._modules.values():
            axes = _axes_after(each, axes) if each is not None else 0
        return axes
    if kind in _FEWEST_AXES:
        return axes * (axes >= _FEWEST_AXES[kind])
    return _axes_by_settings(layer, axes) if kind.__module__.startswith("torch.nn.modules.") else 0


def _axes_by_settings(layer: nn.Module, axes: int) -> int:
    match layer:
        case nn.Flatten(start_dim=int(first), end_dim=int(last)) if first % axes:
            return axes - (last % axes - first % axes)
        case nn.Unflatten(dim=int(axis)) if axis % axes:
            return axes + len(layer.unflattened_size) - 1
        case nn.Softmax(dim=int(axis)) | nn.LogSoftmax(dim=int(axis)) if axis % axes:
            return axes
        case nn.LayerNorm() | nn.RMSNorm() if axes > len(layer.normalized_shape):
            return axes
        case nn.Embedding(max_norm=None, scale_grad_by_freq=False):
            return axes + 1
        case nn.Dropout(training=False) | nn.Dropout(p=0):
            return axes
    return 0
