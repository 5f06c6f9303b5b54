"""A common bound that noisy votes move toward a quantile of the norms (Andrew et al., arXiv 1905.03871)."""

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.clipping.rule import ClippingRule


class PrivateQuantile(ClippingRule):
    @property
    def vote_share(self) -> float:
        return self.settings.budget_share

    def next_bounds(self, bounds: Floats, mean_votes: Floats) -> Floats:
        unclipped = np.clip(0.5 + mean_votes, 0, 1)
        return bounds * np.exp(-self.settings.rate * (unclipped - self.settings.quantile))
