"""PINE proves a bound on a vector's L2 norm to servers that see only shares (Rothblum et al., USENIX Security 2024).

This is Pine64HmacSha256Aes128 of draft-chen-cfrg-vdaf-pine-02. The client shows that the sum of squares is small in the
field, and that random sums of the values are small too, so that the squares cannot have wrapped around it.

    public, shares = shard(pine, x, nonce, rand)                                    # the client
    queried = [query(pine, j, key, nonce, public, shares[j]) for j in servers]      # each server
    is_accepted = decide(pine, [each.message for each in queried]) == queried[j].seeds
    total = aggregate(each server's `share` of the accepted clients)

Server 0 is the leader, which gets vectors. The helpers get seeds.
"""

import hmac
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes

from ddpsa_actors.arrays import Ints, Words
from ddpsa_actors.sharing import goldilocks
from ddpsa_actors.sharing.goldilocks import FIELD, Q, inner, powers, words

SEED_BYTES = 32
_ALGORITHM = 0xFFFF1004
_FOUR_ENTRIES = np.array([-1.0, 0.0, 0.0, 1.0])[(np.arange(256)[:, None] >> np.arange(0, 8, 2)) & 3]
"""The entries of a test vector that each byte stands for."""
_BYTES_AT_ONCE = 1 << 14
_ROWS_OF_BITS = 63


class _Use(IntEnum):
    MEASUREMENT_SHARE = 1
    PROOF_SHARE = 2
    JOINT_RANDOMNESS = 3
    WIRE_SEEDS = 4
    QUERY_POINTS = 5
    VERIFICATION_SEED = 6
    VERIFICATION_PART = 7
    TEST_VECTORS = 8
    WRAPAROUND_SEED = 9
    WRAPAROUND_PART = 10


@dataclass(frozen=True)
class Circuit:
    """A circuit calls one gadget on each row of a table, whose columns are its wires."""

    wires: int
    calls: tuple[int, ...]
    """How many calls each of its parts takes. The outputs of a part's calls are summed."""
    squares: bool
    """Whether the gadget is the sum of its inputs' squares, and not of the products of neighbouring pairs."""

    @cached_property
    def order(self) -> int:
        return 1 << sum(self.calls).bit_length()

    @property
    def proof_length(self) -> int:
        return self.wires + 2 * self.order - 1

    def table(self, seeds: Words, parts: Sequence[Words]) -> Words:
        table, row = np.zeros((self.order, self.wires), np.uint64), 1
        table[0] = seeds
        for inputs, calls in zip(parts, self.calls, strict=True):
            table[row:].ravel()[: inputs.size], row = inputs.ravel(), row + calls
        return table

    def prove(self, seeds: Words, parts: Sequence[Words]) -> Words:
        """Returns the wire seeds, and the coefficients of the gadget applied to the polynomials of the wires."""
        table = self.table(seeds, parts)
        if self.squares:  # The values are small, and only the seeds' row needs long products.
            gram = np.empty((self.order, self.order), np.uint64)
            gram[1:, 1:] = FIELD.dot(table[1:], table[1:].T)
            gram[0] = gram[:, 0] = FIELD.dot(table[:1], table.T)[0]
        else:
            gram = FIELD.dot(table[:, ::2], table[:, 1::2].T)
        return np.concatenate([seeds, words(goldilocks.sum_of_products(gram))])

    def query(self, proof: Words, parts: Sequence[Words], point: int) -> tuple[list[int], list[int]]:
        """Returns shares of each part's sum, and of the wires and the gadget at the point."""
        if pow(point, self.order, Q) == 1:
            raise ValueError("the query point is a root of unity, and would open a row of the table")
        weights, gadget = words([goldilocks.lagrange_weights(self.order, point)]), proof[self.wires :].tolist()
        at_point = FIELD.dot(weights, self.table(proof[: self.wires], parts))[0].tolist()
        return [inner(gadget, each) for each in self._sums_of_calls], [*at_point, goldilocks.value_at(gadget, point)]

    def accepts(self, answer: Sequence[int]) -> bool:
        output, *wires, gadget = answer
        return output == 0 and gadget == (inner(wires, wires) if self.squares else inner(wires[::2], wires[1::2]))

    @cached_property
    def _sums_of_calls(self) -> list[list[int]]:
        """For each part, it has the weights that take the gadget's coefficients to the sum of that part's outputs."""
        roots, ends = words(goldilocks.roots_of_unity(self.order)), np.cumsum([1, *self.calls])
        exponents = (np.outer(np.arange(*each), np.arange(self.order)) for each in pairwise(ends))
        return [2 * FIELD.total(roots[each % self.order]).tolist() for each in exponents]


@dataclass(frozen=True)
class Pine:
    """These are the public parameters. `bound` is on the L2 norm, in quantisation units."""

    dimension: int
    bound: int
    servers: int
    norm_chunk: int
    bits_chunk: int
    alpha: float = 8.7
    checks: int = 100
    successes: int = 100
    norm_proofs: int = 1
    bits_proofs: int = 2

    def __post_init__(self) -> None:
        if not (3 * self.bound**2 + 2 < Q and 2600 * self.window <= Q and self.window**2 <= 4000 * Q):
            raise ValueError(f"a bound of {self.bound:,} is too large for the field")

    @classmethod
    def sized_for(cls, dimension: int, bound: int, servers: int) -> "Pine":
        """Returns the parameters whose chunks make the proofs short."""
        order = 2 ** max(1, round(math.log2(dimension / 2) / 2))
        rough = cls(dimension, bound, servers, -(-dimension // (order - 1)), 1)
        return cls(dimension, bound, servers, rough.norm_chunk, -(-(rough.bits + rough.checks) // (_ROWS_OF_BITS - 1)))

    @property
    def norm_bits(self) -> int:
        return (self.bound**2).bit_length()

    @property
    def window(self) -> int:
        """Returns W. A random sum of the values passes its check if it is above -W and at most W."""
        return 1 << math.ceil(self.alpha * self.bound).bit_length()

    @property
    def bits(self) -> int:
        return 2 * self.norm_bits + self.checks * (self.window.bit_length() + 1)

    @cached_property
    def circuits(self) -> list[Circuit]:
        """Returns the circuit of each proof: first those of the norm, and then those of the bits."""
        of_norm = Circuit(self.norm_chunk, (-(-self.dimension // self.norm_chunk),), squares=True)
        calls = -(-self.bits // self.bits_chunk), -(-self.checks // self.bits_chunk)
        return [of_norm] * self.norm_proofs + [Circuit(2 * self.bits_chunk, calls, squares=False)] * self.bits_proofs

    @property
    def proofs_length(self) -> int:
        return sum(each.proof_length for each in self.circuits)

    @property
    def random_bytes(self) -> int:
        return (4 * self.servers - 1) * SEED_BYTES

    @property
    def message_bytes(self) -> int:
        return 8 * sum(each.wires + 2 for each in self.circuits) + 2 * SEED_BYTES

    def share_bytes(self, server: int) -> int:
        return 4 * SEED_BYTES if server else 8 * (self.dimension + self.bits + self.proofs_length) + 2 * SEED_BYTES


class Queried(NamedTuple):
    message: bytes
    """What the server sends to the others."""
    seeds: bytes
    """What `decide` must return for this server to accept."""
    share: Words
    """Its share of the vector."""


def shard(pine: Pine, x: Words, nonce: bytes, rand: bytes) -> tuple[bytes, list[bytes]]:
    """Returns the public share and each server's share of a vector of field elements, with its proofs.

    A vector past the bound gets the proofs that the same steps give, and the servers reject them.
    """
    *of_helpers, of_leader = _cut(rand, 4 * SEED_BYTES)
    *leader_blinds, prover_seed = _cut(of_leader, SEED_BYTES)
    blinds = [leader_blinds, *(_cut(each, SEED_BYTES)[2:] for each in of_helpers)]
    helpers = [_helper_shares(pine, server, each) for server, each in enumerate(of_helpers, 1)]
    masks = reduce(FIELD.add, (measurement for measurement, _ in helpers))

    def parts(use: _Use, blind: int, start: Words) -> list[bytes]:
        shares = [FIELD.subtract(start, masks[: len(start)]), *(each[: len(start)] for each, _ in helpers)]
        return [_part(blinds[server][blind], use, server, nonce, each) for server, each in enumerate(shares)]

    measurement = np.concatenate([x, norm_bits(pine, x)])
    wraparound_parts = parts(_Use.WRAPAROUND_PART, 0, measurement)
    sums = random_sums(pine, _joint_seed(_Use.WRAPAROUND_SEED, wraparound_parts), x)
    measurement = np.concatenate([measurement, wraparound_bits(pine, sums)])
    verification_parts = parts(_Use.VERIFICATION_PART, 1, measurement)
    joint = _joint_randomness(pine, _joint_seed(_Use.VERIFICATION_SEED, verification_parts))

    seeds = _split(wire_seeds(pine, prover_seed), [each.wires for each in pine.circuits])
    inputs = _gadget_inputs(pine, measurement, sums, joint, one=1)
    proofs = np.concatenate(list(map(Circuit.prove, pine.circuits, seeds, inputs)))
    leader = FIELD.subtract(measurement, masks), reduce(FIELD.subtract, (each for _, each in helpers), proofs)
    return b"".join(wraparound_parts + verification_parts), [
        b"".join([*map(np.ndarray.tobytes, leader), *leader_blinds]),
        *of_helpers,
    ]


def query(pine: Pine, server: int, verify_key: bytes, nonce: bytes, public: bytes, share: bytes) -> Queried:
    """Returns one server's part in checking one client. It raises ValueError for a share that is malformed."""
    if len(share) != pine.share_bytes(server) or len(public) != 2 * pine.servers * SEED_BYTES:
        raise ValueError("a share has the wrong length")
    measurement, proofs = _helper_shares(pine, server, share) if server else _leader_shares(pine, share)
    (wraparound_blind, verification_blind), parts = _cut(share[-2 * SEED_BYTES :], SEED_BYTES), _cut(public, SEED_BYTES)
    x, start = measurement[: pine.dimension], measurement[: pine.dimension + 2 * pine.norm_bits]
    # The client is not believed about this server's own parts.
    parts[server] = _part(wraparound_blind, _Use.WRAPAROUND_PART, server, nonce, start)
    parts[pine.servers + server] = _part(verification_blind, _Use.VERIFICATION_PART, server, nonce, measurement)
    seeds = _joint_seeds(parts[: pine.servers], parts[pine.servers :])
    sums, joint = random_sums(pine, seeds[:SEED_BYTES], x), _joint_randomness(pine, seeds[SEED_BYTES:])

    one, bits, answers = pow(pine.servers, -1, Q), measurement[pine.dimension :], []
    places = [1 << place for place in range(pine.norm_bits)]
    norm, rest = (inner(bits[start:][: pine.norm_bits].tolist(), places) for start in (0, pine.norm_bits))
    passes = sum(bits[2 * pine.norm_bits :].reshape(pine.checks, -1)[:, -1].tolist())
    for circuit, proof, inputs, point, randomness in zip(
        pine.circuits,
        _split(proofs, [each.proof_length for each in pine.circuits]),
        _gadget_inputs(pine, measurement, sums, joint, one),
        query_points(pine, verify_key, nonce),
        [None] * pine.norm_proofs + joint,
        strict=True,
    ):
        totals, at_point = circuit.query(proof, inputs, point)
        if randomness is None:
            output = norm - totals[0]
        else:
            claims = totals[0], norm + rest - pine.bound**2 * one, totals[1], passes - pine.successes * one
            output = goldilocks.value_at(claims, randomness[2])
        answers += [output % Q, *at_point]
    return Queried(words(answers).tobytes() + parts[server] + parts[pine.servers + server], seeds, x)


def decide(pine: Pine, messages: Sequence[bytes]) -> bytes | None:
    """Takes every server's message in order. Returns None if a proof fails, and else the seeds that they add up to."""
    if not all(map(Circuit.accepts, pine.circuits, opened_answers(pine, messages))):
        return None
    return _joint_seeds(*zip(*(_cut(each[-2 * SEED_BYTES :], SEED_BYTES) for each in messages), strict=True))


def aggregate(shares: Iterable[Words]) -> Words:
    """Adds one server's shares of the accepted vectors, or the servers' sums of those."""
    return reduce(FIELD.add, shares)


def opened_answers(pine: Pine, messages: Sequence[bytes]) -> list[list[int]]:
    """Returns all that the exchange opens: for each proof its output, and its wires and gadget at the query point."""
    total = aggregate(FIELD.reduce(np.frombuffer(each[: -2 * SEED_BYTES], "<u8")) for each in messages)
    return [each.tolist() for each in _split(total, [each.wires + 2 for each in pine.circuits])]


# What the client claims


def norm_bits(pine: Pine, x: Words) -> Words:
    """Returns the bits of the sum of squares, and of what that leaves of the bound's square."""
    squares = FIELD.dot(x[None], x[:, None]).item()
    return _bits_of(words([squares, (pine.bound**2 - squares) % Q]), pine.norm_bits).ravel()


def wraparound_bits(pine: Pine, sums: Words) -> Words:
    """Returns for each check the bits of its sum's place in the window, and whether it counts as a pass."""
    places = FIELD.add(sums, words([pine.window - 1]))
    passes = places < 2 * pine.window
    counts = passes & (np.cumsum(passes) <= pine.successes)
    return np.column_stack([_bits_of(places, pine.window.bit_length()), counts.astype(np.uint64)]).ravel()


def random_sums(pine: Pine, seed: bytes, x: Words) -> Words:
    """Returns the products of x with test vectors of -1, 0 and 1. Floats hold them exactly for each half of a word."""
    row_bytes = -(-pine.dimension // 4)
    stream = _stream(seed, _Use.TEST_VECTORS).update(bytes(pine.checks * row_bytes))
    rows, halves = np.frombuffer(stream, np.uint8).reshape(pine.checks, -1), np.zeros((4 * row_bytes, 2))
    halves[: len(x)] = np.ascontiguousarray(x).view("<u4").reshape(-1, 2)
    sums: Ints = np.zeros((pine.checks, 2), np.int64)
    for start in range(0, row_bytes, step := max(1, _BYTES_AT_ONCE // pine.checks)):
        entries = _FOUR_ENTRIES.take(rows[:, start : start + step], axis=0).reshape(pine.checks, -1)
        sums += (entries @ halves[4 * start : 4 * (start + step)]).astype(np.int64)
    low, high = FIELD.from_signed(sums).T
    return FIELD.add(low, FIELD.scale(high, 2**32))


def _bits_of(numbers: Words, count: int) -> Words:
    return (numbers[:, None] >> np.arange(count, dtype=np.uint64)) & np.uint64(1)


def _gadget_inputs(
    pine: Pine, measurement: Words, sums: Words, joint: Sequence[Sequence[int]], one: int
) -> Iterator[list[Words]]:
    """Yields each proof's inputs by part. `one` is a party's share of 1, so they are linear in its other shares."""
    yield from [[measurement[: pine.dimension]]] * pine.norm_proofs
    bits = measurement[pine.dimension :]
    of_checks = bits[2 * pine.norm_bits :].reshape(pine.checks, -1)
    places = FIELD.dot(of_checks[:, :-1], words([[1 << place] for place in range(of_checks.shape[1] - 1)]))[:, 0]
    misses = FIELD.subtract(FIELD.add(sums, words([(pine.window - 1) * one % Q])), places)
    less_one = FIELD.subtract(bits, words([one]))
    for of_bits, of_sums, _ in joint:
        yield [
            np.column_stack([FIELD.multiply(powers(of_bits, len(bits)), bits), less_one]),
            np.column_stack([FIELD.multiply(powers(of_sums, pine.checks), misses), of_checks[:, -1]]),
        ]


# Randomness


def helper_share(seed: bytes, server: int, length: int) -> Words:
    """Returns the first elements of a helper's share of the measurement, which begins with the vector."""
    return _elements(_stream(seed, _Use.MEASUREMENT_SHARE, bytes([server])), length)


def wire_seeds(pine: Pine, prover_seed: bytes) -> Words:
    """Returns the uniform first row of each proof's table, which is all that hides its other rows."""
    stream = _stream(prover_seed, _Use.WIRE_SEEDS, bytes([pine.norm_proofs, pine.bits_proofs]))
    return _elements(stream, sum(each.wires for each in pine.circuits))


def query_points(pine: Pine, verify_key: bytes, nonce: bytes) -> list[int]:
    stream = _stream(verify_key, _Use.QUERY_POINTS, bytes([pine.norm_proofs, pine.bits_proofs]), nonce)
    return _elements(stream, len(pine.circuits)).tolist()


def _helper_shares(pine: Pine, server: int, seeds: bytes) -> tuple[Words, Words]:
    of_measurement, of_proofs, *_ = _cut(seeds, SEED_BYTES)
    proofs = _stream(of_proofs, _Use.PROOF_SHARE, bytes([pine.norm_proofs, pine.bits_proofs, server]))
    return helper_share(of_measurement, server, pine.dimension + pine.bits), _elements(proofs, pine.proofs_length)


def _leader_shares(pine: Pine, share: bytes) -> tuple[Words, Words]:
    elements = np.frombuffer(share, "<u8", pine.dimension + pine.bits + pine.proofs_length)
    if elements.max() >= Q:
        raise ValueError("a share holds a number that is no element of the field")
    return elements[: -pine.proofs_length], elements[-pine.proofs_length :]


def _part(blind: bytes, use: _Use, server: int, nonce: bytes, share: Words) -> bytes:
    return _stream(blind, use, bytes([server]), nonce, share.data).update(bytes(SEED_BYTES))


def _joint_seed(use: _Use, parts: Sequence[bytes]) -> bytes:
    return _stream(bytes(SEED_BYTES), use, *parts).update(bytes(SEED_BYTES))


def _joint_seeds(wraparound: Sequence[bytes], verification: Sequence[bytes]) -> bytes:
    return _joint_seed(_Use.WRAPAROUND_SEED, wraparound) + _joint_seed(_Use.VERIFICATION_SEED, verification)


def _joint_randomness(pine: Pine, seed: bytes) -> list[list[int]]:
    stream = _stream(seed, _Use.JOINT_RANDOMNESS, bytes([pine.bits_proofs]))
    return _elements(stream, 3 * pine.bits_proofs).reshape(-1, 3).tolist()


def _stream(seed: bytes, use: _Use, *binder: bytes | memoryview) -> CipherContext:
    mac = hmac.new(seed, struct.pack(">BBIH", 7, 1, _ALGORITHM, use), "sha256")
    for part in binder:
        mac.update(part)
    key, counter = _cut(mac.digest(), 16)
    return Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor()


def _elements(stream: CipherContext, count: int) -> Words:
    drawn = np.frombuffer(stream.update(bytes(8 * count)), "<u8")
    if drawn.max() < Q:
        return drawn
    kept = drawn[drawn < Q]
    return np.concatenate([kept, _elements(stream, count - len(kept))])


def _cut(content: bytes, size: int) -> list[bytes]:
    return [content[start : start + size] for start in range(0, len(content), size)]


def _split(elements: Words, lengths: Sequence[int]) -> list[Words]:
    return np.split(elements, np.cumsum(lengths[:-1]))
