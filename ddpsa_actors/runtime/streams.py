"""Random streams, each a pure function of (seed, purpose, actor, nonce).

No stream has state, so noise never repeats, a resumed run needs no saved generator, and one more
draw for one purpose changes no other. With secret randomness, a key takes the seed's place in all but public draws.
"""

import hashlib
import hmac
import secrets
import struct
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from ddpsa_actors.arrays import CACHED_WORDS, Floats, Words
from ddpsa_actors.errors import SecretError
from ddpsa_actors.scenario.names import PARAMETER_SERVER

# Below this many words, setting up a cipher per actor costs more than the encryption.
_SHORT_STREAM = 2048
# A cipher that writes into a buffer asks for this much room past what it writes.
_SPARE_WORDS = 2
_ZEROS = memoryview(bytes(8 * CACHED_WORDS))
_BITS_OF_ONE = np.float64(1).view(np.uint64)
_KEY_BYTES = 32
# A checkpoint holds the next round's invitations, which follow from these. They hide no value.
_DRAWN_AHEAD = "cohort", "tag-key"
PUBLIC, SIMULATOR = "everyone", "simulator"
NO_SEED = "it asked for the seed, from which every other party's streams follow. Draw from self.setup.streams."


def nonce_of(round: int, local_step: int = 0, local_steps: int = 1) -> int:
    """Numbers the noisy releases of a run. Those before training, in negative rounds, get the highest numbers."""
    return ((round - 1) * local_steps + local_step + 1) % 2**32


class RandomSource(Protocol):
    """This is what noise and masks are drawn from: all of a run's streams, or the ones that a party owns.

    A party names a round, and its streams turn that into a nonce. The run's streams take the nonce in its place.
    """

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int, skip: int = 0) -> Words: ...

    def generator(self, purpose: str, actor: int = ..., round: int = 0) -> np.random.Generator: ...


class Streams:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self._block_ciphers: dict[str, CipherContext] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Streams, (self.seed,)  # A cipher cannot be pickled, and a worker can make its own.

    @property
    def public(self) -> "Streams":
        """Returns the streams of the draws that anyone may know."""
        return self

    def drawn_by(self, party: "Party") -> "Streams":
        """Returns the streams for a secret draw that this party is about to make."""
        return self

    def child(self, label: str) -> "Streams":
        """Returns independent streams of the same kind, for a further run."""
        return Streams(self.integer(label))

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int, skip: int = 0) -> Words:
        """Returns [actors, count] uniform 64-bit words, which follow the first `skip` of each actor's stream.

        A stream is AES-256-CTR from the counter (actor, round, 0).
        """
        if count >= _SHORT_STREAM or skip:
            words = np.empty((len(actors), count), np.uint64)
            for row, actor in zip(words, actors, strict=True):
                counter = modes.CTR(struct.pack(">IIQ", actor, round, skip // 2))
                cipher = Cipher(algorithms.AES(self._key(purpose)), counter).encryptor()
                cipher.update(_ZEROS[: 8 * (skip % 2)])
                most = max(0, count - _SPARE_WORDS)
                for start in range(0, most, CACHED_WORDS):
                    cipher.update_into(_ZEROS[: 8 * (most - start)], row[start:].view(np.uint8).data)
                row[most:] = np.frombuffer(cipher.update(_ZEROS[: 8 * (count - most)]), np.uint64)
            return words
        # Encrypting the counter blocks themselves gives the same keystream for all actors in one call.
        blocks = (count + 1) // 2
        counters = np.empty((len(actors), blocks, 2), ">u8")
        counters[:, :, 0] = np.array([actor << 32 | round for actor in actors], np.uint64)[:, None]
        counters[:, :, 1] = np.arange(blocks)
        return self.keyed_hash(purpose, counters).reshape(len(actors), 2 * blocks)[:, :count]

    def keyed_hash(self, purpose: str, pairs: Words) -> Words:
        """Returns two uniform words for each pair of words, end to end. They depend on no other pair."""
        if purpose not in self._block_ciphers:
            self._block_ciphers[purpose] = Cipher(algorithms.AES(self._key(purpose)), modes.ECB()).encryptor()
        return np.frombuffer(self._block_ciphers[purpose].update(pairs.tobytes()), "<u8")

    def generator(self, purpose: str, actor: int = 0, round: int = 0) -> np.random.Generator:
        """Returns a NumPy generator, for distributions that take a varying number of words per draw."""
        return np.random.default_rng(int.from_bytes(self._key(f"{purpose}/{actor}/{round}")))

    def integer(self, label: str) -> int:
        """Returns 63 bits to seed another library's generator with."""
        return int.from_bytes(self._key(label)[:8]) >> 1

    def torch_seed(self, label: str, round: int = 0) -> int:
        """Returns a seed for torch's generator, which is as long as these streams are hard to guess.

        `round` is the one that the label names, if it names any.
        """
        return self.integer(label)

    def chances(self, label: str) -> list[float]:
        """Returns four uniform numbers in [0, 1) for one event, such as one message's journey."""
        return [(word >> 11) * 2.0**-53 for word in struct.unpack(">4Q", self._key(label))]

    def _key(self, purpose: str) -> bytes:
        return hashlib.sha256(f"{self.seed}/{purpose}".encode()).digest()


class Key(NamedTuple):
    """All secret draws of a run follow from its key."""

    first: bytes
    renewals: tuple[tuple[int, bytes], ...] = ()
    """Each is a round, and the secret of the rounds after it."""

    @classmethod
    def fresh(cls) -> "Key":
        return cls(secrets.token_bytes(_KEY_BYTES))

    def renewed_after(self, round: int) -> "Key":
        """Returns a key with other noise after that round. Correlated noise still needs that of the rounds before."""
        earlier = (each for each in self.renewals if each[0] < round)
        return Key(self.first, (*earlier, (round, secrets.token_bytes(_KEY_BYTES))))

    def __repr__(self) -> str:
        return "Key(...)"


class SecretStreams(Streams):
    """These streams follow from a key that nobody can guess, and every one of them is a cipher's keystream."""

    def __init__(self, seed: int, key: Key) -> None:
        super().__init__(seed)
        self._secret, self._public = key, Streams(seed)
        self._renewed = [(round, SecretStreams(seed, Key(each))) for round, each in reversed(key.renewals)]

    def __reduce__(self) -> tuple[Any, ...]:
        return SecretStreams, (self.seed, self._secret)

    @property
    def public(self) -> Streams:
        return self._public

    def child(self, label: str) -> Streams:
        return SecretStreams(self._public.integer(label), Key(self._key(f"child/{label}")))

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int, skip: int = 0) -> Words:
        return Streams.words(self._in_force(purpose, round), purpose, actors, round, count, skip)

    def generator(self, purpose: str, actor: int = 0, round: int = 0) -> np.random.Generator:
        """Returns a NumPy generator on ChaCha20, since the state of NumPy's own can be worked out from its output."""
        from randomgen import ChaCha

        key = int.from_bytes(self._in_force(purpose, round)._key(f"{purpose}/{actor}/{round}"), "little")
        return np.random.Generator(ChaCha(key=key, rounds=20))

    def torch_seed(self, label: str, round: int = 0) -> int:
        return int.from_bytes(self._in_force(label, round)._key(label))

    def _in_force(self, purpose: str, round: int) -> Streams:
        if self._renewed and purpose.partition("/")[0] not in _DRAWN_AHEAD:
            return next((streams for last, streams in self._renewed if round > last), self)
        return self

    def _key(self, purpose: str) -> bytes:
        return hmac.digest(self._secret.first, purpose.encode(), "sha256")


def streams_of(seed: int, key: Key | None) -> Streams:
    return Streams(seed) if key is None else SecretStreams(seed, key)


def keystream_beside(vector: Words, key: bytes, counter: bytes = bytes(16)) -> Iterator[tuple[Words, Words]]:
    """Yields each piece of `vector` with as many words of AES-CTR, so that a long stream is never held whole."""
    cipher = Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()
    buffer = np.empty(min(len(vector), CACHED_WORDS) + _SPARE_WORDS, np.uint64)
    for start in range(0, len(vector), CACHED_WORDS):
        piece = vector[start : start + CACHED_WORDS]
        cipher.update_into(_ZEROS[: piece.nbytes], buffer.view(np.uint8).data)
        yield piece, buffer[: len(piece)]


def uniforms(words: Words) -> Floats:
    """Numbers strictly between 0 and 1, from each word's top 52 bits."""
    bits = words >> np.uint64(12)
    bits |= _BITS_OF_ONE  # They are now the fraction of a float from 1 up to 2.
    numbers = bits.view(np.float64)
    numbers -= 1 - 2.0**-53
    return numbers


@dataclass(slots=True)
class Party:
    """This is one party, or the clients of the batch that is being computed."""

    role: str
    indices: Collection[int]

    def require_own(self, indices: Collection[int], what: str) -> None:
        if indices is not self.indices and (others := set(indices).difference(self.indices)):
            raise SecretError(f"it asked for {what} of {self.role}-{min(others)}, which is another party.")


Permit = Callable[[Party, str, Sequence[int] | None], Streams]


class PartyStreams:
    """These are a party's own streams, and asking for another's is an error.

    A draw that names no index is public: every party that asks for it gets the same.
    """

    __slots__ = ("_nonce", "_party", "_permit")

    def __init__(self, party: Party, permit: Permit, nonce: Callable[[int], int]) -> None:
        self._party, self._permit, self._nonce = party, permit, nonce

    @contextmanager
    def under(self, nonce: Callable[[int], int]) -> Iterator[None]:
        """Gives a round other nonces for a while, so that each local step has fresh draws, a user's own too."""
        usual, self._nonce = self._nonce, nonce
        try:
            yield
        finally:
            self._nonce = usual

    def words(self, purpose: str, actors: Sequence[int], round: int, count: int, skip: int = 0) -> Words:
        return self._permit(self._party, purpose, actors).words(purpose, actors, self._nonce(round), count, skip)

    def generator(self, purpose: str, actor: int | None = None, round: int = 0) -> np.random.Generator:
        streams = self._permit(self._party, purpose, None if actor is None else [actor])
        return streams.generator(purpose, actor or 0, self._nonce(round))

    def integer(self, label: str) -> int:
        return self._permit(self._party, label, None).integer(label)

    def chances(self, label: str) -> list[float]:
        return self._permit(self._party, label, None).chances(label)

    @property
    def seed(self) -> NoReturn:
        raise SecretError(NO_SEED)


def permit_over(streams: Streams, built_in_owners: Mapping[str, str], simulator_labels: Container[str]) -> Permit:
    """Returns the check of who may draw what. It is a closure, so that no attribute of a party leads to `streams`.

    Client 0 and server 0 have the same index, so only one role may draw for each purpose. A new purpose goes to the
    role that uses it first.
    """
    owners = dict(built_in_owners)

    def permit(party: Party, purpose: str, actors: Sequence[int] | None) -> Streams:
        name = purpose.partition("/")[0]
        if actors is None and name in simulator_labels:
            raise SecretError(_not_its_own(name, SIMULATOR))
        asker = PUBLIC if actors is None and name not in built_in_owners else party.role
        if (owner := owners.setdefault(name, asker)) != asker:
            raise SecretError(_not_its_own(name, owner))
        if asker not in (PUBLIC, PARAMETER_SERVER):
            party.require_own([0] if actors is None else actors, f"the {name!r} stream")
        return streams.public if asker == PUBLIC else streams.drawn_by(party)

    return permit


def _not_its_own(purpose: str, owner: str) -> str:
    if owner == PUBLIC:
        return f"it asked for a stream of its own, but {purpose!r} is public: it was drawn without an index."
    return (
        f"it asked for the {purpose!r} stream, which belongs to another party (the {owner.replace('-', ' ')}). "
        "A party draws under its own index, and for a purpose that no other role uses."
    )
