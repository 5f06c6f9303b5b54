"""Digests by which servers see that clients were sent the same thing, without learning what."""

import hashlib
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.protocol.messages import GlobalModel

_HALF = 16
DIGEST_BYTES = 2 * _HALF


@lru_cache(maxsize=1)  # A broadcast is one message.
def digest_of(model: GlobalModel) -> bytes:
    """The bounds have a half of their own, since servers that add noise are told them too."""
    digest = hashlib.sha256(model.weights.dtype.str.encode() + (model.key or b""))
    digest.update(np.ascontiguousarray(model.weights).data)
    return digest.digest()[:_HALF] + _digest_of_bounds(model.bounds)


def _digest_of_bounds(bounds: Floats | None) -> bytes:
    return hashlib.sha256(b"" if bounds is None else bounds.astype(np.float64).tobytes()).digest()[:_HALF]


def largest_alike(clients: Sequence[str], digests: Mapping[str, bytes]) -> tuple[str, ...]:
    """So that one client with a wrong digest costs only its own place."""
    commonest = Counter(digests[client] for client in clients).most_common(1)
    return tuple(client for client in clients if digests[client] == commonest[0][0])


def are_alike(digests: set[bytes], bounds: Floats | None) -> bool:
    return len(digests) <= 1 and (bounds is None or all(each[_HALF:] == _digest_of_bounds(bounds) for each in digests))
