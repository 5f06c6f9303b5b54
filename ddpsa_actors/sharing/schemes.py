"""Secret-sharing schemes. All are linear: the sums of shares are shares of the sum."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.runtime.streams import fill_keystream
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.rings import PrimeField, Ring, WordRing

Payload = Words | bytes
"""A share as it is sent: a vector, or the seed of one."""

Shares = list[Sequence[Payload]]
"""Indexed [server][row]."""

_SEED_WORDS = 4
_WORDS_SUMMED_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Scheme(ABC):
    ring: Ring
    servers: int
    threshold: int
    """Servers needed to open a secret. Fewer learn nothing."""
    length: int

    @property
    def random_words(self) -> int:
        """How many uniform words `split` needs for each secret."""
        return (self.threshold - 1) * self.length

    @abstractmethod
    def split(self, secrets: Words, randomness: Words) -> Shares:
        """Shares each row of `secrets`."""

    @abstractmethod
    def reconstruct(self, shares: Mapping[int, Words]) -> Words:
        """The secret, from at least `threshold` shares keyed by server index."""

    def expand(self, payload: Payload) -> Words:
        if not isinstance(payload, bytes):
            return payload
        vector = np.empty(self.length, np.uint64)
        fill_keystream(vector, payload)
        return self.ring.reduce(vector)

    def add(self, payloads: Sequence[Payload]) -> Words:
        total = np.zeros(self.length, np.uint64)
        step = max(1, _WORDS_SUMMED_AT_ONCE // self.length)
        for start in range(0, len(payloads), step):
            vectors = [self.expand(payload) for payload in payloads[start : start + step]]
            total = self.ring.add(total, vectors[0] if step == 1 else self.ring.total(np.array(vectors)))
        return total

    def _masks(self, randomness: Words) -> list[Words]:
        masks = self.ring.reduce(randomness)
        return [masks[:, start : start + self.length] for start in range(0, self.random_words, self.length)]


class Additive(Scheme):
    """Uniform masks for all servers but the last, which gets the secret minus the masks."""

    def split(self, secrets: Words, randomness: Words) -> Shares:
        masks = self._masks(randomness)
        for mask in masks:
            secrets = self.ring.subtract(secrets, mask)
        return [list(shares) for shares in (*masks, secrets)]

    def reconstruct(self, shares: Mapping[int, Words]) -> Words:
        return self.add([shares[server] for server in range(self.servers)])


class Seeded(Additive):
    """Additive sharing in which each mask travels as its 32-byte AES key. Secrecy is computational."""

    @property
    def random_words(self) -> int:
        return (self.servers - 1) * _SEED_WORDS

    def split(self, secrets: Words, randomness: Words) -> Shares:
        seeds = [[seed.tobytes() for seed in row.reshape(-1, _SEED_WORDS)] for row in randomness]
        last = [self.ring.subtract(secret, self.add(own)) for secret, own in zip(secrets, seeds, strict=True)]
        return [*zip(*seeds, strict=True), last]


class Shamir(Scheme):
    """Server i gets the value at i + 1 of a random polynomial whose value at 0 is the secret."""

    def split(self, secrets: Words, randomness: Words) -> Shares:
        *lower, leading = secrets, *self._masks(randomness)
        shares: Shares = []
        for point in range(1, self.servers + 1):
            value = leading
            for coefficient in reversed(lower):
                value = self.ring.add(self.ring.scale(value, point), coefficient)
            shares.append(list(value))
        return shares

    def reconstruct(self, shares: Mapping[int, Words]) -> Words:
        if len(shares) < self.threshold:
            raise ValueError(f"{len(shares)} shares cannot open a sharing with threshold {self.threshold}")
        chosen = sorted(shares)[: self.threshold]
        return self.add([self.ring.scale(shares[server], self._lagrange(server, chosen)) for server in chosen])

    def _lagrange(self, server: int, chosen: list[int]) -> int:
        others = [other for other in chosen if other != server]
        denominator = math.prod(other - server for other in others)
        return math.prod(other + 1 for other in others) * pow(denominator, -1, self.ring.modulus)


def scheme_for(scenario: Scenario, length: int) -> Scheme | None:
    servers = scenario.servers
    match scenario.sharing.scheme:
        case "additive":
            return Additive(WordRing(), servers, servers, length)
        case "seeded":
            return Seeded(WordRing(), servers, servers, length)
        case "shamir":
            return Shamir(PrimeField(), servers, scenario.sharing.threshold or servers, length)
        case "none":
            return None
