"""Shamir shares are a Reed-Solomon code: one spare share shows a wrong one, and two spare shares find it."""

import math
import operator
from collections.abc import Mapping
from functools import reduce
from itertools import zip_longest

from ddpsa_actors.arrays import Words
from ddpsa_actors.sharing.schemes import Shamir


def wrong_shares(scheme: Shamir, shares: Mapping[int, Words]) -> set[int] | None:
    """Their servers, or None if some are wrong and the spare ones are too few to say which."""
    wrong, most = set[int](), (len(shares) - scheme.threshold) // 2
    while (position := _disagreement(scheme, {each: shares[each] for each in shares.keys() - wrong})) is not None:
        values = {server + 1: int(share[position]) for server, share in shares.items()}
        found = {point - 1 for point in _wrong_points(values, scheme.threshold, scheme.ring.modulus)}
        if found <= wrong or len(wrong | found) > most:
            return None
        wrong |= found
    return wrong


def _disagreement(scheme: Shamir, shares: Mapping[int, Words]) -> int | None:
    for spare in sorted(shares)[scheme.threshold :]:
        if (differs := scheme.interpolate(shares, spare + 1) != shares[spare]).any():
            return int(differs.argmax())
    return None


def _wrong_points(values: dict[int, int], threshold: int, prime: int) -> list[int]:
    """The syndromes follow a recurrence whose roots are the points with wrong values."""
    weighted = {
        point: value * pow(math.prod(point - other for other in values if other != point), -1, prime)
        for point, value in values.items()
    }
    syndromes = [
        sum(value * pow(point, power, prime) for point, value in weighted.items()) % prime
        for power in range(len(values) - threshold)
    ]
    locator = _shortest_recurrence(syndromes, prime)
    return [point for point in values if not reduce(lambda total, term: total * point + term, locator) % prime]


def _shortest_recurrence(sequence: list[int], prime: int) -> list[int]:
    """By Berlekamp and Massey."""
    current, previous, previous_miss, length = [1], [1], 1, 0
    for place in range(len(sequence)):
        previous = [0, *previous]
        if not (miss := sum(map(operator.mul, current, sequence[place::-1])) % prime):
            continue
        factor = miss * pow(previous_miss, -1, prime)
        mended = [(one - factor * other) % prime for one, other in zip_longest(current, previous, fillvalue=0)]
        if 2 * length <= place:
            previous, previous_miss, length = current, miss, place + 1 - length
        current = mended
    return current
