"""Refuses layers through which one record could reach another's gradient, or bypass the noise."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm

from ddpsa_actors.errors import InputError


def refuse_unsafe_layers(model: nn.Module) -> None:
    for path, layer in model.named_modules():
        name = f"Layer {path or 'model'!r} ({type(layer).__name__})"
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"{name} normalises over the batch, so one record changes the others' gradients. "
                "model = ddpsa_actors.replace_batch_norm(model) puts GroupNorm in its place."
            )
        if layer.training and _has_spectral_norm(layer):
            raise InputError(
                f"{name} is a spectral norm, whose estimate is state that changes as it runs. Call its layer's .eval() "
                "to fix the estimate, or use torch.nn.utils.parametrizations.weight_norm in its place."
            )
        if isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
            raise InputError(f"{name} keeps statistics of private records. Set track_running_stats=False.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(f"{name} rewrites the rows that records look up, without noise. Remove max_norm.")


def _has_spectral_norm(layer: nn.Module) -> bool:
    is_hooked = any(isinstance(hook, SpectralNorm) for hook in layer._forward_pre_hooks.values())
    return is_hooked or (isinstance(layer, _SpectralNorm) and hasattr(layer, "_u"))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
