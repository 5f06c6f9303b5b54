"""What SecAgg+, Shamir's splitting and a norm proof cost, beside the work that they cannot avoid."""

import os

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from benchmarks import report
from benchmarks.contender import Job, Work, race, repeating
from ddpsa_actors.sharing import pine
from ddpsa_actors.sharing.goldilocks import FIELD
from ddpsa_actors.sharing.pine import Pine
from ddpsa_actors.sharing.schemes import Shamir

_CLIENTS, _NEIGHBOURS, _WIDTH = 100, 12, 315
_VALUES = _WIDTH**2 + 5 * _WIDTH + 1
_PROVED_VALUES, _SERVERS = 100_000, 3
_PIECE_BYTES = 1 << 17
_ROUND = {
    "model.kind": "mlp",
    "model.hidden": [_WIDTH, _WIDTH],
    "federation.clients": _CLIENTS,
    "data.samples": 1000,
    "data.split": [1, 0, 0],
    "training.rounds": 3,
    "sharing.scheme": "secagg",
}


def secagg_round(turns: int) -> None:
    jobs = {
        "ours": Job("whole_runs.per_round", (_ROUND,)),
        "bare": Job("protocols.bare_secagg", (True,)),
        "primitives": Job("protocols.bare_secagg", (False,)),
    }
    ours, bare, primitives = race(jobs, turns).values()
    print(f"\nA round of SecAgg+ with {_CLIENTS} clients and {_VALUES:,} values: {ours.seconds:.2f} s")
    report.figure("over deriving its keys and adding its masks", ours.time_over(bare), "x", 2)
    report.figure("over X25519 and AES alone", ours.time_over(primitives), "x", 2)


def bare_secagg(is_used: bool) -> Work:
    """Each client makes two key pairs and 2k agreements, and expands k + 1 masks. The server expands one for each.

    If `is_used`, each agreement goes from the public key's bytes through HKDF, and each mask is added to a vector.
    """
    zeros, buffer = memoryview(bytes(_PIECE_BYTES)), bytearray(_PIECE_BYTES + 15)
    vector, keystream = np.zeros(_VALUES, np.uint64), np.frombuffer(buffer, np.uint64, _PIECE_BYTES // 8)

    def agreed(own: X25519PrivateKey, other: X25519PublicKey) -> bytes:
        if not is_used:
            return own.exchange(other)
        secret = own.exchange(X25519PublicKey.from_public_bytes(other.public_bytes_raw()))
        return HKDF(SHA256(), 32, None, b"mask").derive(secret)

    def expand(seed: bytes) -> None:
        stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
        for start in range(0, _VALUES, len(keystream)):
            piece = vector[start : start + len(keystream)]
            stream.update_into(zeros[: piece.nbytes], buffer)
            if is_used:
                piece += keystream[: len(piece)]

    def work() -> None:
        keys = [X25519PrivateKey.from_private_bytes(os.urandom(32)) for _ in range(2 * _CLIENTS)]
        public = [each.public_key() for each in keys]
        for number, key in enumerate(keys):
            seeds = [agreed(key, public[number - step]) for step in range(1, _NEIGHBOURS + 1)]
            for seed in (seeds + seeds[:2]) if number % 2 else ():
                expand(seed)

    return repeating(work)


def shamir_splitting(turns: int) -> None:
    print("\nShamir's splitting, as a multiple of Horner's rule in the same field")
    for shape in ((3, 2, 100_000), (5, 3, 100_000), (100, 50, 1000), (30, 17, 8)):
        ours, horner = race(
            {name: Job("protocols.split", (*shape, name)) for name in ("ours", "horner")}, turns
        ).values()
        if not np.array_equal(ours.answer, horner.answer):
            raise SystemExit(f"{shape}: the shares differ")
        report.figure("{1}-of-{0}, {2:,} values".format(*shape), ours.time_over(horner), "x", 1)


def split(servers: int, threshold: int, length: int, how: str) -> Work:
    scheme = Shamir(ring := Shamir.usual_ring, servers, threshold, length)
    words = ring.reduce(np.random.default_rng(0).integers(2**64, size=(threshold, length), dtype=np.uint64))

    def by_horner() -> np.ndarray:
        for point in range(1, servers + 1):
            value = words[-1]
            for lower in words[-2::-1]:
                value = ring.add(ring.scale(value, point), lower)
        return value[:8]

    return repeating(
        by_horner if how == "horner" else lambda: scheme.split(words[:1], words[1:].reshape(1, -1))[-1][0][:8]
    )


def norm_proof(turns: int) -> None:
    ours, bare = race({name: Job(f"protocols.{name}_proof") for name in ("whole", "bare")}, turns).values()
    parameters = Pine.sized_for(_PROVED_VALUES, 2**25, _SERVERS)
    upload = sum(parameters.share_bytes(each) + 2 * _SERVERS * 32 for each in range(_SERVERS))
    print(f"\nProving and checking a norm, {_PROVED_VALUES:,} values and {_SERVERS} servers: {ours.seconds:.3f} s")
    report.figure("over its bare streams and dot products", ours.time_over(bare), "x", 5)
    report.figure("the proof's share of the upload", 100 * (upload / (8 * _PROVED_VALUES + 64) - 1), "%", 5)


def whole_proof() -> Work:
    parameters, key, nonce = Pine.sized_for(_PROVED_VALUES, 2**25, _SERVERS), os.urandom(32), os.urandom(16)
    x = FIELD.from_signed(np.random.default_rng(0).integers(-(10**5), 10**5, _PROVED_VALUES))

    def work() -> None:
        public, shares = pine.shard(parameters, x, nonce, os.urandom(parameters.random_bytes))
        queried = [pine.query(parameters, server, key, nonce, public, each) for server, each in enumerate(shares)]
        for each in queried:
            if pine.decide(parameters, [other.message for other in queried]) != each.seeds:
                raise SystemExit("an honest proof was rejected")

    return repeating(work)


def bare_proof() -> Work:
    """The client and each helper expand that helper's share, and every party multiplies by 100 test vectors."""
    entries, halves = np.random.default_rng(0).integers(-1, 2, (256, 4)).astype(float), np.ones((_PROVED_VALUES, 2))

    def stream(count: int) -> bytes:
        return Cipher(algorithms.AES(os.urandom(16)), modes.CTR(bytes(16))).encryptor().update(bytes(count))

    def work() -> None:
        for _ in range(2 * (_SERVERS - 1)):
            stream(8 * _PROVED_VALUES)
        for _ in range(1 + _SERVERS):
            rows = np.frombuffer(stream(25 * _PROVED_VALUES), np.uint8).reshape(100, -1)
            for start in range(0, rows.shape[1], 125):
                entries.take(rows[:, start : start + 125], axis=0).reshape(100, -1) @ halves[4 * start :][:500]

    return repeating(work)
