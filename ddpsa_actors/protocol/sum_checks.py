"""How the parameter server opens the servers' sums: on trust, against tags, or against spare sums."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.protocol.messages import ShareSum
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.sharing.correction import wrong_shares
from ddpsa_actors.sharing.mac import KEY_BYTES, TAGS, linear_mac
from ddpsa_actors.sharing.schemes import Scheme, Shamir


class Opened(NamedTuple):
    total: Words | None
    objection: str | None = None
    """What was found wrong. Without a total, the round aborts with it."""
    accused: tuple[int, ...] = ()


@dataclass(frozen=True)
class OnTrust:
    scheme: Scheme

    @property
    def needed(self) -> int:
        """The fewest sums from which a round is released."""
        return self.scheme.threshold

    @property
    def tag_scheme(self) -> Scheme | None:
        return None

    def awaited(self, asked: int) -> int:
        return self.needed

    def key(self, streams: RandomSource, round: int) -> bytes | None:
        return None

    def opened(self, sums: Mapping[int, ShareSum], key: bytes | None) -> Opened:
        return Opened(self.scheme.reconstruct({server: each.payload for server, each in sums.items()}))


class ByTags(OnTrust):
    @cached_property
    def tag_scheme(self) -> Scheme:
        return self.scheme.as_linear(TAGS)

    def key(self, streams: RandomSource, round: int) -> bytes:
        return streams.words("tag-key", [0], round, KEY_BYTES // 8).tobytes()

    def opened(self, sums: Mapping[int, ShareSum], key: bytes | None) -> Opened:
        total, tags = (
            super().opened(sums, key).total,
            {server: each.tags for server, each in sums.items() if each.tags is not None},
        )
        assert total is not None
        assert key is not None
        if len(tags) == len(sums) and np.array_equal(
            self.tag_scheme.reconstruct(tags), linear_mac(total[None], key, self.scheme.ring)[0]
        ):
            return Opened(total)
        return Opened(None, "the sum does not match its tags, so a server or a client cheated")


@dataclass(frozen=True)
class BySpareSums(OnTrust):
    scheme: Shamir

    @property
    def needed(self) -> int:
        return self.scheme.threshold + 1

    def awaited(self, asked: int) -> int:
        return asked

    def opened(self, sums: Mapping[int, ShareSum], key: bytes | None) -> Opened:
        wrong = wrong_shares(self.scheme, {server: each.payload for server, each in sums.items()})
        if wrong is None:
            return Opened(None, "the sums disagree, and there are too few spare ones to say which is wrong")
        total = super().opened({server: each for server, each in sums.items() if server not in wrong}, key).total
        return Opened(total, "some sums were wrong, and were corrected" if wrong else None, tuple(sorted(wrong)))
