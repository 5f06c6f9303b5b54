"""The bound on each update's L2 norm that `defences.max_norm` enforces, and how honest clients stay within it.

noise that others add, or none:  clip -> scale down -> upload                 it stretches no L2 distance
distributed noise:               clip -> scale down -> noise share -> upload  the bound is widened for the noise
local noise:                     clip -> noise -> scale down -> upload        it is post-processing
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.guarantee import REJECTIONS_SHARE_OF_DELTA, Guarantee
from ddpsa_actors.privacy.quantisation import MIN_NOISE_UNITS, Calibration, Quantisation
from ddpsa_actors.sharing.encoding import Lattice

_MOST_UNITS = 2**25
"""The quantisation units in a proved norm. Each further bit makes a proof a hundred elements longer."""
_FAR_LARGER = 5


@dataclass(frozen=True)
class NormBound:
    max_norm: float
    proved_norm: float
    """No update with a larger norm is accepted."""
    rounding: float
    """How much longer encoding can make an update."""
    follows_noise: bool
    """Whether an honest client scales its noisy update down, and not its clipped sum."""
    lattice: Lattice | None

    @classmethod
    def of(cls, max_norm: float, calibration: Calibration, quantisation: Quantisation, is_encoded: bool) -> "NormBound":
        guarantee, length, encoding = calibration.guarantee, calibration.layout.length, quantisation.encoding
        lattice = encoding if isinstance(encoding, Lattice) else None
        rounding = encoding.step * (math.sqrt(length) + 2) if is_encoded or lattice else 1e-9 * max_norm
        if rounding > max_norm / 2:
            raise InputError(f"Rounding alone could fill defences.max_norm = {max_norm:g}. Raise sharing.digits.")
        proved_norm, follows_noise = max_norm, bool(guarantee.mechanism and guarantee.against == "all_servers")
        if guarantee.can_reject_honest_clients:
            assert quantisation.first_bound is not None
            sensitivity = quantisation.sensitivity(np.array([quantisation.first_bound])).item()
            deviation = calibration.scale_per_bound * sensitivity / math.sqrt(guarantee.parts)
            unit = encoding.step if lattice else 0.0
            proved_norm = _widened(max_norm, deviation, unit, length, _surprise_in(guarantee)) + rounding
        return cls(max_norm, proved_norm, rounding, follows_noise, lattice)

    def scaled_down(self, updates: Floats) -> Floats:
        """Returns the [clients, 1] factors with which honest clients keep to `max_norm`."""
        return np.minimum(1, self.factors_to(self.max_norm, updates))

    def factors_to(self, norm: float, updates: Floats) -> Floats:
        """Returns the [clients, 1] factors that make the updates as long as they can be and still encode within it."""
        # Groups may have finer quantisation units than the coarsest, and a proof counts every unit as that.
        values = self.lattice.to_units(updates) * self.lattice.step if self.lattice else updates.astype(np.float64)
        with np.errstate(all="ignore"):
            return np.nan_to_num((norm - self.rounding) / np.linalg.norm(values, axis=1, keepdims=True), posinf=1)

    def warnings(self, clipping_bound: float | None) -> Iterator[str]:
        if clipping_bound and self.proved_norm > _FAR_LARGER * self.max_norm:
            yield (
                f"To admit the noise shares, the proved norm is {self.proved_norm:.3g}, which is "
                f"{self.proved_norm / clipping_bound:.3g} times the clipping bound. A cheat can leave out its noise "
                'and spend all of that on poison. With privacy.noise = "central" or "servers", it is max_norm itself.'
            )


def digits_for_proofs(max_norm: float, calibration: Calibration, digits: int) -> int:
    """Returns as many of the decimal digits as keep a proof short."""
    guarantee, norm = calibration.guarantee, max_norm
    scale = calibration.scale_per_bound * (guarantee.rule.first_bound(0.0) or 0.0) / math.sqrt(guarantee.parts)
    if guarantee.can_reject_honest_clients:
        norm = _widened(max_norm, scale, 0.0, calibration.layout.length, _surprise_in(guarantee))
    fitting = math.floor(math.log10(_MOST_UNITS / norm))
    if 0 < scale < MIN_NOISE_UNITS * 10.0**-fitting:
        raise InputError(
            f"defences.max_norm = {max_norm:g} is too large beside noise of scale {scale:.3g}: a proof's quantisation "
            "unit follows that norm, and rounding would eat the noise. Lower defences.max_norm."
        )
    return min(digits, fitting)


def _surprise_in(guarantee: Guarantee) -> float:
    """Returns the negative logarithm of the chance that one honest update may have of being rejected.

    A rejection can be seen, and may come under either of two neighbouring inputs. So a chance of p in all adds
    (1 + e^epsilon) p to delta.
    """
    updates = guarantee.rounds * (guarantee.cohorts.fixed_size or guarantee.cohorts.clients)
    honest = guarantee.without_cheating()
    epsilon = honest.epsilon_against(honest.insiders_of(honest.against), honest.most_rounds) or 0.0
    return math.log(updates / (REJECTIONS_SHARE_OF_DELTA * guarantee.privacy.delta)) + float(np.logaddexp(0, epsilon))


def _widened(norm: float, deviation: float, unit: float, length: int, surprise: float) -> float:
    """Returns a norm that a vector within `norm`, plus noise, exceeds with a chance under e^-surprise.

    The noise is Gaussian, or with a `unit` Skellam. Its part along the vector has Bernstein's bound, and its squared
    norm that of Laurent and Massart. Over the range that matters, Skellam noise has no larger a moment generating
    function than Gaussian noise that is `excess` times as variable.
    """
    t, grain, excess = surprise + math.log(4), unit / deviation, 1.0
    if unit:
        of_each = t + math.log(2 * length)
        reach = grain * (math.sqrt(2 * of_each) + grain * of_each + 10)
        excess = (math.sinh(min(reach, 100) / 2) / (reach / 2)) ** 2
    along = deviation * (math.sqrt(2 * t) + grain * t)
    return math.sqrt(norm**2 + 2 * norm * along + excess * deviation**2 * (length + 2 * math.sqrt(length * t) + 2 * t))
