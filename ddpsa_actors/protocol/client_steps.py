"""A client's arithmetic: clip, vote, noise, encode, share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.learning.clipped_sums import Clipped
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.local_work import Batch
from ddpsa_actors.privacy.mechanisms.mechanism import NoiseRequest
from ddpsa_actors.protocol.contexts import Contexts
from ddpsa_actors.protocol.own_records import OwnRecords
from ddpsa_actors.protocol.readings import Prepared
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.party_streams import Party
from ddpsa_actors.sharing.encoding import FixedPoint, Wrapping
from ddpsa_actors.sharing.mac import linear_mac
from ddpsa_actors.sharing.schemes import Scheme, Shares


class ClientSteps:
    """Every array has one row per client of a batch. It reaches the records and streams of those clients only."""

    def __init__(self, setup: Setup, learner: OwnRecords) -> None:
        self.setup, self.plan, self.learner = setup, setup.plan, learner

    tag_key: bytes | None = None
    """The one that came with the batch's model."""

    def prepare(self, batch: Batch) -> Prepared:
        own, scheme = self.setup.releases.update(batch, self._noised), self.setup.scheme
        shares: Shares = []
        tags = None
        if scheme:
            encoded = self._encoded(own)
            tags = self._shared_tags(encoded, batch)
            shares = self.share(encoded, scheme, batch)
        return Prepared(batch, own.clipped, own.exact, own.noisy, shares, own.steps, own.noise_in_steps, tags=tags)

    def _shared_tags(self, encoded: Words, batch: Batch) -> Shares | None:
        if self.tag_key is None or (scheme := self.setup.tag_scheme) is None:
            return None
        masks = self.setup.streams.words("mask/tags", batch.clients, batch.round, scheme.random_words)
        return scheme.split(linear_mac(encoded, self.tag_key, scheme.ring), masks)

    def _encoded(self, own: Prepared) -> Words:
        encoding = self.setup.encoding.at(own.batch.bounds)
        return (
            encoding.encode(own.noisy) if own.noisy_in_steps is None else encoding.ring.from_signed(own.noisy_in_steps)
        )

    def _noised(self, batch: Batch) -> Prepared:
        clipped = self.clip(batch)
        exact = np.hstack([clipped.sums, self.vote(clipped)]) if self.plan.has_votes else clipped.sums
        rounding = NoiseRequest(self.setup.streams, "noise/rounding", batch.clients, batch.round, self.plan.length)
        noisy = self.plan.noise.added(exact, self.noise(clipped.bounds, batch), batch.bounds, rounding)
        return Prepared(batch, clipped, exact, noisy.values, [], (), noisy.noise_in_units, noisy.in_units)

    def clip(self, batch: Batch) -> Clipped:
        return self.learner.clipped(batch, self.plan.clipper)

    def vote(self, clipped: Clipped) -> Floats:
        return self.plan.clipper.votes(clipped.norms, clipped.bounds, clipped.units)

    def noise(self, bounds: Floats, batch: Batch) -> Floats:
        return self.plan.client_noise(bounds, self.setup.streams, batch.clients, batch.round)

    def share(self, encoded: Words, scheme: Scheme, batch: Batch) -> Shares:
        return scheme.split(encoded, self.setup.streams.words("mask", batch.clients, batch.round, scheme.random_words))


class StepsRunner:
    """Holds the one instance of a `ClientSteps` class, and opens the secrets of one batch at a time to it."""

    def __init__(self, kind: type[ClientSteps], contexts: Contexts, learner: Learner, may_wrap: bool = False) -> None:
        self.is_built_in = kind is ClientSteps
        self._batch = Party("client", ())
        setup = contexts.of(self._batch)
        if may_wrap and isinstance(setup.encoding, FixedPoint):
            setup = setup._replace(encoding=Wrapping(**vars(setup.encoding)))
        self._steps = kind(setup, OwnRecords(learner, self._batch))

    @contextmanager
    def acting_for(self, clients: Sequence[int], tag_key: bytes | None = None) -> Iterator[ClientSteps]:
        self._batch.indices, self._steps.tag_key = clients, tag_key
        try:
            yield self._steps
        finally:
            self._batch.indices, self._steps.tag_key = (), None
