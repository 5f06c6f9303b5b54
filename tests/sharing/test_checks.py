"""Tags and spare shares, against plain integers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from ddpsa_actors.sharing import mac
from ddpsa_actors.sharing.mac import TAGS, linear_mac
from ddpsa_actors.sharing.rings import NarrowRing, WordRing
from ddpsa_actors.sharing.schemes import Shamir, wrong_shares


def random_words(seed, *shape):
    return np.random.default_rng(seed).integers(2**64, size=shape, dtype=np.uint64)


@pytest.mark.parametrize("length", [1, 1024, 1025, 32_768, 100_003])
@pytest.mark.parametrize("ring", [WordRing(), NarrowRing(2**13)])
def test_the_tags_of_a_sum_are_the_sum_of_the_tags(length, ring):
    vectors, key = ring.reduce(random_words(0, 3, length)), bytes(32)
    each, whole = linear_mac(vectors, key, ring), linear_mac(ring.total(vectors)[None], key, ring)
    assert (each.astype(object).sum(axis=0) % ring.modulus).tolist() == whole[0].tolist()
    if length <= 1024:
        subsets = mac._subsets(key, 0)[:, :length].astype(int).astype(object)
        assert (subsets @ vectors[0].astype(object) % ring.modulus).tolist() == each[0].tolist()


@pytest.mark.parametrize("length", [2, 5000, 70_003])
@pytest.mark.parametrize("places", [[-1], [0, 1], slice(None, None, 8), slice(None)])
def test_half_the_ring_passes_each_tag_by_a_fair_coin_of_its_own(length, places):
    error = np.zeros((1, length), np.uint64)
    error[0, places] = 2**63
    passed = np.array([linear_mac(error, key.to_bytes(32), WordRing())[0] == 0 for key in range(300)])
    assert not passed.all(axis=1).any()
    assert stats.binomtest(int(passed.sum()), passed.size).pvalue > 1e-4
    assert passed.sum(axis=1).var() == pytest.approx(TAGS / 4, rel=0.3)


@settings(max_examples=150)
@given(st.integers(2, 5), st.integers(1, 7), st.sampled_from([8, 64]), st.data())
def test_spare_shares_find_as_many_liars_as_they_can_and_never_pass_one(threshold, spare, bits, data):
    scheme = Shamir(ring := Shamir.ring_of(bits), threshold + spare + 1, threshold, 3)
    split = scheme.split(ring.reduce(random_words(1, 1, 3)), random_words(2, 1, scheme.random_words))
    shares = {server: each[0].copy() for server, each in enumerate(split)}
    del shares[data.draw(st.sampled_from(list(shares)))]
    liars = data.draw(st.sets(st.sampled_from(list(shares)), max_size=(spare + 1) // 2))
    for liar in liars:
        place = data.draw(st.integers(0, 2))
        shares[liar][place] = (int(shares[liar][place]) + data.draw(st.integers(1, ring.modulus - 1))) % ring.modulus
    assert wrong_shares(scheme, shares) == (liars if 2 * len(liars) <= spare else None)
