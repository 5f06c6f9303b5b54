"""What SecAgg+ and Shamir's splitting cost, beside the work that they cannot avoid."""

import os

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from benchmarks import report
from benchmarks.contender import Job, Work, race, repeating
from ddpsa_actors.sharing.schemes import Shamir

_CLIENTS, _NEIGHBOURS, _WIDTH = 100, 12, 315
_VALUES = _WIDTH**2 + 5 * _WIDTH + 1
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
