"""Refuses layers through which one record could reach another's gradient, or bypass the noise."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from ddpsa_actors.errors import InputError


def refuse_unsafe_layers(model: nn.Module) -> None:
    for path, layer in model.named_modules():
        name = f"Layer {path or 'model'!r} ({type(layer).__name__})"
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"{name} normalises over the batch, so one record changes the others' gradients. "
                f"Replace it with GroupNorm(1, {layer.num_features}) or LayerNorm."
            )
        if isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
            raise InputError(f"{name} keeps statistics of private records. Set track_running_stats=False.")
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(f"{name} rewrites the rows that records look up, without noise. Remove max_norm.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
