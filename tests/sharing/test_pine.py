"""PINE reproduces its published vectors, accepts what is within the bound, and rejects every forgery."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ddpsa_actors.sharing import goldilocks, pine
from ddpsa_actors.sharing.goldilocks import FIELD, Q
from ddpsa_actors.sharing.pine import Pine

NONCE, KEY = bytes(range(16)), bytes(range(32))
VECTORS = sorted(Path(os.environ["PINE_VECTORS"]).resolve().glob("*")) if os.environ.get("PINE_VECTORS") else []
seeds, servers = st.integers(0, 2**32), st.integers(2, 4)


def elements(numbers):
    return np.array([int(each) % Q for each in numbers], np.uint64)


@pytest.mark.skipif(not os.environ.get("PINE_VECTORS"), reason="set PINE_VECTORS to a folder of the draft's vectors")
@pytest.mark.parametrize("path", VECTORS or [None], ids=lambda path: path and path.name)
def test_pine_vectors_are_reproduced_byte_for_byte(path):
    vector = json.loads(path.read_text("utf-8"))
    names = "dimension l2_norm_bound shares chunk_length_norm_equality chunk_length alpha num_wr_checks"
    parameters = Pine(*map(vector.get, f"{names} num_wr_successes proofs_norm_equality proofs".split()))
    scale, key, kept = 2 ** vector["num_frac_bits"], bytes.fromhex(vector["verify_key"]), []
    for report in vector["prep"]:
        x, nonce = elements(round(each * scale) for each in report["measurement"]), bytes.fromhex(report["nonce"])
        public, shares = pine.shard(parameters, x, nonce, bytes.fromhex(report["rand"]))
        assert (public.hex(), [each.hex() for each in shares]) == (report["public_share"], report["input_shares"])
        queried = [pine.query(parameters, server, key, nonce, public, each) for server, each in enumerate(shares)]
        assert [[each.message.hex() for each in queried]] == report["prep_shares"]
        decided = pine.decide(parameters, [each.message for each in queried])
        assert [decided.hex()] == report["prep_messages"] == list({each.seeds.hex() for each in queried})
        assert [each.share.tobytes().hex() for each in queried] == list(map("".join, report["out_shares"]))
        kept.append([each.share for each in queried])
    sums = [pine.aggregate(each) for each in zip(*kept, strict=True)]
    assert [each.tobytes().hex() for each in sums] == vector["agg_shares"]
    assert (FIELD.to_signed(pine.aggregate(sums)) / scale).tolist() == vector["agg_result"]


def sharded(parameters, x, seed):
    return pine.shard(parameters, elements(x), NONCE, np.random.default_rng(seed).bytes(parameters.random_bytes))


def is_accepted(parameters, public, shares):
    try:
        queried = [pine.query(parameters, server, KEY, NONCE, public, each) for server, each in enumerate(shares)]
    except ValueError:
        return False
    decided = pine.decide(parameters, [each.message for each in queried])
    return all(each.seeds == decided for each in queried)


def with_squares(total, generator, length):
    """Returns whole numbers of either sign, in any order, whose squares add up to exactly that."""
    numbers = []
    while total:
        numbers.append(int(total**0.5 * (generator.uniform(0.7, 1) if len(numbers) < 3 and total > 9 else 1)))
        total -= numbers[-1] ** 2
    return generator.permutation(np.pad(numbers, (0, length - len(numbers))) * generator.choice([-1, 1], length))


@settings(max_examples=25)
@given(seeds, servers, st.integers(16, 300), st.integers(1, 2**25))
def test_a_vector_at_the_bound_is_accepted_and_one_just_over_it_is_not(seed, servers, length, bound):
    parameters, generator = Pine.sized_for(length, bound, servers), np.random.default_rng(seed)
    public, shares = sharded(parameters, x := with_squares(bound**2, generator, length), seed)
    assert is_accepted(parameters, public, shares)
    opened = pine.aggregate(
        pine.query(parameters, at, KEY, NONCE, public, each).share for at, each in enumerate(shares)
    )
    assert FIELD.to_signed(opened).tolist() == x.tolist()
    assert not is_accepted(parameters, *sharded(parameters, with_squares(bound**2 + 1, generator, length), seed))


@pytest.mark.parametrize("length", [1, 2, 3, 5])
def test_the_shortest_vectors_work(length):
    parameters = Pine.sized_for(length, 7, 3)
    assert [is_accepted(parameters, *sharded(parameters, [0] * (length - 1) + [x], 0)) for x in (0, -7, 8)] == [1, 1, 0]


@settings(max_examples=15)
@given(seeds, servers, st.integers(1, Q - 1), st.booleans())
def test_a_vector_whose_squares_wrap_the_field_is_rejected(seed, servers, large, claims_passes):
    x, parameters = [large, large * 2**48, 3], Pine.sized_for(3, 10, servers)  # The square of 2^48 is -1.
    assert sum(each**2 for each in x) % Q == 9
    honest = pine.wraparound_bits
    with pytest.MonkeyPatch.context() as patch:
        if claims_passes:
            patch.setattr(pine, "wraparound_bits", lambda parameters, sums: honest(parameters, 0 * sums))
        assert not is_accepted(parameters, *sharded(parameters, x, seed))
        # The control: it is the checks of wraparound that catch it.
        patch.setattr(pine, "random_sums", lambda parameters, seed, x: np.zeros(parameters.checks, np.uint64))
        assert is_accepted(parameters, *sharded(parameters, x, seed))


@settings(max_examples=15)
@given(seeds, servers, st.integers(11, 10**6))
def test_bits_that_are_not_bits_are_rejected(seed, servers, size):
    parameters = Pine.sized_for(2, 10, servers)

    def first_bit_holds_all(parameters, x):
        zeros = [0] * (parameters.norm_bits - 1)
        return elements([size**2, *zeros, 100 - size**2, *zeros])

    def last_check_holds_all_passes(parameters, sums, honest=pine.wraparound_bits):
        rows = honest(parameters, sums).reshape(parameters.checks, -1)
        rows[:, -1] = [0] * (parameters.checks - 1) + [parameters.successes]
        return rows.ravel()

    for name, forged, x in (
        ("norm_bits", first_bit_holds_all, [size, 0]),
        ("wraparound_bits", last_check_holds_all_passes, [1, 2]),
    ):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(pine, name, forged)
            assert not is_accepted(parameters, *sharded(parameters, x, seed))


def test_any_changed_element_of_a_share_or_a_proof_is_rejected():
    parameters = Pine(4, 3, 3, 2, 8, checks=3, successes=3)
    public, shares = sharded(parameters, [1, -2, 0, 2], 0)
    assert is_accepted(parameters, public, shares)
    for changed, content in enumerate(pieces := [public, *shares]):
        for place in range(0, len(content), 8):
            other = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
            forged = [other if number == changed else each for number, each in enumerate(pieces)]
            assert not is_accepted(parameters, forged[0], forged[1:])
    assert not is_accepted(parameters, public, [b"\xff" * 8 + shares[0][8:], *shares[1:]])
    assert not is_accepted(parameters, public, [shares[0][8:], *shares[1:]])


def test_a_proof_adds_at_most_a_twentieth_to_an_upload_of_100_000_values():
    parameters = Pine.sized_for(100_000, 2**25, 3)
    public, shares = sharded(parameters, np.zeros(100_000), 0)
    assert sum(len(public) + len(each) for each in shares) <= 1.05 * 8 * 100_000


@given(
    st.lists(
        st.integers(0, Q - 1) | st.sampled_from([0, 1, Q - 1, 2**32, 2**63, Q // 2, Q // 2 + 1]),
        min_size=12,
        max_size=12,
    )
)
def test_the_field_agrees_with_plain_integers(numbers):
    left, right = np.array(numbers, object).reshape(2, 2, 3)
    as_words = left.astype(np.uint64), right.astype(np.uint64)
    assert FIELD.multiply(*as_words).tolist() == (left * right % Q).tolist()
    assert FIELD.dot(as_words[0], as_words[1].T).tolist() == (left @ right.T % Q).tolist()
    assert goldilocks.powers(numbers[0], 130).tolist() == [pow(numbers[0], each, Q) for each in range(130)]


def test_a_stream_skips_numbers_outside_the_field():
    class Stream:
        left = iter([5, Q, 2**64 - 1, 6, Q, 7])

        def update(self, zeros):
            return np.array([next(self.left) for _ in zeros[::8]], np.uint64).tobytes()

    assert pine._elements(Stream(), 3).tolist() == [5, 6, 7]


def test_a_client_that_knows_the_servers_key_passes_any_norm():
    """The answers are linear in the proofs, so two of each one's coefficients can mend its output and nothing else."""
    parameters = Pine.sized_for(50, 100, 2)
    public, (leader, helper) = sharded(parameters, [10**6] * 50, 0)

    def opened(change, key=KEY):
        words = np.frombuffer(leader[:-64], np.uint64).copy()
        words[-len(change) :] = FIELD.add(words[-len(change) :], elements(change))
        shares = words.tobytes() + leader[-64:], helper
        messages = [pine.query(parameters, at, key, NONCE, public, each).message for at, each in enumerate(shares)]
        return pine.opened_answers(parameters, messages), pine.decide(parameters, messages)

    unit, end = np.eye(parameters.proofs_length, dtype=int), 0
    (honest, decision), forged = opened(0 * unit[0]), [0] * len(unit)
    for number, circuit in enumerate(parameters.circuits):
        end += circuit.proof_length
        (a, c), (b, d) = (
            [opened(unit[place])[0][number][at] - honest[number][at] for at in (0, -1)] for place in (end - 2, end - 1)
        )
        factor = -honest[number][0] * pow(a * d - b * c, -1, Q)
        forged[end - 2 : end] = d * factor, -c * factor
    assert (decision, opened(forged, key=bytes(32))[1]) == (None, None)
    assert opened(forged)[1] is not None
