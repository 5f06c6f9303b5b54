"""The plan joins the stages of an update with the guarantee that they give, so that the two cannot disagree."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.privacy.compression import Compression
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.privacy.noise import Noise, Noisy
from ddpsa_actors.privacy.quantisation import Calibration, Quantisation
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.sharing.encoding import Lattice

if TYPE_CHECKING:
    from ddpsa_actors.privacy.norm_bound import NormBound


class Plan:
    """An update goes through these stages, and each states the `length` of what it returns.

        clipper -> compression -> noise -> quantisation

    A whole client's update is compressed before it is clipped, and noise on a lattice comes after the quantisation.
    The noise is scaled to the clipper's bounds plus whatever rounding adds.

    `parameters` is the size of the model. `length` is that of an update, with any votes.
    """

    def __init__(
        self,
        clipper: Clipper,
        compression: Compression | None,
        calibration: Calibration,
        noise: Noise,
        quantisation: Quantisation,
        norm_bound: "NormBound | None" = None,
    ) -> None:
        self.norm_bound = norm_bound
        self.clipper, self.compression, self.noise, self.quantisation = clipper, compression, noise, quantisation
        self.guarantee, self.layout = guarantee, layout = calibration.guarantee, calibration.layout
        self.parameters = compression.parameters if compression else clipper.length
        self.length, self.has_votes = layout.length, layout.has_votes
        self.compresses_clipped_sums = compression is not None and not compression.precedes_clipping
        self._level = guarantee.release.level if guarantee.release else None
        self.scale_per_bound, self.vote_scale = calibration.scale_per_bound, quantisation.vote_scale
        self.smallest_bound, self.largest_bound = quantisation.smallest_bound, quantisation.largest_bound
        self.lattice = quantisation.encoding if isinstance(quantisation.encoding, Lattice) else None
        """The encoding, if its quantisation unit follows the bounds."""
        self._first_bound = quantisation.first_bound

        placement = guarantee.placement if guarantee.mechanism else None
        self.placement = placement.name if placement else None
        self.has_client_noise = bool(placement and placement.is_added_by_clients)
        self.has_server_noise = bool(placement and placement.noisy_servers)
        self.has_central_noise = bool(placement and placement.is_central)

    def first_bounds(self) -> Floats | None:
        """Returns the [groups] bounds common to all clients in round 1, or None if there are no common bounds."""
        return None if self._first_bound is None else np.full(len(self.clipper.groups), self._first_bound)

    def next_bounds(self, bounds: Floats | None, released: Floats, expected_units: float) -> Floats | None:
        """Returns the common bounds after a round that released this noisy total."""
        if bounds is None:
            return None
        moved = self.clipper.rule.next_bounds(bounds.copy(), released[self.layout.values :] / expected_units)
        return np.minimum(np.maximum(moved, self.smallest_bound), self.largest_bound)

    def allows(self, bounds: Floats | None) -> bool:
        """Says whether the noise for these bounds is neither rounded away nor so large that it wraps."""
        return bounds is None or bool(self.smallest_bound <= bounds.min() <= bounds.max() <= self.largest_bound)

    def client_noise(self, bounds: Floats, streams: RandomSource, clients: Sequence[int], round: int) -> Floats:
        """Returns [clients, length]: the full noise for each, a noise share, or zeros if clients add none."""
        if not self.has_client_noise:
            return self.noise.zeros(len(clients))
        return self.noise.draw(bounds, NoiseRequest(streams, "noise", clients, round, self.length, self._level))

    def add_noise(
        self,
        exact: Floats,
        noise: Floats,
        streams: RandomSource,
        clients: Sequence[int],
        round: int,
        common_bounds: Floats | None,
    ) -> Noisy:
        """Adds two arrays of [clients, length]. Before integer noise it rounds to the common bounds' lattice."""
        rounding = NoiseRequest(streams, "noise/rounding", clients, round, self.length, self._level)
        return self.noise.added(exact, noise, common_bounds, rounding)

    def server_noise(self, bounds: Floats, streams: RandomSource, server: int, round: int) -> Floats:
        """Returns one server's noise share, as [length]."""
        return self.noise.draw(
            bounds[None], NoiseRequest(streams, "server-noise", [server], round, self.length, self._level)
        )[0]

    def with_central_noise(
        self, total: Floats, bounds: Floats | None, streams: RandomSource, round: int, encoded: Words | None = None
    ) -> Floats:
        """Returns the [length] total with the parameter server's noise, or as it is if that adds none.

        `encoded` is the sum in the ring that the total was decoded from.
        """
        if not self.has_central_noise or bounds is None:
            return total
        request = NoiseRequest(streams, "central-noise", [0], round, self.length, self._level)
        if encoded is None or not self.guarantee.has_noise_in_ring:
            return self.noise.added_to_sum(total, bounds, request)
        # A cheat can push a sum to the ring's edge, where the decoded sum would show its sign. So noise comes first.
        encoding = self.quantisation.encoding.at(bounds)
        noise = self.noise.added_to_sum(total - encoding.decode(encoded), bounds, request)
        return encoding.decode(encoding.ring.add(encoded, encoding.encode_sum(noise)))

    def sensitivities(self, bounds: Floats) -> Floats:
        """Returns how far one unit can move each group of what the noise is added to, rounding included."""
        return self.noise.sensitivity(bounds)

    def scales(self, bounds: Floats) -> Floats:
        """Returns the scale of the full noise at each of an update's [length] positions."""
        return self.noise.scaled(np.ones((1, self.length)), bounds[None])[0]
