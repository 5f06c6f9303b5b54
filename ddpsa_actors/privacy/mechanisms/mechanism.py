"""What a noise distribution must say of itself: how it is drawn, what it costs, and what it looks like."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words, piecewise
from ddpsa_actors.runtime.streams import RandomSource, Streams

_DISTANCES = np.linspace(0, 100, 2001)
_SAMPLED_VALUES = 1 << 20


class NoiseRequest(NamedTuple):
    """A request asks for [actors, length] noise, in which each row comes from that actor's own stream for the round.

    Draw through `sampled` or `transformed`, so that the run replays and no noise is used twice.
    """

    streams: RandomSource
    purpose: str
    actors: Sequence[int]
    round: int
    length: int
    level: float | None = None
    """The mechanism's level for one release, as set or as calibrated, for noise whose shape depends on the budget."""

    def transformed(self, transform: Callable[[Words], Floats]) -> Floats:
        """Returns [actors, length] noise, by applying `transform` to uniform 64-bit words, one for each value."""
        return piecewise(transform, self.streams.words(self.purpose, self.actors, self.round, self.length), reuse=True)

    def sampled(self, sample: Callable[[np.random.Generator], Any]) -> Any:
        """Returns [actors, length] noise, by calling `sample` with each actor's own NumPy generator for one row."""
        return np.array([sample(self.streams.generator(self.purpose, actor, self.round)) for actor in self.actors])


class Mechanism:
    """A mechanism says how noise is drawn and what one release costs. Derive from it, and pass it as `mechanism=`.

    Define `order`, `draw`, and one or more ways of accounting. `level` is the scenario's setting for one release: here
    the noise multiplier, and in a `PureMechanism` epsilon. The accountants believe what the class declares.
    """

    order: ClassVar[int]
    """1 if the noise is scaled to the L1 norm, 2 for L2."""
    is_integer: ClassVar[bool] = False
    """Whether it defines `draw_steps` in place of `draw` and `draw_part`."""
    least_steps: float = 0.0
    """The smallest scale, in quantisation units, for which its accounting holds."""
    most_steps: float = math.inf
    """The largest scale, in quantisation units, that its sampler draws exactly."""
    options: Mapping[str, Any] = MappingProxyType({})
    """The scenario's privacy.options."""
    _level: float = 1.0
    """The level at which `sample` draws, which is the run's once that is known."""
    _is_symmetric: bool = False
    """Whether its noise is proved to be as likely as its negative, which gives a tighter bound under sampling."""

    @property
    def name(self) -> str:
        """Returns what statements and messages call this mechanism."""
        return type(self).__name__

    # The noise

    def draw(self, request: NoiseRequest) -> Floats:
        """Returns [actors, length] float64 noise of scale 1, to be scaled by the multiplier and the sensitivity."""
        raise NotImplementedError

    def draw_part(self, request: NoiseRequest, parts: int) -> Floats:
        """Returns [actors, length] noise shares, of which any `parts` rows add up to one row of `draw`.

        Noise that many clients or servers add together needs it.
        """
        raise NotImplementedError

    def draw_steps(self, request: NoiseRequest, scales: Floats, parts: int) -> Ints:
        """Returns [actors, length] integer noise shares, of which any `parts` rows add up to the full noise.

        `scales` has the full noise's scale for each of the [length] values, in quantisation units.
        """
        raise NotImplementedError

    @property
    def is_divisible(self) -> bool:
        """Says whether its noise can be split into noise shares."""
        return self.is_integer or type(self).draw_part is not Mechanism.draw_part

    def on_ring_of(self, bits: int) -> "Mechanism":
        """Returns the mechanism to use on a ring of that width, which is itself unless the width changes it."""
        return self

    # What it looks like. Without a density, its own draws tell.

    def log_density(self, distance: Floats) -> Floats | None:
        """Returns the log density of standard noise at each distance from zero, up to a constant, or None if unknown.

        The audit's test is built from it.
        """
        return None

    @cached_property
    def median_size(self) -> float:
        """Returns the median absolute value of noise of scale 1, against which `enough-noise` tests."""
        if (density := self._density) is None:
            return float(np.quantile(self._sizes, 0.497))  # On the safe side of its sampling error.
        mass = np.cumsum(density) - (density + density[0]) / 2
        return float(np.interp(mass[-1] / 2, mass, _DISTANCES))

    def size_beyond(self, chance: float) -> float:
        """Returns a size that noise of scale 1, or a share of it, exceeds with about that chance."""
        if (density := self._density) is None:
            return float(self._sizes.max()) * math.log(chance) / -math.log(_SAMPLED_VALUES)
        return float(_DISTANCES[density > chance * density[0]].max())

    @cached_property
    def deviation(self) -> float:
        """Returns the standard deviation of noise of scale 1."""
        if (density := self._density) is None:
            return float(np.sqrt(np.mean(self._sizes**2)))
        return math.sqrt(np.trapezoid(density * _DISTANCES**2) / np.trapezoid(density))

    @cached_property
    def _density(self) -> Floats | None:
        logarithms = self.log_density(_DISTANCES)
        return None if logarithms is None else np.exp(logarithms - logarithms.max())

    @cached_property
    def _sizes(self) -> Floats:
        return np.abs(self.sample(_SAMPLED_VALUES))

    def sample(self, length: int) -> Floats:
        """Returns [length] values of noise of scale 1, which are the same every time."""
        request, scale = NoiseRequest(Streams(0), "sample", [0], 1, length, self._level), min(1e4, self.most_steps)
        if self.is_integer:
            return self.draw_steps(request, np.full(length, scale), 1)[0] / scale
        return self.draw(request)[0]

    # Levels

    def multiplier(self, level: float) -> float:
        """Returns the noise multiplier at this level, which is the noise's scale over the sensitivity."""
        return level

    def level_at(self, log_multiplier: float) -> float:
        """Returns the level whose noise multiplier has that natural logarithm. Calibration searches with it."""
        return math.exp(log_multiplier)

    def level_with(self, level: float, draws: float) -> float:
        """Returns the level when the full noise of `draws` parties hides a unit.

        Further noise is post-processing, so the same level always holds.
        """
        return level

    def joint_sensitivity(self, groups: float) -> float:
        """Returns the sensitivity, in the mechanism's norm, of this many groups that each have sensitivity 1."""
        return groups if self.order == 1 else math.sqrt(groups)

    # Accounting, of one release. Each method that gives an answer adds an accountant, and the tightest one counts.

    def pure_epsilon(self, level: float) -> float | None:
        """Returns the pure epsilon of one release without sampling, or None if there is none."""
        return None

    def dp_event(self, level: float) -> Any:
        """Returns one release without sampling as an event of dp-accounting, or None if there is none."""
        return None

    def rdp_curve(self, level: float, orders: Ints) -> Floats | None:
        """Returns a bound on the Renyi divergence of one unsampled release at each of these whole orders, or None."""
        return None

    def loss_distribution(self, level: float, sampling_rate: float, step: float) -> Any:
        """Returns one release's privacy loss distribution for dp-accounting, on a grid of that step, or None.

        It may ignore the sampling rate, which only makes epsilon larger.
        """
        return None

    def gaussian_mu(self, level: float) -> float | None:
        """Returns mu if one release is like a Gaussian shift by mu deviations. The audit then tests that mu."""
        return None

    def exact_epsilon(self, level: float, releases: float, delta: float) -> float | None:
        """Returns the epsilon of this many releases without sampling, if it has a closed form."""
        return None

    def loss_width(self, level: float) -> float:
        """Returns roughly how far the privacy loss of one release reaches, which decides the accountant's grid."""
        return (1 / self.multiplier(level)) ** self.order


class PureMechanism(Mechanism):
    """Derive from this if noise of scale sensitivity / epsilon gives pure epsilon-DP under an L1 bound.

    Its `level` is then that epsilon, and `draw` is all that it must define.
    """

    order = 1

    def multiplier(self, level: float) -> float:
        """Returns the noise multiplier at this epsilon, which is its inverse."""
        return 1 / level

    def level_at(self, log_multiplier: float) -> float:
        """Returns the epsilon whose noise multiplier has that natural logarithm."""
        return math.exp(-log_multiplier)

    def pure_epsilon(self, level: float) -> float:
        """Returns the level itself, which is the pure epsilon of one release without sampling."""
        return level


def accounting_library() -> Any:
    import dp_accounting  # Takes a second, which a pure-epsilon run need not pay.

    return dp_accounting


@contextmanager
def accounting_quietly() -> Iterator[None]:
    """The library warns of each RDP order that it skips, and first configures the root logger if nobody has."""
    accounting_library()
    logger, placeholder = logging.getLogger("absl"), logging.NullHandler()
    level = logger.level
    logger.setLevel(logging.ERROR)
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
        logger.setLevel(level)
