"""One private sum, from the clients' records to its use. Each sum takes one round.

    parameter server   invite the cohort                                       ParameterServer._private_sum
    client             charge the ledger                                       OwnUpdates.update_for
                       contribute -> clip -> noise -> encode -> share          Stages.prepare
                       upload                                                  Client.upload
    protocol           shares or masks -> one agreed set of clients -> a sum   Protocol.aggregate
    parameter server   decode -> central noise -> the query's use of the sum   ParameterServer.release

Every party has a `setup`. Its `query` says what is summed, as training.py does for gradients. Its `protocol` hides the
single updates, as protocols/multi_server/protocol.py does with secret shares, and its `scheme` is None if nothing hides
them. Its `schedule` says who is invited. Its `plan` has the clipping bounds and the scale of the noise.

A run has one place for its noise: each client, each server, or the parameter server. Where the parties each add a share
of it, the shares are sized so that the smallest sum that can be released still has all of it.

Privacy protects a unit, which is a record or a whole client. A group is a part of the vector, such as a layer, that has
a clipping bound of its own. A batch is several clients, which are computed together for speed.
"""

import logging
import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.errors import RunError
from ddpsa_actors.federation.events import Outcome, Prepared, Update
from ddpsa_actors.federation.messages import Deadline, GlobalModel, NextRound, is_real_vector
from ddpsa_actors.federation.protocol import Aborted, ClientPart, Phases
from ddpsa_actors.federation.setup import NO_OPTIONS, Setup
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.optimizer import OptimizerState
from ddpsa_actors.privacy.compression import CompressorState, PartyCompressor
from ddpsa_actors.privacy.ledger import Account
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.actor import Actor, Port
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.runtime.state import Remembering, State
from ddpsa_actors.scenario.names import client_names, index_of
from ddpsa_actors.sharing.schemes import Scheme, Shares

if TYPE_CHECKING:
    from ddpsa_actors.federation.records import OwnRecords


class Stages(NamedTuple):
    """These stages take a batch of clients from their records to their shares, with one row for each client.

    They call the methods of a `ClientSteps`, which users may override. A defence or a cheat replaces a whole stage.
    """

    steps: "ClientSteps"
    clip: Callable[[Batch], Clipped]
    noise: Callable[[Floats, Batch], Floats]
    limit: Callable[[Prepared], Prepared]
    """It leaves a noisy update as it is, unless a defence bounds its norm."""
    encode: Callable[[Prepared], Words]

    @classmethod
    def of(cls, steps: "ClientSteps") -> "Stages":
        clip, encode = partial(steps.setup.query.clipped, steps), partial(_encoded, steps.setup)
        return cls(steps, clip, steps.noise, lambda prepared: prepared, encode)

    def prepare(self, batch: Batch, key: bytes | None) -> Prepared:
        """Returns what the clients upload. `key` and `attachments` are a defence's, such as a MAC's key and tags."""
        setup = self.steps.setup
        prepared = setup.query.noisy_update(self, batch)
        if setup.scheme:
            encoded = self.encode(prepared)
            prepared.shares = self.steps.share(encoded, setup.scheme, batch)
            prepared.attachments = setup.protocol.attachments(prepared, encoded, key, setup.streams)
        return prepared

    def noisy_sum(self, batch: Batch) -> Prepared:
        """Returns each client's sum of clipped contributions, with the client's own noise."""
        steps, plan = self.steps, self.steps.plan
        clipped = self.clip(batch)
        exact = steps.learner.compressed(clipped, batch) if plan.compresses_clipped_sums else clipped.sums
        if plan.has_votes:  # They move the next round's bounds, and get noise like any other value.
            exact = np.hstack([exact, steps.vote(clipped)])
        noise = self.noise(clipped.bounds, batch)
        noisy = plan.add_noise(exact, noise, steps.setup.streams, batch.clients, batch.round, batch.bounds)
        return self.limit(Prepared(batch, clipped, exact, noisy.values, noisy.on_lattice, noisy.lattice_noise))


def _encoded(setup: Setup, prepared: Prepared) -> Words:
    encoding = setup.encoding.at(prepared.batch.bounds)
    if prepared.integer_noisy is None:
        return encoding.encode(prepared.noisy)
    return encoding.ring.from_signed(prepared.integer_noisy)  # Integer noise was added after rounding.


class ClientSteps(Remembering):
    """This class is a client's arithmetic. Derive from it, and name the subclass as your client's `steps`.

    Clients are computed in batches, so every array has one row for each of `batch.clients`. One object serves all
    batches in turn, so any state must be keyed by `batch.clients`. It reaches only the current batch's records
    (`self.learner.records_of(client)`) and streams (`self.setup.streams`).
    """

    setup: Setup
    plan: Plan
    learner: "OwnRecords"
    options: Mapping[str, Any] = NO_OPTIONS
    """The scenario's `actors.options`."""

    def __init__(self, setup: Setup, learner: "OwnRecords") -> None:
        self.setup, self.plan, self.learner = setup, setup.plan, learner
        setup.give_options_to(self)

    def clip(self, batch: Batch) -> Clipped:
        """Takes each unit's gradient at `batch.weights`, clips it, and sums by client.

        Records are drawn by Poisson sampling at `training.sample_rate`.
        The result has `sums` [clients, parameters], `bounds` [clients, groups] and `norms` [groups, units]. The
        guarantee rests on no unit moving a group of its client's sum by more than that group's bound. Under
        client-level privacy, any compression comes first, and `sums` is shorter.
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

    def share(self, encoded: Words, scheme: Scheme, batch: Batch) -> Shares:
        """Splits [clients, length] ring elements into shares, indexed [server][client].

        Fewer servers than the scheme's threshold learn nothing, as long as the masks are uniform and never reused.
        """
        return scheme.split_with(encoded, partial(self.setup.streams.words, "mask", batch.clients, batch.round))


Compute = Callable[[int, GlobalModel], Update]
"""It has `Stages.prepare` run for a client's batch, and returns that client's row of the result as an `Update`."""


class OwnUpdates:
    """This is a client's only way to anything computed from its records, so it is where privacy is paid for."""

    __slots__ = ("_index", "_name", "_services")

    def __init__(self, name: str, services: Callable[[], tuple[Account, Compute]]) -> None:
        """The services are in a closure, so that no attribute of a client leads to other clients' records."""
        self._name, self._index, self._services = name, index_of(name), services

    def update_for(self, request: GlobalModel) -> Update:
        account, compute = self._services()
        account.charge(self._name, request.round)  # It comes first, since a failure tells something too.
        return compute(self._index, request)


class Client(Actor):
    """A client answers each round's request with one update. Derive from it to change what it does or sends."""

    steps: ClassVar[type[ClientSteps]] = ClientSteps
    """The class that does its arithmetic."""
    remembers = ("round",)
    setup: Setup
    options: Mapping[str, Any] = NO_OPTIONS
    """The scenario's `actors.options`."""
    _updates: OwnUpdates
    _part: ClientPart

    def __init__(self, name: str, network: Port, setup: Setup, updates: OwnUpdates) -> None:
        super().__init__(name, network)
        self.setup, self.index, self.round = setup, index_of(name), setup.schedule.first - 1
        self._updates, self._part = updates, setup.protocol.client_part()
        setup.give_options_to(self)

    async def receive(self, sender: str, message: Message) -> None:
        """Answers a new `GlobalModel` that came in time. Any other message is the protocol's to answer or ignore."""
        if request := self._part.request_in(self, sender, message):
            self.round = request.round
            update = self._updates.update_for(request)
            self.report(update)
            self.upload(update)

    def upload(self, update: Update) -> None:
        """Sends the update as the protocol asks: one share to each server, or whole to the parameter server."""
        self._part.upload(self, update)
        self.log(logging.DEBUG, "update sent", self.round)

    def checkpoint_state(self) -> State:
        return super().checkpoint_state() | self._part.checkpoint_state()

    def restore_state(self, state: State) -> None:
        super().restore_state(state)
        self._part.restore_state(state)


class ParameterServer(Actor):
    """The parameter server opens each round, gets the sum through the protocol, and uses it. Derive from it freely.

    A round ends in `release` or `abort`. `self.weights` is [parameters], and `self.bounds` is [groups] or None.
    """

    # Checkpoints fall between rounds, so nothing about the round in progress needs to be kept.
    remembers: ClassVar[tuple[str, ...]] = ("round", "weights", "weights_version", "bounds", "optimizer")
    remembers += ("_expander_state", "sent_back", "kept")
    options: Mapping[str, Any] = NO_OPTIONS
    """The scenario's `actors.options`."""
    sent_back: Floats | None  # An algorithm's vectors for the clients.
    kept: State  # An algorithm's state here.
    setup: Setup
    plan: Plan
    opened_at: int
    cohort: tuple[str, ...]
    included: tuple[str, ...]
    """The clients in the round's sum, once the protocol has settled on them."""
    left_out: dict[str, str]
    """Why each of the round's missing clients is missing."""
    awaited: type[Message] | None
    asked: frozenset[str]
    enough: int
    replies: dict[str, Any]
    """The replies of the phase in progress, by sender."""
    expander: PartyCompressor | None
    _phases: Phases[None]
    _early: dict[type[Message], dict[str, Message]]
    _encoded_sum: Words | None

    def __init__(self, name: str, network: Port, setup: Setup) -> None:
        super().__init__(name, network)
        self.setup, self.plan, compression = setup, setup.plan, setup.plan.compression
        self.weights, self.weights_version, self.bounds = setup.first_weights.copy(), 0, setup.plan.first_bounds()
        self.optimizer: OptimizerState = {}
        self.expander = PartyCompressor(compression, setup.streams, "expand") if compression else None
        self._expander_state: CompressorState = {}
        self.kept, self._early, length = {}, {}, setup.query.length_sent_back
        self.sent_back = np.zeros(length, self.weights.dtype) if length else None
        self.round, self.opened_at, self.awaited, self._encoded_sum = setup.schedule.first - 1, 0, None, None
        setup.give_options_to(self)
        self.set_alarm(0, NextRound(setup.schedule.first))

    def _private_sum(self) -> Phases[None]:
        """Runs one round. The protocol yields where it waits for replies, and raises `Aborted` if they fall short."""
        setup = self.setup
        self.cohort = client_names(setup.cohort(self.round))
        if len(self.cohort) < setup.min_clients:
            raise Aborted(f"{len(self.cohort)} clients were sampled, and min_clients is {setup.min_clients}")
        due, version = self.time_after(1), self.weights_version
        request = GlobalModel(self.round, self.weights, self.bounds, due, version=version, sent_back=self.sent_back)
        total: Any = yield from setup.protocol.aggregate(self, request)
        if setup.protocol.is_own:
            self._require_sum(total)
        if setup.scheme:
            self._encoded_sum, total = total, setup.encoding.at(self.bounds).decode(total)
        self.release(total)

    def _require_sum(self, total: Any) -> None:
        scheme, name = self.setup.scheme, type(self.setup.protocol).__name__
        if not (scheme.is_vector(total) if scheme else is_real_vector(total, self.plan.length)):
            raise RunError(f"{name}.aggregate must return the sum as one vector, as `add` gives it, not {total!r:.80}.")
        if not self.included and self.setup.min_clients:
            raise RunError(f"{name}.aggregate must name the clients in its sum to parameter_server.include.")

    def release(self, total: Floats) -> None:
        """Takes the decoded [length] sum over `self.included`, adds any central noise, and uses it for a step.

        Whatever is done to the sum after its noise is post-processing, and costs no privacy.
        """
        released = self.plan.with_central_noise(total, self.bounds, self.setup.streams, self.round, self._encoded_sum)
        self.setup.query.use(self, released)
        self.log(logging.INFO, "round completed", self.round, included=len(self.included), left_out=len(self.left_out))
        self.end_round(included=self.included, total=total, released=released)

    def abort(self, reason: str) -> None:
        """Ends the round with this reason, and leaves the model, the bounds and the optimizer as they are."""
        self.log(logging.INFO, "round aborted", self.round, reason=reason)
        self.end_round(abort_reason=reason)

    def end_round(self, **outcome: Any) -> None:
        """Reports an `Outcome` with these further fields, and sets the alarm that opens the next round."""
        self.awaited, self.replies, self._encoded_sum = None, {}, None
        self.set_alarm(self.now, NextRound(self.round + 1))
        state = self.weights, self.weights_version, self.bounds, self.optimizer
        self.report(Outcome(self.round, self.cohort, *state, left_out=self.left_out, **outcome))

    # What the protocol and the query ask of it

    def agree(self, holdings: dict[str, frozenset[str]]) -> frozenset[str]:
        """Takes the clients whose shares each server holds, and returns the largest set that enough servers hold."""
        return self.setup.protocol.agree(holdings)

    def include(self, clients: Iterable[str]) -> None:
        """Makes these the round's `included`. If they are fewer than `min_clients`, the round aborts."""
        clients = frozenset(clients)
        self.included = tuple(filter(clients.__contains__, self.cohort))
        if not self.left_out and len(self.included) < len(self.cohort):
            self.left_out = {each: "the protocol left it out" for each in self.cohort if each not in clients}
        if len(self.included) < self.setup.min_clients:
            raise Aborted(f"{len(self.included)} clients got through, and min_clients is {self.setup.min_clients}")

    def time_after(self, deadlines: int) -> int:
        """Returns the virtual time at which this many of the round's deadlines have passed."""
        return self.opened_at + deadlines * self.setup.deadline

    def due_of(self, message: Message, deadlines: int) -> float:
        return self.opened_at + deadlines * self.setup.deadline if message.round == self.round else -math.inf

    def expand_sum(self, values: Floats) -> Floats:
        """Returns a released sum as [parameters], which undoes any compression."""
        return self.expander.expand(values, self.round, self._expander_state) if self.expander else values

    # Waiting for replies

    async def receive(self, sender: str, message: Message) -> None:
        """Keeps each awaited reply in `self.replies`, and proceeds once there are enough or the deadline has come."""
        if isinstance(message, NextRound):
            self.open_round(message.round)
        elif isinstance(message, Deadline) and self.awaited:
            self.proceed()
        elif message.round != self.round or not self.awaited:
            self.ignore(message, "late")
        elif type(message) is not self.awaited:
            self._put_aside(sender, message)
        elif sender in self.replies or sender not in self.asked:
            self.ignore(message, "repeated" if sender in self.replies else "unexpected")
        else:
            self.replies[sender] = message
            if len(self.replies) >= self.enough:
                self.proceed()

    def _put_aside(self, sender: str, message: Message) -> None:
        """A built-in protocol asks for each reply. Under a user's, one may come before its phase."""
        if self.setup.protocol.is_own:
            self._early.setdefault(type(message), {}).setdefault(sender, message)
        else:
            self.ignore(message, "late")

    def open_round(self, round: int) -> None:
        """Draws the cohort and has the protocol send it the model, or aborts if the cohort is too small."""
        self.round, self.opened_at, self.included, self.left_out = round, self.now, (), {}
        self._phases, self._early = self._private_sum(), {}
        self._advance(None)

    def proceed(self) -> None:
        """Hands the protocol the replies that came, and lets it go on until it waits again or the round ends."""
        self._advance(self.replies)

    def _advance(self, replies: Any) -> None:
        self.awaited = None
        try:
            kind, senders, enough = self._phases.send(replies)
        except StopIteration:
            return
        except Aborted as aborted:
            self.abort(str(aborted))
        else:
            self.wait_for(kind, senders, enough, kind.ROUTE.deadlines)  # Each kind declares when it is due.

    def wait_for(self, kind: type[Message], senders: Iterable[str], enough: int, deadlines: int) -> None:
        """Begins a phase, which ends with `enough` replies of that kind, or `deadlines` after the round opened."""
        self.awaited, self.asked, self.enough = kind, frozenset(senders), enough
        self.replies = {sender: each for sender, each in self._early.pop(kind, {}).items() if sender in self.asked}
        # This replaces the last phase's alarm.
        self.set_alarm(self.time_after(deadlines if len(self.replies) < enough else 0), Deadline(self.round))
