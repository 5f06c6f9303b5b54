"""A linear MAC under a secret key, on a ring whose size is a power of two.

An error of half the ring passes any one linear tag half the time, so the MAC has many tags: each is the sum of a random
subset of the values. A long vector is first shortened, level by level, with fresh randomness. An error survives a level
except with a chance of 2^-44, and there are at most four.
"""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.sharing.rings import Ring

TAGS = 44
KEY_BYTES = 32
_ROWS = 1024
_PASSES, _BUCKETS, _WIDTH = 4, 1 << 11, 8


def linear_mac(vectors: Words, key: bytes, ring: Ring) -> Words:
    """Returns the [vectors, TAGS] tags of each vector under the key."""
    if vectors.shape[1] > _PASSES * _BUCKETS * _WIDTH:
        vectors = np.array([_bucket_sums(vector, key) for vector in vectors])
    level = 0
    while vectors.shape[1] > _ROWS:
        columns = -(-vectors.shape[1] // _ROWS)
        blocks = np.pad(vectors, ((0, 0), (0, -vectors.shape[1] % columns))).reshape(len(vectors), -1, columns)
        vectors = np.array([_subset_sums(block, _subsets(key, level)).ravel() for block in blocks])
        level += 1
    return ring.reduce(_subset_sums(np.ascontiguousarray(vectors.T), _subsets(key, level)).T)


def _bucket_sums(vector: Words, key: bytes) -> Words:
    """Each pass adds every short run of values to a random bucket, which is far less work than 11 subsets.

    An error in a run is cancelled only if it falls into the one bucket that holds its opposite.
    """
    whole = len(vector) // _WIDTH * _WIDTH
    sums = _buckets(key, whole // _WIDTH) @ vector[:whole].reshape(-1, _WIDTH)
    return np.concatenate([sums.ravel(), vector[whole:]])


@lru_cache(maxsize=1)
def _buckets(key: bytes, runs: int) -> Any:
    from scipy.sparse import csc_array

    chosen = np.frombuffer(hashlib.shake_256(key).digest(2 * runs * _PASSES), "<u2").reshape(runs, _PASSES) % _BUCKETS
    rows = (chosen + _BUCKETS * np.arange(_PASSES, dtype=np.int32)).ravel()
    starts = _PASSES * np.arange(runs + 1, dtype=np.int32)
    return csc_array((np.ones(len(rows), np.uint64), rows, starts), shape=(_PASSES * _BUCKETS, runs))


def _subset_sums(block: Words, subsets: Words) -> Words:
    """Sums in integers, since a product of floats wakes BLAS's threads, which then spin on other cores."""
    return np.einsum("tr,rc->tc", subsets[:, : len(block)], block)


@lru_cache(maxsize=8)
def _subsets(key: bytes, level: int) -> Words:
    bits = hashlib.shake_256(key + bytes([level])).digest(TAGS * _ROWS // 8)
    return np.unpackbits(np.frombuffer(bits, np.uint8)).reshape(TAGS, _ROWS).astype(np.uint64)
