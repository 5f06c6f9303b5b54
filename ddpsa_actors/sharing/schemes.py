"""Secret-sharing schemes. All are linear: the sums of shares are shares of the sum."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, reduce
from itertools import accumulate, chain, repeat, zip_longest
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.arrays import CACHED_WORDS, Floats, Words, pieces_of, piecewise
from ddpsa_actors.runtime.streams import keystream_beside
from ddpsa_actors.sharing.rings import NarrowRing, PrimeField, Ring, WordRing, limbs_of, weighted_sum, weighted_sums

Payload = Words | bytes
"""A share as it is sent: a vector, or the seed of one."""

Shares = list[Sequence[Payload]]
"""Shares are indexed [server][row]."""

_WORD = np.dtype(np.uint64)
_SEED_WORDS = 4
_LONG = 1 << 11
_WORDS_SUMMED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Scheme(ABC):
    ring: Ring
    servers: int
    threshold: int
    """Servers needed to open a secret. Fewer learn nothing."""
    length: int
    usual_ring: ClassVar[Ring] = WordRing()

    @classmethod
    def ring_of(cls, bits: int) -> Ring:
        return cls.usual_ring if bits == 64 else NarrowRing(2**bits)

    @cached_property
    def bits(self) -> int:
        """Returns the bits that each value of a share takes on the wire."""
        return (self.ring.modulus - 1).bit_length()

    @property
    def long_shares(self) -> int:
        """Returns how many of a secret's shares are as long as the secret."""
        return self.servers

    @property
    def random_words(self) -> int:
        """Returns how many uniform words `split` needs for each secret."""
        return (self.threshold - 1) * self.length

    @abstractmethod
    def split(self, secrets: Words, randomness: Words) -> Shares:
        """Shares each row of `secrets`."""

    def split_with(self, secrets: Words, draw: Callable[..., Words]) -> Shares:
        """Does the same with randomness from `draw(count, skip)`, which gives this many words for each secret."""
        return self.split(secrets, draw(self.random_words))

    @abstractmethod
    def reconstruct(self, shares: Mapping[int, Words]) -> Words:
        """Returns the secret, from at least `threshold` shares keyed by server index."""

    def is_vector(self, payload: object) -> bool:
        if not (type(payload) is np.ndarray and payload.shape == (self.length,) and payload.dtype == _WORD):
            return False
        return self.ring.modulus > 2**63 or int(payload.max()) < self.ring.modulus

    is_share = is_vector
    """Whether a client may send it."""

    def as_linear(self, length: int) -> "Scheme":
        """Returns the scheme for that length, with each share a plain linear form in the secret and the masks."""
        return replace(self, length=length)

    def open_partly(self, shares: Mapping[int, Words]) -> Words:
        """Opens too few shares as if the missing masks were zero. With sound masks the result is uniform."""
        return self.add(list(shares.values()))

    def expand(self, payload: Payload) -> Words:
        return self.add([payload]) if isinstance(payload, bytes) else payload

    def add(self, payloads: Sequence[Payload]) -> Words:
        seeds = [each for each in payloads if isinstance(each, bytes)]
        vectors: Any = [each for each in payloads if not isinstance(each, bytes)] if seeds else payloads
        total = piecewise(self._total, *vectors) if vectors else np.zeros(self.length, np.uint64)
        for seed in seeds:
            for piece, mask in keystream_beside(total, seed):
                piece += mask  # Only a ring whose size is a power of two has seeds.
        return self.ring.reduce(total) if seeds else total

    def _total(self, *vectors: Words) -> Words:
        if len(vectors[0]) >= _LONG and self.ring.modulus.bit_count() == 1:  # Such a sum may wrap on the way.
            total = vectors[0].copy()
            for vector in vectors[1:]:
                total += vector
            return self.ring.reduce(total)
        step = max(1, _WORDS_SUMMED_AT_ONCE // len(vectors[0]))
        if len(vectors) <= step:
            return self.ring.total(np.array(vectors))
        starts = range(0, len(vectors), step)
        return reduce(self.ring.add, (self.ring.total(np.array(vectors[start : start + step])) for start in starts))

    def _masks(self, randomness: Words) -> list[Words]:
        masks = self.ring.reduce(randomness)
        return [masks[:, start : start + self.length] for start in range(0, self.random_words, self.length)]


class Additive(Scheme):
    """All servers but the last get uniform masks, and the last gets the secret minus the masks."""

    def split(self, secrets: Words, randomness: Words) -> Shares:
        return self._shares(secrets, self._masks(randomness))

    def split_with(self, secrets: Words, draw: Callable[..., Words]) -> Shares:
        """A long mask is drawn as an array of its own, since each server must get its share apart from the others."""
        if self.length < CACHED_WORDS or type(self).split is not Additive.split:
            return super().split_with(secrets, draw)
        starts = range(0, self.random_words, self.length)
        return self._shares(secrets, [self.ring.reduce(draw(self.length, start)) for start in starts])

    def _shares(self, secrets: Words, masks: list[Words]) -> Shares:
        if not (masks and self.ring.modulus.bit_count() == 1):
            return [list(shares) for shares in (*masks, reduce(self.ring.subtract, masks, secrets))]
        last = np.empty(secrets.shape, np.uint64)
        for piece in pieces_of(secrets):
            np.subtract(secrets[piece], masks[0][piece], out=last[piece])  # On such a ring, it may wrap on the way.
            for mask in masks[1:]:
                last[piece] -= mask[piece]
        return [list(shares) for shares in (*masks, self.ring.reduce(last))]

    def reconstruct(self, shares: Mapping[int, Words]) -> Words:
        return self.add([shares[server] for server in range(self.servers)])


class Seeded(Additive):
    """This is additive sharing in which each mask travels as its 32-byte AES key. Secrecy is computational."""

    @property
    def random_words(self) -> int:
        return (self.servers - 1) * _SEED_WORDS

    @property
    def long_shares(self) -> int:
        return 1

    def is_share(self, payload: object) -> bool:
        return len(payload) == _SEED_WORDS * _WORD.itemsize if isinstance(payload, bytes) else self.is_vector(payload)

    def as_linear(self, length: int) -> Scheme:
        return Additive(self.ring, self.servers, self.threshold, length)  # A seed stands for a mask.

    def split(self, secrets: Words, randomness: Words) -> Shares:
        seeds = [[seed.tobytes() for seed in row.reshape(-1, _SEED_WORDS)] for row in randomness]
        return [*zip(*seeds, strict=True), list(map(self._without_masks, secrets, seeds))]

    def _without_masks(self, secret: Words, seeds: Sequence[bytes]) -> Words:
        share = secret.copy()
        for piece, mask in chain.from_iterable(keystream_beside(share, seed) for seed in seeds):
            piece -= mask
        return self.ring.reduce(share)


class Shamir(Scheme):
    """Server i gets the value at i + 1 of a random polynomial whose value at 0 is the secret."""

    usual_ring = PrimeField()

    @classmethod
    def ring_of(cls, bits: int) -> Ring:
        return cls.usual_ring if bits == 64 else NarrowRing.field_of(bits)

    def split(self, secrets: Words, randomness: Words) -> Shares:
        values = piecewise(self._values_at_points, secrets, *self._masks(randomness))
        return [list(of_server) for of_server in values]

    def _values_at_points(self, *coefficients: Words) -> Words:
        """Takes the coefficients, lowest first, and returns [servers, rows, length]."""
        if len(coefficients) <= 3:  # A line or a parabola takes one or two additions from each point to the next.
            add, (start, slope, *square) = self.ring.add, coefficients
            rises: Iterable[Words] = repeat(slope, self.servers)
            if square:
                bend = add(square[0], square[0])
                rises = accumulate(repeat(bend, self.servers - 1), add, initial=add(slope, square[0]))
            return np.array(list(accumulate(rises, add, initial=start))[1:])
        powers = _vandermonde(self.servers, len(coefficients), self.ring.modulus)
        flat = [each.ravel() for each in coefficients]
        return weighted_sums(self.ring, powers, flat).reshape(self.servers, *coefficients[0].shape)

    def reconstruct(self, shares: Mapping[int, Words]) -> Words:
        if len(shares) < self.threshold:
            raise ValueError(f"{len(shares)} shares cannot open a sharing with threshold {self.threshold}")
        return self.interpolate(shares, 0)

    def interpolate(self, shares: Mapping[int, Words], point: int) -> Words:
        """Returns the value there of the polynomial through the first `threshold` shares."""
        chosen = tuple(sorted(shares)[: self.threshold])
        weights = _lagrange(chosen, point, self.ring.modulus)
        return piecewise(lambda *rows: weighted_sum(self.ring, weights, rows), *(shares[server] for server in chosen))

    def open_partly(self, shares: Mapping[int, Words]) -> Words:
        return replace(self, threshold=len(shares)).reconstruct(shares)


@lru_cache(maxsize=64)
def _vandermonde(points: int, terms: int, prime: int) -> Floats:
    return limbs_of([[pow(point, power, prime) for power in range(terms)] for point in range(1, points + 1)], prime)


@lru_cache(maxsize=256)
def _lagrange(servers: tuple[int, ...], point: int, prime: int) -> list[int]:
    def weight(server: int) -> int:
        others = [other for other in servers if other != server]
        denominator = math.prod(other - server for other in others)
        return math.prod(other + 1 - point for other in others) * pow(denominator, -1, prime) % prime

    return list(map(weight, servers))


def wrong_shares(scheme: Shamir, shares: Mapping[int, Words]) -> set[int] | None:
    """Returns the servers whose shares are wrong, or None if the redundant shares are too few to say which.

    Shamir shares are a Reed-Solomon code: one redundant share shows a wrong one, and two find it.
    """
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
    """Finds the recurrence by the algorithm of Berlekamp and Massey."""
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
