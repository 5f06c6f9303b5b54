"""The cryptography of SecAgg+: key agreement, sealed Shamir shares, and masks. It knows nothing of actors."""

import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from ddpsa_actors.arrays import Words
from ddpsa_actors.sharing.rings import Ring
from ddpsa_actors.sharing.schemes import Shamir

KEY_BYTES = SHARE_BYTES = 32
SEALED_BYTES = 2 * SHARE_BYTES + 16
_KEY_WORDS = KEY_BYTES // 8
_PIECE_BYTES = 1 << 17
_ZEROS = memoryview(bytes(_PIECE_BYTES))
_FROM_ZERO, _SHA256 = modes.CTR(bytes(16)), SHA256()


class Mask(NamedTuple):
    """A mask is the AES-CTR keystream of a key, which is added to a vector or taken from it."""

    key: bytes
    is_added: bool

    def undone(self) -> "Mask":
        return Mask(self.key, not self.is_added)


class MaskKey:
    """This is a client's secret key for masks, which the client holds or which was rebuilt from shares."""

    def __init__(self, owner: int, secret: bytes) -> None:
        self._owner, self._key = owner, X25519PrivateKey.from_private_bytes(secret)

    @property
    def public(self) -> bytes:
        return self._key.public_key().public_bytes_raw()

    def mask_with(self, neighbour: int, its_public_keys: bytes) -> Mask:
        """Returns the mask that the owner applies for that neighbour. The neighbour applies its opposite."""
        return Mask(_agreed(self._key, its_public_keys[:KEY_BYTES], b"mask"), self._owner < neighbour)


@dataclass(frozen=True)
class RoundSecrets:
    """These are one client's secrets for one round. Each is four elements of Shamir's field, so its shares are too."""

    client: int
    nonce: int
    seed: bytes
    mask_secret: bytes
    sealing_secret: bytes

    RANDOM_WORDS = 3 * _KEY_WORDS

    @classmethod
    def of(cls, client: int, nonce: int, randomness: Words) -> "RoundSecrets":
        return cls(client, nonce, *(each.tobytes() for each in Shamir.usual_ring.reduce(randomness).reshape(3, -1)))

    @cached_property
    def mask_key(self) -> MaskKey:
        return MaskKey(self.client, self.mask_secret)

    @cached_property
    def _sealing_key(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(self.sealing_secret)

    def public_keys(self) -> bytes:
        return self.mask_key.public + self._sealing_key.public_key().public_bytes_raw()

    def channel_to(self, neighbour: int, its_public_keys: bytes) -> "Channel":
        key = _agreed(self._sealing_key, its_public_keys[KEY_BYTES:], b"seal")
        return Channel(key, self.client, neighbour, self.nonce)

    def shares(self, scheme: Shamir, randomness: Words) -> list[bytes]:
        """Returns for each holder its share of the seed and its share of the mask key, end to end."""
        secrets = np.frombuffer(self.seed + self.mask_secret, np.uint64)[None]
        return [scheme.expand(of_holder[0]).tobytes() for of_holder in scheme.split(secrets, randomness)]


class Channel(NamedTuple):
    """A channel is AES-GCM between two neighbours. Its IV names the direction, so the two never use the same."""

    key: bytes
    own: int
    other: int
    nonce: int

    def seal(self, shares: bytes) -> bytes:
        return AESGCM(self.key).encrypt(struct.pack(">III", self.own, self.other, self.nonce), shares, None)

    def open(self, sealed: bytes) -> tuple[bytes, bytes] | None:
        """Returns the shares of the neighbour's seed and mask key, or None if they were changed on the way."""
        try:
            shares = AESGCM(self.key).decrypt(struct.pack(">III", self.other, self.own, self.nonce), sealed, None)
        except InvalidTag:
            return None
        return shares[:SHARE_BYTES], shares[SHARE_BYTES:]


def sharing_among(holders: int, threshold: int) -> Shamir:
    return Shamir(Shamir.usual_ring, holders, threshold, 2 * _KEY_WORDS)


def rebuilt(shares: Mapping[str, bytes], holders: Sequence[str], threshold: int) -> bytes | None:
    """Returns a secret from its shares by holder, or None if they are too few. `holders` are all who were given one."""
    words = {place: np.frombuffer(shares[name], np.uint64) for place, name in enumerate(holders) if name in shares}
    return sharing_among(len(holders), threshold).reconstruct(words).tobytes() if len(words) >= threshold else None


def with_masks(vector: Words, masks: Sequence[Mask], ring: Ring) -> Words:
    """Returns the vector with these masks applied, on a ring whose size is a power of two.

    It works in the narrowest type that holds the ring, piece by piece, so that no mask leaves the processor's cache.
    """
    masked = vector.astype(np.min_scalar_type(ring.modulus - 1))
    streams = [(Cipher(algorithms.AES(key), _FROM_ZERO).encryptor(), is_added) for key, is_added in masks]
    buffer, step = bytearray(min(masked.nbytes, _PIECE_BYTES) + 15), _PIECE_BYTES // masked.itemsize
    for start in range(0, len(masked), step):
        piece = masked[start : start + step]
        keystream, zeros = np.frombuffer(buffer, masked.dtype, len(piece)), _ZEROS[: piece.nbytes]
        for stream, is_added in streams:
            stream.update_into(zeros, buffer)
            (np.add if is_added else np.subtract)(piece, keystream, out=piece)
    return ring.reduce(masked.astype(np.uint64, copy=False))


def _agreed(own: X25519PrivateKey, other: bytes, purpose: bytes) -> bytes:
    return HKDF(_SHA256, KEY_BYTES, None, purpose).derive(own.exchange(X25519PublicKey.from_public_bytes(other)))
