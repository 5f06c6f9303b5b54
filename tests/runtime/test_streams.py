import numpy as np
import pytest
from scipy import stats

from ddpsa_actors.runtime.streams import Streams, uniforms


def test_short_and_long_streams_are_the_same_keystream():
    streams = Streams(7)
    assert np.array_equal(streams.words("p", [0, 5], 3, 101), streams.words("p", [0, 5], 3, 70_001)[:, :101])


def test_a_stream_depends_on_its_whole_address_and_nothing_else():
    addresses = [(0, "p", 1, 2), (1, "p", 1, 2), (0, "q", 1, 2), (0, "p", 2, 2), (0, "p", 1, 3), (0, "p", 2, 1)]
    words = [Streams(seed).words(purpose, [actor], round, 50) for seed, purpose, actor, round in addresses]
    assert len(np.unique(words)) == 300
    assert np.array_equal(Streams(0).words("p", [9, 1], 2, 50)[1], words[0][0])


def test_uniforms_are_uniform_and_never_0_or_1():
    assert stats.kstest(uniforms(Streams(0).words("p", [0], 0, 20_000))[0], "uniform").pvalue > 0.001
    low, high = uniforms(np.array([0, 2**64 - 1], np.uint64))
    assert 0 < low < high < 1


@pytest.mark.parametrize(("skip", "count"), [(1, 1), (3, 2), (40_001, 40_001), (6, 2**15 + 1), (5, 2**15 + 2)])
def test_a_later_part_of_a_stream_is_that_part_of_the_whole(skip, count):
    whole = Streams(1).words("mask", [0, 7], 3, skip + count)
    assert np.array_equal(Streams(1).words("mask", [0, 7], 3, count, skip), whole[:, skip:])
