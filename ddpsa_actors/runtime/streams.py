"""Random streams, each a pure function of (seed, purpose, actor, round).

No stream has state, so noise never repeats, a resumed run needs no saved generator, and one more
draw for one purpose changes no other.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from ddpsa_actors.arrays import CACHED_WORDS, Floats, Words

# Below this many words, setting up a cipher per actor costs more than the encryption.
_SHORT_STREAM = 2048
_ZEROS = memoryview(bytes(8 * CACHED_WORDS))


class RandomSource(Protocol):
    """What noise and masks are drawn from: all of a run's streams, or the ones that a party owns."""

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int) -> Words: ...

    def generator(self, purpose: str, actor: int = ..., round: int = 0) -> np.random.Generator: ...


class Streams:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._block_ciphers: dict[str, CipherContext] = {}

    def __reduce__(self) -> tuple[type["Streams"], tuple[int]]:
        return Streams, (self.seed,)  # A cipher cannot be pickled, and a worker can make its own.

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int) -> Words:
        """[actors, count] uniform 64-bit words: AES-256-CTR from the counter (actor, round, 0)."""
        if count >= _SHORT_STREAM:
            words = np.empty((len(actors), count), np.uint64)
            for row, actor in zip(words, actors, strict=True):
                for piece, keystream in keystream_beside(row, self._key(purpose), struct.pack(">IIQ", actor, round, 0)):
                    piece[:] = keystream
            return words
        # Encrypting the counter blocks themselves gives the same keystream for all actors in one call.
        blocks = (count + 1) // 2
        counters = np.empty((len(actors), blocks, 2), ">u8")
        counters[:, :, 0] = np.array([actor << 32 | round for actor in actors], np.uint64)[:, None]
        counters[:, :, 1] = np.arange(blocks)
        if purpose not in self._block_ciphers:
            self._block_ciphers[purpose] = Cipher(algorithms.AES(self._key(purpose)), modes.ECB()).encryptor()
        encrypted = self._block_ciphers[purpose].update(counters.tobytes())
        return np.frombuffer(encrypted, "<u8").reshape(len(actors), 2 * blocks)[:, :count]

    def generator(self, purpose: str, actor: int = 0, round: int = 0) -> np.random.Generator:
        """For distributions that take a varying number of words per draw."""
        return np.random.default_rng(int.from_bytes(self._key(f"{purpose}/{actor}/{round}")))

    def integer(self, label: str) -> int:
        """63 bits to seed another library's generator with."""
        return int.from_bytes(self._key(label)[:8]) >> 1

    def chances(self, label: str) -> list[float]:
        """Four uniform numbers in [0, 1) for one event, such as one message's journey."""
        return [(word >> 11) * 2.0**-53 for word in struct.unpack(">4Q", self._key(label))]

    def _key(self, purpose: str) -> bytes:
        return hashlib.sha256(f"{self.seed}/{purpose}".encode()).digest()


def keystream_beside(vector: Words, key: bytes, counter: bytes = bytes(16)) -> Iterator[tuple[Words, Words]]:
    """Each piece of `vector` with as many words of AES-CTR, so that a long stream is never held whole."""
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
    for start in range(0, len(vector), CACHED_WORDS):
        piece = vector[start : start + CACHED_WORDS]
        yield piece, np.frombuffer(cipher.update(_ZEROS[: piece.nbytes]), "<u8")


def uniforms(words: Words) -> Floats:
    """Numbers strictly between 0 and 1, from each word's top 52 bits."""
    return ((words >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
