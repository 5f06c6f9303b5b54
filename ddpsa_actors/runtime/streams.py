"""Random streams, each a pure function of (seed, purpose, actor, round).

No stream has state, so noise never repeats, a resumed run needs no saved generator, and one more
draw for one purpose changes no other.
"""

import hashlib
import struct
from collections.abc import Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from ddpsa_actors.arrays import Floats, Words

# Below this many words, setting up a cipher per actor costs more than the encryption.
_SHORT_STREAM = 2048
_ZEROS = memoryview(bytes(1 << 18))


class Streams:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._block_ciphers: dict[str, CipherContext] = {}

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int) -> Words:
        """[actors, count] uniform 64-bit words: AES-256-CTR from the counter (actor, round, 0)."""
        if count >= _SHORT_STREAM:
            words = np.empty((len(actors), count), np.uint64)
            for row, actor in zip(words, actors, strict=True):
                fill_keystream(row, self._key(purpose), struct.pack(">IIQ", actor, round, 0))
            return words
        # Encrypting the counter blocks themselves gives the same keystream for all actors in one call.
        blocks = (count + 1) // 2
        counters = np.empty((len(actors), blocks, 2), ">u8")
        counters[:, :, 0] = np.array([actor << 32 | round for actor in actors], np.uint64)[:, None]
        counters[:, :, 1] = np.arange(blocks)
        if purpose not in self._block_ciphers:
            self._block_ciphers[purpose] = Cipher(algorithms.AES(self._key(purpose)), modes.ECB()).encryptor()
        keystream = self._block_ciphers[purpose].update(counters.tobytes())
        return np.frombuffer(keystream, "<u8").reshape(len(actors), 2 * blocks)[:, :count]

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


def fill_keystream(out: Words, key: bytes, counter: bytes = bytes(16)) -> None:
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
    target = out.data.cast("B")
    for start in range(0, len(target), len(_ZEROS)):
        part = target[start : start + len(_ZEROS)]
        part[:] = cipher.update(_ZEROS[: len(part)])


def uniforms(words: Words) -> Floats:
    """Numbers strictly between 0 and 1, from each word's top 52 bits."""
    return ((words >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52
