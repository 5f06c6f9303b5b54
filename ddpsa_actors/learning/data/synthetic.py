"""The paper's task: points in the unit square, and their sum plus one."""

import numpy as np

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.source_records import Column, SourceRecords, require_memory

_BYTES_PER_POINT = 120


def draw_points(count: int, generator: np.random.Generator, memory_gb: float) -> SourceRecords:
    require_memory("data.samples", _BYTES_PER_POINT * count, memory_gb)
    try:
        x = generator.random((count, 2))
    except MemoryError:
        raise InputError(f"data.samples: {count:,} points do not fit in this machine's memory.") from None
    return SourceRecords(x, x.sum(axis=1) + 1, columns=[Column("x1"), Column("x2")])
