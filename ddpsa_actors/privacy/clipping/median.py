"""The paper's rule: each client clips at a quantile of its own records' norms."""

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, blocks, quantiles
from ddpsa_actors.privacy.clipping.rule import ClippingRule


class Median(ClippingRule):
    reads_records = True

    def own_bounds(self, norms: Floats, sizes: Ints) -> Floats:
        bounds = np.zeros((len(sizes), len(norms)))  # An empty draw keeps its 0.
        for block in blocks(sizes):
            if block.size:
                by_client = norms[:, block.rows].reshape(len(norms), -1, block.size)
                bounds[block.clients] = quantiles(by_client, [self.settings.quantile])[0].T
        return bounds
