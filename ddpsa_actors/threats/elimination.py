"""Which sums of secrets a set of observed shares determines, by Gaussian elimination over the ring.

Every share is a known linear form in its client's secret and masks. Eliminating the masks leaves
exactly what the observations say about the secrets. No threshold is consulted.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.sharing.rings import PrimeField
from ddpsa_actors.sharing.schemes import Scheme

_MASK, _SECRET = 0, 1
Sparse = dict[Any, int]


class Form(NamedTuple):
    """What one observation is: the sum over `clients` of their shares for `server`, or of their secrets."""

    server: int | None
    clients: tuple[str, ...]


class Consequence(NamedTuple):
    """The secrets, times `secrets`, add up to the observations, times `recipe`."""

    secrets: dict[str, int]
    recipe: dict[int, int]


@lru_cache(maxsize=256)
def consequences(forms: tuple[Form, ...], scheme: Scheme | None) -> list[Consequence]:
    """A reduced basis: a secret that is determined at all has a consequence of its own."""
    modulus = scheme.ring.modulus if scheme else PrimeField.modulus
    weights = _share_coefficients(scheme) if scheme else []
    pivots: dict[Any, tuple[Sparse, Sparse]] = {}
    for number, (server, clients) in enumerate(forms):
        terms = [(j, weight) for j, weight in enumerate([1] if server is None else weights[server]) if weight]
        row = {(_MASK if j else _SECRET, client, j): weight for client in clients for j, weight in terms}
        recipe = {number: 1}
        while row and (lead := min(row)) in pivots:
            _subtract((row, recipe), pivots[lead], row[lead], modulus)
        if row and math.gcd(row[lead], modulus) == 1:
            pivots[lead] = ({}, {})
            _subtract(pivots[lead], (row, recipe), -pow(row[lead], -1, modulus), modulus)

    about_secrets = sorted((lead for lead in pivots if lead[0] == _SECRET), reverse=True)
    for lead in about_secrets:
        row = pivots[lead][0]
        for other in [each for each in row if each != lead and each in pivots]:
            _subtract(pivots[lead], pivots[other], row[other], modulus)

    def signed(value: int) -> int:
        return value - modulus if value > modulus // 2 else value

    return [
        Consequence(
            {client: signed(weight) for (_, client, _), weight in pivots[lead][0].items()},
            {number: signed(weight) for number, weight in pivots[lead][1].items()},
        )
        for lead in about_secrets
    ]


def evaluate(consequence: Consequence, observations: Sequence[Any], scheme: Scheme | None) -> Any:
    """Follows the recipe: in the ring, or on floats when nothing is shared."""
    terms = [(observations[number], weight) for number, weight in consequence.recipe.items()]
    if scheme is None:
        return sum(value * weight for value, weight in terms)
    scaled = [value if weight == 1 else scheme.ring.scale(value, weight) for value, weight in terms]
    return scheme.ring.total(np.array(scaled))


def _share_coefficients(scheme: Scheme) -> list[list[int]]:
    """[server][secret, mask 1, mask 2, ...], found by having the scheme itself share unit vectors."""
    size = scheme.threshold
    linear = scheme.as_linear(size)
    units = np.eye(size, dtype=np.uint64)
    return [linear.expand(share[0]).tolist() for share in linear.split(units[:1], units[1:].reshape(1, -1))]


def _subtract(target: tuple[Sparse, Sparse], source: tuple[Sparse, Sparse], times: int, modulus: int) -> None:
    for changed, fixed in zip(target, source, strict=True):
        for key, value in fixed.items():
            changed[key] = (changed.get(key, 0) - times * value) % modulus
            if not changed[key]:
                del changed[key]
