"""Linear tags under a secret key, on a ring whose size is a power of two.

An error of half the ring passes any one linear tag half the time, so there are many: each is the sum of a random subset
of the values. A long vector is shortened block by block in the same way, with fresh subsets at each level. An error
survives a level except with a chance of 2^-44, and no vector that fits in memory has more than eight levels.
"""

import hashlib
from functools import lru_cache

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.sharing.rings import Ring

TAGS = 44
KEY_BYTES = 32
_ROWS, _COLUMNS = 1024, 32
"""Of a block. So many half-words add up exactly in float64, where BLAS can do it."""


def tags_of(vectors: Words, key: bytes, ring: Ring) -> Words:
    """[vectors, TAGS]"""
    level = 0
    while vectors.shape[1] > _ROWS:
        vectors = np.array([_shortened(vector, _subsets(key, level)) for vector in vectors])
        level += 1
    return ring.reduce(_subset_sums(np.ascontiguousarray(vectors.T), _subsets(key, level)).T)


def _shortened(vector: Words, subsets: Floats) -> Words:
    sums = []
    for start in range(0, len(vector), _ROWS * _COLUMNS):
        block = vector[start : start + _ROWS * _COLUMNS]
        columns = -(-len(block) // _ROWS)
        whole = np.pad(block, (0, -len(block) % columns)) if len(block) % columns else np.ascontiguousarray(block)
        sums.append(_subset_sums(whole.reshape(-1, columns), subsets).ravel())
    return np.concatenate(sums)


def _subset_sums(block: Words, subsets: Floats) -> Words:
    halves = (subsets[:, : len(block)] @ block.view("<u4").astype(np.float64)).astype(np.uint64)
    return halves[:, ::2] + (halves[:, 1::2] << np.uint64(32))


@lru_cache(maxsize=8)
def _subsets(key: bytes, level: int) -> Floats:
    bits = hashlib.shake_256(key + bytes([level])).digest(TAGS * _ROWS // 8)
    return np.unpackbits(np.frombuffer(bits, np.uint8)).reshape(TAGS, _ROWS).astype(np.float64)
