from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from ddpsa_actors import RunError
from ddpsa_actors.arrays import CACHED_WORDS
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.sharing.encoding import FixedPoint
from ddpsa_actors.sharing.rings import NarrowRing, PrimeField, WordRing
from ddpsa_actors.sharing.schemes import Additive, Seeded, Shamir

RINGS = [WordRing(), PrimeField()]


def words(values):
    return np.array(values, dtype=np.uint64)


def split(scheme, secrets, seed=0):
    return scheme.split(secrets, Streams(seed).words("mask", range(len(secrets)), 1, scheme.random_words))


@pytest.mark.parametrize("ring", RINGS)
@given(data=st.data())
def test_ring_arithmetic_equals_pythons(ring, data):
    p = ring.modulus
    element = st.integers(0, p - 1) | st.integers(p - 70, p - 1) | st.sampled_from([2**32, 2**32 - 1, 2**63, p // 2])
    a, b, *more = data.draw(st.lists(element, min_size=2, max_size=9))
    assert ring.add(words([a]), words([b])).item() == (a + b) % p
    assert ring.subtract(words([a]), words([b])).item() == (a - b) % p
    assert ring.scale(words([a]), -b).item() == -a * b % p
    assert ring.total(words([[each] for each in (a, b, *more)])).item() == sum((a, b, *more)) % p
    assert ring.to_signed(words([a])).item() == (a if a <= (p - 1) // 2 else a - p)
    assert ring.reduce(words([2**64 - 1])).item() == (2**64 - 1) % p


@given(st.integers(8, 63), st.booleans(), st.data())
def test_a_narrow_rings_arithmetic_equals_pythons(bits, is_field, data):
    ring = NarrowRing.field_of(bits) if is_field else NarrowRing(2**bits)
    p = ring.modulus
    a, b, *more = data.draw(
        st.lists(st.integers(0, p - 1) | st.integers(p - 9, p - 1) | st.just(p // 2), min_size=2, max_size=9)
    )
    assert (ring.add(words([a]), words([b])).item(), ring.subtract(words([a]), words([b])).item()) == (
        (a + b) % p,
        (a - b) % p,
    )
    assert ring.scale(words([a]), -b).item() == -a * b % p
    assert ring.total(words([[each] for each in (a, b, *more)])).item() == sum((a, b, *more)) % p
    assert ring.to_signed(words([a])).item() == (a if a <= (p - 1) // 2 else a - p)
    assert ring.from_signed(np.array([-a, 2**62])).tolist() == [-a % p, 2**62 % p]


def test_each_narrow_field_has_the_largest_prime_of_its_width():
    from sympy import prevprime

    assert [NarrowRing.field_of(bits).modulus for bits in range(8, 64)] == [prevprime(2**bits) for bits in range(8, 64)]


@st.composite
def schemes(draw):
    servers, length = draw(st.integers(2, 7)), draw(st.integers(1, 5))
    kind = draw(st.sampled_from([Additive, Seeded, Shamir]))
    if kind is Shamir:
        return Shamir(PrimeField(), servers, draw(st.integers(2, servers)), length)
    return kind(WordRing(), servers, servers, length)


@given(schemes(), st.integers(0, 99), st.data())
def test_reconstruction_equals_the_plain_integer_sum(scheme, seed, data):
    vector = st.lists(st.integers(-(2**60), 2**60), min_size=scheme.length, max_size=scheme.length)
    updates = data.draw(st.lists(vector, min_size=1, max_size=7))
    shares = split(scheme, scheme.ring.from_signed(np.array(updates)), seed)
    servers = data.draw(st.permutations(range(scheme.servers)))[: scheme.threshold]
    total = scheme.reconstruct({server: scheme.add(shares[server]) for server in servers})
    assert scheme.ring.to_signed(total).tolist() == [sum(column) for column in zip(*updates, strict=True)]


@pytest.mark.parametrize(("kind", "ring"), [(Additive, WordRing()), (Seeded, WordRing()), (Shamir, PrimeField())])
def test_long_vectors_that_are_handled_in_pieces_sum_exactly(kind, ring):
    scheme, encoding = kind(ring, 3, 3, 2 * CACHED_WORDS + 5), FixedPoint(ring, 3, 11)
    updates = np.random.default_rng(0).integers(-(10**9), 10**9, (11, scheme.length))
    shares = split(scheme, encoding.encode(updates / 1000))
    total = scheme.reconstruct({server: scheme.add(own) for server, own in enumerate(shares)})
    assert np.array_equal(ring.to_signed(total), updates.sum(axis=0))
    for own in shares:
        share = scheme.expand(own[0])
        assert looks_uniform(share[:CACHED_WORDS], share[CACHED_WORDS:-5])


def looks_uniform(*vectors):
    """Jointly, in the top four bits and in the bottom four."""
    for shift in (60, 0):
        cells = sum((each >> np.uint64(shift) & np.uint64(15)).astype(int) * 16**n for n, each in enumerate(vectors))
        if stats.chisquare(np.bincount(cells, minlength=16 ** len(vectors))).pvalue < 1e-4:
            return False
    return True


@pytest.mark.parametrize("kind", [Additive, Seeded])
def test_any_two_of_three_additive_shares_are_uniform(kind):
    scheme = kind(WordRing(), 3, 3, 20_000)
    shares = [scheme.expand(each[0]) for each in split(scheme, np.full((1, 20_000), 42, np.uint64))]
    assert all(looks_uniform(share) for share in shares)
    assert all(looks_uniform(*pair) for pair in combinations(shares, 2))
    assert not looks_uniform(*shares)


def test_the_uniformity_check_catches_narrow_masks():
    scheme = Additive(WordRing(), 2, 2, 20_000)
    narrow = Streams(0).words("mask", [0], 1, 20_000) >> np.uint64(8)
    assert not looks_uniform(scheme.split(np.full((1, 20_000), 42, np.uint64), narrow)[1][0])


def test_shamir_three_of_five_opens_with_every_triple_and_no_pair():
    scheme = Shamir(PrimeField(), 5, 3, 20_000)
    secret = np.full((1, 20_000), 42, np.uint64)
    shares = {server: each[0] for server, each in enumerate(split(scheme, secret))}
    for triple in combinations(shares, 3):
        assert np.array_equal(scheme.reconstruct({server: shares[server] for server in triple}), secret[0])
    one_short = Shamir(PrimeField(), 5, 2, 20_000)
    for pair in combinations(shares, 2):
        assert looks_uniform(*(shares[server] for server in pair))
        assert looks_uniform(one_short.reconstruct({server: shares[server] for server in pair}))
    with pytest.raises(ValueError, match="threshold 3"):
        scheme.reconstruct({0: shares[0], 1: shares[1]})


@pytest.mark.parametrize("ring", RINGS)
@given(value=st.floats(allow_nan=True) | st.floats(-2e9, 2e9), summands=st.integers(1, 9))
def test_a_sum_is_right_or_refused(ring, value, summands):
    encoding = FixedPoint(ring, 10, summands)
    try:
        encoded = encoding.encode(np.full((summands, 1), value))
    except RunError:
        assert not abs(value) * summands < 9.2e8
    else:
        assert encoding.decode(ring.total(encoded))[0] == pytest.approx(value * summands, 1e-14, summands * 0.5e-10)


@pytest.mark.parametrize("length", [9, 70_001])
def test_encoding_rounds_halves_to_even_at_every_size(length):
    values = np.random.default_rng(0).integers(-1000, 1000, length) / 2
    values[:3] = 2.0**50 - 0.5, -(2.0**50) + 0.5, -0.0
    values[-2:] = (2.0**51 + 0.5, -(2.0**60)) if length > 9 else (0.5, -1.5)
    encoded = FixedPoint(Additive.usual_ring, 0, 2).encode(values[None])[0]
    assert encoded.view(np.int64).tolist() == [round(each) for each in values.tolist()]
