"""Hashes of what a sweep was given from Python, so that it is finished with the same."""

import hashlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from ddpsa_actors.actors.cast import Cast, custom_classes
from ddpsa_actors.learning.data.array_records import as_array
from ddpsa_actors.learning.data.sources import is_frame
from ddpsa_actors.learning.model_copies import tensors_hash
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.clipping.rules import ClippingRule
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism


def argument_hashes(supplied: Supplied, actors: Cast | None) -> dict[str, str]:
    """Code is known only by its name."""
    found = {name: _hash_of(getattr(supplied, name)) for name in supplied.names()}
    return found | ({"actors": _hash_of(custom_classes(actors))} if actors and actors.replacements() else {})


def _hash_of(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _parts(value):
        digest.update(part)
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, nn.Module):
        yield f"{type(value).__name__}{tensors_hash(value.state_dict())}".encode()
    elif is_frame(value):
        yield value.to_csv(index=False).encode()
    elif isinstance(value, Mapping):
        yield from (part for name, item in value.items() for part in (str(name).encode(), *_parts(item)))
    elif isinstance(value, Mechanism | ClippingRule):
        plain = {name: each for name, each in vars(value).items() if isinstance(each, int | float | str | tuple)}
        yield f"{type(value).__name__}{sorted(plain.items())}".encode()
    elif callable(value):
        yield getattr(value, "__name__", type(value).__name__).encode()
    elif isinstance(value, tuple) or (isinstance(value, list) and len(value) <= 3):
        yield from (part for item in value for part in _parts(item))
    else:
        array = as_array(value, "data")
        yield repr((array.shape, array.dtype.str)).encode() + array.tobytes()
