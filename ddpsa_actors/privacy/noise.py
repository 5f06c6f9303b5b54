"""Noise of scale 1, one row per actor, each from that actor's own stream for the round."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from ddpsa_actors.arrays import Floats, Words, piecewise
from ddpsa_actors.runtime.streams import Streams, uniforms


def standard_noise(
    mechanism: str, parts: int, streams: Streams, purpose: str, actors: Sequence[int], round: int, length: int
) -> Floats:
    """Any `parts` of the rows add up to one standard Laplace or Gaussian draw."""
    if mechanism == "laplace" and parts > 1:
        # A Laplace draw is a difference of two exponentials, and each of those is a sum of Gammas.
        generators = (streams.generator(purpose, actor, round) for actor in actors)
        return np.array([np.subtract(*each.standard_gamma(1 / parts, (2, length))) for each in generators])
    words = streams.words(purpose, actors, round, length)
    return piecewise(_laplace if mechanism == "laplace" else partial(_gaussian, parts), words, reuse=True)


def _laplace(words: Words) -> Floats:
    noise = np.log(uniforms(words))
    noise.view(np.uint64)[...] ^= words << np.uint64(63)  # The sign is a bit that `uniforms` left unused.
    return noise


def _gaussian(parts: int, words: Words) -> Floats:
    from scipy.special import ndtri

    return ndtri(uniforms(words)) / np.sqrt(parts)
