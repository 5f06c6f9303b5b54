"""Refuses models through which one record could reach another's gradient, or bypass the noise."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.gradients.compact_forms import CACHED_VALUES
from ddpsa_actors.learning.losses import Loss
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


def keeps_records_apart(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> bool:
    """Tries the model on a few records, and refuses what no layer's type gives away.

    False if random layers leave it open whether records mix; such a model must see them one at a time.
    """
    before = {name: buffer.clone() for name, buffer in model.named_buffers()}
    losses = _seeded_losses(model, loss, x, y)
    for name, buffer in model.named_buffers():
        if name in before and not agree(before[name].to_dense(), buffer.to_dense(), exactly=True):
            raise InputError(
                f"The model changes its buffer {name!r} as it runs. That state would carry records past the "
                "noise and between clients; make the forward pass stateless."
            )
    if not agree(losses, _seeded_losses(model, loss, x, y)):
        raise InputError(
            "The model gives two answers for the same records and torch seed, so a run could not be replayed. "
            "Draw random numbers with torch, and keep no state between calls."
        )
    if not _mixes(model, loss, x, y):
        return True
    with evaluating(model):
        if not _mixes(model, loss, x, y):
            return False
    raise InputError(
        "The model mixes records: one record's loss changed when the others in its batch did. Look for a "
        "statistic over dimension 0, padding cut to the batch's longest record, or a recurrent or attention "
        "layer without batch_first=True."
    )


def _mixes(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> bool:
    among_copies = [_seeded_losses(model, loss, x[row].expand_as(x), y)[row] for row in range(len(x))]
    return not agree(torch.stack(among_copies), _seeded_losses(model, loss, x, y))


def _seeded_losses(model: nn.Module, loss: Loss, x: Tensor, y: Tensor) -> Tensor:
    seed_torch(0, x.device)
    return loss(model(x.clone(memory_format=torch.contiguous_format)), y).detach()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


def agree(one: Tensor, other: Tensor, *, exactly: bool = False) -> bool:
    """Whether two tensors are equal but for rounding, where they are finite."""
    if one.shape != other.shape:
        return False
    relative = torch.finfo(one.dtype).eps ** 0.5 if one.is_floating_point() and not exactly else 0.0
    flat = [each.detach().flatten() for each in (one, other)]
    error = size = 0.0
    # In pieces, since a large layer's gradient would need several copies of itself in doubles.
    for start in range(0, one.numel(), CACHED_VALUES):
        mine, theirs = (each[start : start + CACHED_VALUES].double().nan_to_num(0, 0, 0) for each in flat)
        error, size = max(error, float((mine - theirs).abs().max())), max(size, float(theirs.abs().max()))
    return error <= relative * size
