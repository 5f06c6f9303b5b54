"""Made-up records with the shapes and types of real ones. Every choice of a code path is made on these."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from ddpsa_actors.learning.inputs import Inputs, mapped, tensors_of

# In no order, so that a model which sorts records by their length or their size moves some.
_LENGTHS = 0.5, 1.0, 0.25, 1.0, 0.75, 0.0, 1.0
_SIZES = 1.0, 0.5, 2.0, 0.25, 1.5, 0.75, 1.25
_SEED = 20_170_216  # With a usual one, they would equal records that a user drew at random.


def stand_ins(model: nn.Module, x: Inputs, y: Tensor, count: int) -> Iterator[tuple[Inputs, Tensor]]:
    """Yields `count` records at a time, from the most varied to the plainest, since a model may not take them all.

    It reads nothing of `x` and `y` but their shapes and types.
    """
    x, y = mapped(lambda each: each.new_zeros(count, *each.shape[1:]), x), y.new_zeros(count, *y.shape[1:])
    rows = torch.arange(count, device=y.device)
    shares, sizes = (rows.new_tensor(each, dtype=torch.float64)[rows % len(each)] for each in (_LENGTHS, _SIZES))
    longest = min((each.shape[1] for each in tensors_of(x) if each.ndim > 1), default=1)
    lengths = (shares * longest).long().clamp(min=1)
    tokens = (each.padding_idx for each in model.modules() if isinstance(each, nn.Embedding))
    padding = next((each for each in tokens if each is not None and each > 1), 0)
    styles: list[Callable[[Tensor], Tensor]] = [
        partial(_padded, shares, sizes, scalars, padding) for scalars in (lengths, rows % 2)
    ]
    targets = [_plain(y), torch.ones_like(y)]
    for style in (*styles, _plain, torch.zeros_like):
        for each in targets:
            yield mapped(style, x), each


def _padded(shares: Tensor, sizes: Tensor, scalars: Tensor, padding: int, like: Tensor) -> Tensor:
    """Returns sequences of several lengths. A whole number by itself may be a length or a category."""
    by_record = (-1, *[1] * (like.ndim - 1))
    if like.is_floating_point():
        values, padding = (2 * _uniform(like) - 1) * sizes.reshape(by_record), 0
    else:
        values = scalars if like.ndim == 1 else torch.ones_like(like)
    if like.ndim > 1:
        places = torch.arange(like.shape[1], device=like.device).reshape(by_record[:-1])
        values = torch.where(places < (shares * like.shape[1]).clamp(min=1).reshape(by_record), values, padding)
    return values.to(like.dtype)


def _plain(like: Tensor) -> Tensor:
    """Returns fractions between 0 and 1, or zeros and ones by turns."""
    if like.is_floating_point():
        return _uniform(like).to(like.dtype)
    turns = torch.arange(len(like), device=like.device) % 2
    return turns.reshape(-1, *[1] * (like.ndim - 1)).expand_as(like).to(like.dtype).contiguous()


def _uniform(like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(_SEED)
    return torch.rand(like.shape, generator=generator, dtype=torch.float32, device="cpu").to(like.device)
