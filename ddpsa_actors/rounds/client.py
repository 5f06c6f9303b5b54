"""A client's round: gradients, clip, compress, noise, encode, upload."""

import logging
from collections.abc import Callable
from functools import partial
from typing import ClassVar, Protocol

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.learning.clipped_sums import Batch, Clipped
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.rounds.events import Prepared, Update
from ddpsa_actors.rounds.isolation import OwnRecords
from ddpsa_actors.rounds.messages import GlobalModel
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.actor import Actor, Port
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.streams import Party
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.sharing.schemes import Scheme, Shares


class ClientSteps:
    """This class is a client's arithmetic. Derive from it, and name the subclass as your client's `steps`.

    Clients are computed in batches, so every array has one row for each of `batch.clients`. One object serves all
    batches in turn, so any state must be keyed by `batch.clients`. It reaches only the current batch's records
    (`self.learner`) and streams (`self.setup.streams`).
    """

    remembers: ClassVar[tuple[str, ...]] = ()
    """The attributes that a checkpoint keeps. They may hold plain data and NumPy arrays."""
    tag_key: bytes | None = None
    """The secret key that came with the batch's model, if a defence sends one."""

    _ignores_max_norm: ClassVar[bool] = False

    def __init__(self, setup: Setup, learner: OwnRecords) -> None:
        self.setup, self.plan, self.learner = setup, setup.plan, learner

    def prepare(self, batch: Batch) -> Prepared:
        """Takes a batch of clients from the round's model to what they upload."""
        prepared = self._noisy_sums(batch)
        if (scheme := self.setup.scheme) is None:
            return prepared
        encoded = self._encode(prepared)
        prepared = prepared.with_shares(self.share(encoded, scheme, batch))
        for defence in self.setup.defences:
            prepared = defence.after_sharing(prepared, encoded, self.tag_key, self.setup.streams)
        return prepared

    def _noisy_sums(self, batch: Batch) -> Prepared:
        plan, streams = self.plan, self.setup.streams
        clipped = self.clip(batch)  # It takes the gradients too, since most are clipped without being materialised.
        exact = self.learner.compressed(clipped, batch) if plan.compresses_clipped_sums else clipped.sums
        if plan.has_votes:
            exact = np.hstack([exact, self.vote(clipped)])
        noise = self.noise(clipped.bounds, batch)
        noisy = plan.add_noise(exact, noise, streams, batch.clients, batch.round, common_bounds=batch.bounds)
        return Prepared(
            batch, clipped, exact, noisy.values, [], noise_in_steps=noisy.lattice_noise, noisy_in_steps=noisy.on_lattice
        )

    def clip(self, batch: Batch) -> Clipped:
        """Takes each unit's gradient at `batch.weights`, clips it, and sums by client.

        The result has `sums` [clients, parameters], `bounds` [clients, groups] and `norms` [groups, units]. The
        guarantee rests on no unit moving a group of its client's sum by more than that group's bound. The work is in
        `learning/clipped_sums.py`. Under client-level privacy, any compression comes first, and `sums` is shorter.
        """
        return self.learner.clipped(batch, self.plan.clipper)

    def vote(self, clipped: Clipped) -> Floats:
        """Returns [clients, groups] votes on the next bounds. Each unit adds 1/2 if it is within a bound, else -1/2."""
        return self.plan.clipper.votes(clipped.norms, clipped.bounds, clipped.units)

    def noise(self, bounds: Floats, batch: Batch) -> Floats:
        """Returns [clients, length] noise for bounds of [clients, groups], to be added to the sums and the votes.

        A row is the full noise, a noise share, or zeros if clients add none. Integer noise is in quantisation units.
        The guarantee rests on its scale, and on its being fresh for each client and round.
        """
        return self.plan.client_noise(bounds, self.setup.streams, batch.clients, batch.round)

    def _encode(self, prepared: Prepared) -> Words:
        encoding = self.setup.encoding.at(prepared.batch.bounds)
        if prepared.noisy_in_steps is None:
            return encoding.encode(prepared.noisy)
        return encoding.ring.from_signed(prepared.noisy_in_steps)  # Integer noise was added after rounding.

    def share(self, encoded: Words, scheme: Scheme, batch: Batch) -> Shares:
        """Splits [clients, length] ring elements into shares, indexed [server][client].

        Fewer servers than the scheme's threshold learn nothing, as long as the masks are uniform and never reused.
        """
        return scheme.split_with(encoded, partial(self.setup.streams.words, "mask", batch.clients, batch.round))


class Executor(Protocol):
    """An executor runs `ClientSteps.prepare` for a client. How it batches that work, and where, is its own affair."""

    def update_for(self, client: int, model: GlobalModel) -> Update: ...

    def all_steps(self) -> dict[str, ClientSteps]:
        """Returns the objects that do the clients' arithmetic, under names that are the same in a resumed run."""


class OwnUpdates:
    """This is a client's only way to anything computed from its records, so it is where privacy is paid for."""

    __slots__ = ("_name", "_party", "_services")

    def __init__(self, party: Party, name: str, services: Callable[[], tuple[Executor, Ledger]]) -> None:
        self._party, self._name, self._services = party, name, services

    async def update_for(self, client: int, model: GlobalModel) -> Update:
        """Returns the client's update at that model. It is charged first, since a failure tells something too."""
        if client not in self._party.indices:
            self._party.require_own([client], "the update")
        executor, ledger = self._services()
        ledger.charge(self._name, model.round)
        return executor.update_for(client, model)


class Client(Actor):
    """A client answers each round's model with one update. Derive from it to change what it does or sends."""

    steps: ClassVar[type[ClientSteps]] = ClientSteps
    """The class that does its arithmetic."""
    remembers: ClassVar[tuple[str, ...]] = ("round",)
    digest: bytes | None = None
    """The hash of the round's model, which `defences.same_model` leaves here."""

    def __init__(self, name: str, network: Port, setup: Setup, workshop: OwnUpdates) -> None:
        """`workshop` charges the ledger for each of this client's updates, and has the executor compute it."""
        super().__init__(name, network)
        self.setup, self.workshop, self.index = setup, workshop, index_of(name)
        self.round = 0

    async def receive(self, sender: str, message: Message) -> None:
        """Answers a new `GlobalModel` that came in time, and ignores anything else."""
        if not isinstance(message, GlobalModel):
            self.ignore(message, "unexpected")
        elif message.round == self.round:
            self.ignore(message, "repeated")
        elif message.round < self.round or self.now > message.due:
            self.ignore(message, "late")  # An answer could not count, and would still cost privacy.
        elif self.setup.defences and not all(each.accepts(self, message) for each in self.setup.defences):
            self.ignore(message, "unexpected")
        else:
            self.round = message.round
            update = await self.workshop.update_for(self.index, message)  # It charges, and runs `ClientSteps.prepare`.
            self.report(update)
            self.upload(update)

    def upload(self, update: Update) -> None:
        """Sends the update as the protocol asks: one share to each server, or whole to the parameter server."""
        uploads = self.setup.protocol.uploads(self, update)
        for defence in self.setup.defences:
            uploads = defence.at_upload(self, update, uploads)
        for recipient, message in uploads:
            self.send(recipient, message)
        self.log(logging.DEBUG, "update sent", self.round)
