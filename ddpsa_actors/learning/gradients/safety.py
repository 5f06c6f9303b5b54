"""Refuses models through which one record could reach another's gradient, or bypass the noise."""

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.torch_state import seed_torch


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


def refuse_unsafe_behaviour(model: nn.Module, x: Tensor) -> None:
    """Tries the model on a few records, to catch what no layer's type gives away."""

    def outputs_for(records: Tensor) -> object:
        seed_torch(0, x.device)
        with torch.no_grad():
            return model(records.clone())

    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    outputs = outputs_for(x)
    for name, buffer in model.named_buffers():
        if name in before and not agree(before[name], buffer, exactly=True):
            raise InputError(
                f"The model changes its buffer {name!r} as it runs. That state would carry records past the "
                "noise and between clients; make the forward pass stateless."
            )
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != x.shape[:1]:
        return
    for kept in (0, -1):
        alone = outputs_for(x[kept].expand_as(x).contiguous())
        if isinstance(alone, Tensor) and not agree(alone[kept], outputs[kept]):
            raise InputError(
                "The model mixes records: one record's output changed when the others in its batch did. Look for "
                "a statistic over dimension 0, or a recurrent or attention layer without batch_first=True."
            )


def agree(one: Tensor, other: Tensor, *, exactly: bool = False) -> bool:
    """Whether two tensors are equal but for rounding, where they are finite."""
    if one.shape != other.shape:
        return False
    relative = torch.finfo(one.dtype).eps ** 0.5 if one.is_floating_point() and not exactly else 0.0
    one, other = (each.double().nan_to_num(0, 0, 0) for each in (one, other))
    return not one.numel() or bool((one - other).abs().max() <= relative * other.abs().max())
