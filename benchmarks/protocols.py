"""What SecAgg+ and Shamir's splitting cost, beside the work that they cannot avoid."""

import os

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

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
        "without noise": Job("whole_runs.per_round", (_ROUND | {"privacy.mechanism": "none"},)),
        "bare": Job("protocols.bare_secagg"),
    }
    results = race(jobs, turns)
    print(f"\nA round of SecAgg+ with {_CLIENTS} clients and {_VALUES:,} values: {results['ours'].seconds:.2f} s")
    report.figure("over its bare agreements and expansions", results["ours"].time_over(results["bare"]), "x", 2)
    report.figure("the same without noise", results["without noise"].time_over(results["bare"]), "x", 2)


def bare_secagg() -> Work:
    """Each client makes two key pairs and 2k agreements, and expands k + 1 masks. The server expands one for each."""
    zeros, buffer = memoryview(bytes(_PIECE_BYTES)), bytearray(_PIECE_BYTES + 15)

    def work() -> None:
        keys = [X25519PrivateKey.from_private_bytes(os.urandom(32)) for _ in range(2 * _CLIENTS)]
        public = [each.public_key() for each in keys]
        for number, key in enumerate(keys):
            agreed = [key.exchange(public[number - step]) for step in range(1, _NEIGHBOURS + 1)]
            for seed in (agreed + agreed[:2]) if number % 2 else ():
                stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
                for start in range(0, 8 * _VALUES, _PIECE_BYTES):
                    stream.update_into(zeros[: 8 * _VALUES - start], buffer)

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
