"""What a noise distribution must say of itself: how it is drawn, what it costs, and what it looks like."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Words, piecewise
from ddpsa_actors.runtime.streams import RandomSource

_DISTANCES = np.linspace(0, 100, 2001)


class NoiseRequest(NamedTuple):
    """One row of noise for each actor, from that actor's own stream for the round."""

    streams: RandomSource
    purpose: str
    actors: Sequence[int]
    round: int
    length: int

    def transformed(self, transform: Callable[[Words], Floats]) -> Floats:
        """Each value is made from one uniform word."""
        return piecewise(transform, self.streams.words(self.purpose, self.actors, self.round, self.length), reuse=True)

    def sampled(self, sample: Callable[[np.random.Generator], Floats]) -> Floats:
        """Each row is made by a NumPy generator."""
        return np.array([sample(self.streams.generator(self.purpose, actor, self.round)) for actor in self.actors])


@dataclass(frozen=True)
class Mechanism(ABC):
    """Its `level` is the scenario's figure for one round: here the noise multiplier, in `PureMechanism` epsilon."""

    name: str
    order: ClassVar[int]
    """1 if the noise is scaled to the L1 norm, 2 for L2."""
    median_size: ClassVar[float]
    """Half of a standard draw's values are smaller than this. `enough-noise` holds the real noise against it."""
    is_divisible: ClassVar[bool] = False
    """Whether it defines `draw_part`, which distributed noise needs."""

    @abstractmethod
    def draw(self, request: NoiseRequest) -> Floats:
        """Noise of scale 1."""

    def draw_part(self, request: NoiseRequest, parts: int) -> Floats:
        """Any `parts` of these rows add up to one of `draw`."""
        raise NotImplementedError

    @abstractmethod
    def log_density(self, distance: Floats) -> Floats:
        """Of standard noise at that distance from zero, up to a constant. The audit's test is built from it."""

    @cached_property
    def largest_size(self) -> float:
        """Standard noise, or a part of it, is larger about once in 10^20 values."""
        drop = self.log_density(_DISTANCES[:1]) - self.log_density(_DISTANCES)
        return float(_DISTANCES[drop < 20 * math.log(10)].max())

    @cached_property
    def deviation(self) -> float:
        """Of standard noise."""
        density = np.exp(self.log_density(_DISTANCES))
        return math.sqrt(np.trapezoid(density * _DISTANCES**2) / np.trapezoid(density))

    def multiplier(self, level: float) -> float:
        """The noise's scale over the sensitivity."""
        return level

    def level_at(self, log_multiplier: float) -> float:
        return math.exp(log_multiplier)

    def level_with(self, level: float, draws: float) -> float:
        """When `draws` whole draws hide a unit. Further noise is post-processing, so the same level always holds."""
        return level

    def joint_sensitivity(self, groups: float) -> float:
        """Of so many groups that each have sensitivity 1."""
        return groups if self.order == 1 else math.sqrt(groups)

    # Accounting. Each method that gives an answer adds an accountant, and the tightest one counts.

    def pure_epsilon(self, level: float) -> float | None:
        """Of one round, without sampling."""
        return None

    def gaussian_mu(self, level: float) -> float | None:
        """If one round's whole trade-off curve is that of a Gaussian shift, its size in deviations."""
        return None

    def exact_epsilon(self, level: float, rounds: int, delta: float) -> float | None:
        """Of all rounds without sampling, where a closed form spares the numerical composition."""
        return None

    def rdp_event(self, level: float, sampling_rate: float) -> Any:
        """One round as a dp-accounting event that its RDP accountant supports."""
        return None

    def loss_distribution(self, level: float, sampling_rate: float, step: float) -> Any:
        """One round's privacy loss distribution, as dp-accounting holds it, on a grid of that step."""
        return None

    def loss_width(self, level: float) -> float:
        """Roughly how far one round's privacy loss reaches, which decides the grid."""
        return (1 / self.multiplier(level)) ** self.order


class PureMechanism(Mechanism):
    """Noise of scale sensitivity / epsilon gives pure epsilon-DP, and the level is that epsilon."""

    def multiplier(self, level: float) -> float:
        return 1 / level

    def level_at(self, log_multiplier: float) -> float:
        return math.exp(-log_multiplier)

    def pure_epsilon(self, level: float) -> float:
        return level


def accounting_library() -> Any:
    import dp_accounting  # Takes a second, which a pure-epsilon run need not pay.

    logging.getLogger("absl").setLevel(logging.ERROR)  # It warns of each RDP order that it skips.
    return dp_accounting
