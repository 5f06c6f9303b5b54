"""Automatic clipping (Bu et al., arXiv 2206.07136): every unit is scaled to nearly the bound, up as well as down."""

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.clipping.static import Static

_STABILITY = 0.01


class Normalize(Static):
    def factors(self, norms: Floats, bounds: Floats) -> Floats:
        return bounds / (norms + _STABILITY)
