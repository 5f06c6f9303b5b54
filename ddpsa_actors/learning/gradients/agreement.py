"""Whether two tensors are the same but for rounding."""

import torch
from torch import Tensor

from ddpsa_actors.learning.gradients.compact_forms import CACHED_VALUES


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


def agree_row_by_row(one: Tensor, other: Tensor) -> bool:
    """To within a few units of rounding in each row, however small that row is beside the others."""
    kind = torch.finfo(one.dtype)
    one, other = (each.detach().nan_to_num(0, 0, 0) for each in (one, other))
    return bool(((one - other).abs().amax(1) <= 4 * kind.eps * other.abs().amax(1) + kind.tiny).all())
