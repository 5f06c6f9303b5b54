"""Gaussian elimination over the ring, which finds what some shares and sums determine.

Every share is a known linear form in its client's secret and masks. Eliminating the masks leaves
exactly what the observations say about the secrets.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.sharing.rings import PrimeField, weighted_sum
from ddpsa_actors.sharing.schemes import Scheme

_MASK, _SECRET = 0, 1
Sparse = dict[Any, int]
Pivots = dict[Any, tuple[Sparse, Sparse]]
"""By its leading unknown: a row, and the recipe that makes it."""


class Form(NamedTuple):
    """A form says what one observation is: the sum over `clients` of their shares for `server`, or of their secrets."""

    server: int | None
    clients: tuple[str, ...]


class Consequence(NamedTuple):
    """The secrets, times `secrets`, add up to the observations, times `recipe`."""

    secrets: dict[str, int]
    recipe: dict[int, int]


@lru_cache(maxsize=256)
def consequences(forms: tuple[Form, ...], scheme: Scheme | None) -> list[Consequence]:
    """Returns a reduced basis: a secret that is determined at all has a consequence of its own."""
    modulus = scheme.ring.modulus if scheme else PrimeField.modulus
    order = _servers_best_known(forms, scheme.servers if scheme else 0)
    coefficients = _share_coefficients(scheme, tuple(order[: scheme.threshold - 1])) if scheme else []
    pivots: Pivots = {}
    for number in _not_plainly_redundant(forms, order, scheme.threshold if scheme else 0):
        server, clients = forms[number]
        terms = {0: 1} if server is None else coefficients[server]
        row = {(_MASK if j else _SECRET, client, j): weight for client in clients for j, weight in terms.items()}
        _eliminate(row, {number: 1}, pivots, modulus)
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
    values, weights = [observations[number] for number in consequence.recipe], list(consequence.recipe.values())
    if scheme is None:
        return sum(value * weight for value, weight in zip(values, weights, strict=True))
    return weighted_sum(scheme.ring, weights, values)


def _servers_best_known(forms: tuple[Form, ...], servers: int) -> list[int]:
    with_singles = {form.server for form in forms if len(form.clients) == 1}
    return sorted(range(servers), key=lambda server: (server not in with_singles, -server))


def _not_plainly_redundant(forms: tuple[Form, ...], order: list[int], unknowns: int) -> list[int]:
    """So many shares of one set of clients give its others, and single shares give their sum."""
    place, seen, kept = {server: number for number, server in enumerate(order)}, set(forms), list[int]()
    by_clients: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, (server, clients) in enumerate(forms):
        (kept if server is None else by_clients[clients]).append(number)
    for clients, numbers in by_clients.items():
        for number in sorted(numbers, key=lambda each: place[forms[each].server or 0])[:unknowns]:
            if len(clients) == 1 or not all((forms[number].server, (client,)) in seen for client in clients):
                kept.append(number)
    return sorted(kept)


@lru_cache(maxsize=16)
def _share_coefficients(scheme: Scheme, basis: tuple[int, ...]) -> list[Sparse]:
    """Returns each server's share in terms of the secret (0) and, as the masks, the shares of `basis` (1 and up).

    The scheme itself shares unit vectors to show them. In these terms most observations have one unknown.
    """
    size, modulus = scheme.threshold, scheme.ring.modulus
    linear, units = scheme.as_linear(size), np.eye(size, dtype=np.uint64)
    shares = [linear.expand(share[0]).tolist() for share in linear.split(units[:1], units[1:].reshape(1, -1))]
    rows, pivots = [{j: weight for j, weight in enumerate(share) if weight} for share in shares], Pivots()
    for unknown, row in enumerate([{0: 1}, *(rows[server] for server in basis)]):
        _eliminate(dict(row), {unknown: 1}, pivots, modulus)
    return [{j: -weight % modulus for j, weight in _eliminate(row, {}, pivots, modulus).items()} for row in rows]


def _eliminate(row: Sparse, recipe: Sparse, pivots: Pivots, modulus: int) -> Sparse:
    """Takes the pivots out of the row, makes what is left a pivot, and returns the recipe."""
    while row and (lead := min(row)) in pivots:
        _subtract((row, recipe), pivots[lead], row[lead], modulus)
    if row and math.gcd(row[lead], modulus) == 1:
        pivots[lead] = ({}, {})
        _subtract(pivots[lead], (row, recipe), -pow(row[lead], -1, modulus), modulus)
    return recipe


def _subtract(target: tuple[Sparse, Sparse], source: tuple[Sparse, Sparse], times: int, modulus: int) -> None:
    for changed, fixed in zip(target, source, strict=True):
        for key, value in fixed.items():
            changed[key] = (changed.get(key, 0) - times * value) % modulus
            if not changed[key]:
                del changed[key]
