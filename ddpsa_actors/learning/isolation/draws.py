"""What a model's random layers draw from: a stream for each record, and one for each pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ddpsa_actors.arrays import Ints, Words
from ddpsa_actors.learning.data.repeats import row_hashes
from ddpsa_actors.learning.inputs import Inputs, tensors_of
from ddpsa_actors.runtime.streams import Streams

_ODD = np.uint64(0x9E3779B97F4A7C15)
_LEVELS = 1 << 16
"""A rate of dropout is rounded to a multiple of one over this."""


@dataclass(frozen=True)
class Draws:
    """These are the draws for some records in one step of one round. Nothing is computed until a model draws."""

    streams: Callable[[], Streams]
    names: Callable[[], Words]
    """A number for each record, which no other record changes."""
    place: str = ""
    """What tells this pass from the others of its step."""

    @classmethod
    def of(
        cls,
        x: Inputs,
        y: Tensor | None = None,
        seed: Callable[[], int] = lambda: 0,
        clients: Sequence[int] | None = None,
        sizes: Ints | None = None,
    ) -> "Draws":
        """The records are `sizes[i]` rows for each of `clients[i]`."""

        def names() -> Words:
            hashes = row_hashes([_as_table(each) for each in (*tensors_of(x), *([] if y is None else [y]))])
            if clients is not None and sizes is not None:
                hashes = hashes * _ODD + np.repeat(clients, sizes).astype(np.uint64)
            return (hashes * _ODD + _numbers_among_equals(hashes)) * _ODD

        return cls(cache(lambda: Streams(seed())), cache(names), "" if clients is None else str(clients[0]))

    @classmethod
    def by_content(cls, x: Inputs) -> "Draws":
        """Equal records get equal draws, so that public draws owe nothing to the order of the records."""
        return cls(lambda: Streams(0), cache(lambda: row_hashes(list(map(_as_table, tensors_of(x)))) * _ODD * _ODD))

    def __getitem__(self, rows: slice) -> "Draws":
        return Draws(self.streams, lambda: self.names()[rows], f"{self.place}/{rows.start}")

    def seed_of_pass(self) -> int:
        """Returns the seed for draws that go by a record's place. It is as secret as the run's own."""
        streams = self.streams()
        return streams.seed >> 64 << 64 | streams.integer(self.place)

    def seeds_of_records(self) -> list[int]:
        streams = self.streams()
        return [streams.integer(f"record/{name}") for name in self.names().tolist()]

    def dropped(self, values: Tensor, rate: float, call: int) -> Tensor:
        """Returns [records, ...] values after dropout. `call` numbers the dropouts of one pass."""
        count, names = values[0].numel(), (self.names() >> np.uint64(32)).tolist()
        levels = self.streams().words("dropout", names, call, -(-count // 4)).view(np.uint16)[:, :count]
        is_kept = torch.from_numpy((levels >= round(rate * _LEVELS)).view(np.uint8)).to(values.device)
        return values * is_kept.view(values.shape).to(values.dtype).mul_(1 / (1 - rate))


def _as_table(values: Tensor) -> Any:
    return values.reshape(len(values), -1).float().numpy(force=True)


def _numbers_among_equals(hashes: Words) -> Words:
    order = np.argsort(hashes, kind="stable")
    ordered, numbers = hashes[order], np.empty(len(hashes), np.uint64)
    numbers[order] = np.arange(len(hashes)) - np.searchsorted(ordered, ordered)
    return numbers
