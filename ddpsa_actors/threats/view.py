"""What a coalition has: the messages of its members, their own secrets, and public knowledge."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.federation.events import Outcome, Secrets, ServerNoise, Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.data.dataset import Dataset, Records
from ddpsa_actors.privacy.ledger import TRAINING
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.names import index_of, role_of
from ddpsa_actors.sharing.encoding import Encoding
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.federation import Parties
from ddpsa_actors.simulation.tracing import Recording, Trace, trace_of

ClientRound = tuple[str, int]
M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class View:
    """A view is what a coalition has: its members' messages, their own secrets, and what is public.

    It holds nothing from which the seed, another party's records or its randomness can be reached.
    """

    members: tuple[str, ...]
    from_round: int
    received: list[Envelope]
    sent: list[Envelope]
    own_updates: dict[ClientRound, Floats]
    """The noisy updates of the members who are clients."""
    own_records: dict[str, Records]
    scheme: Scheme | None
    encoding: Encoding
    record_counts: Ints
    first_weights: Floats
    common_bounds: dict[int, Floats | None] = field(default_factory=dict)
    """The bounds of each round. They come with the models, which every coalition is taken to see."""
    own_noise: dict[tuple[str, int], Words] = field(default_factory=dict)
    """What the members who are servers added to their sums, by round."""
    own_secrets: dict[tuple[str, int], Any] = field(default_factory=dict)
    """The keys and seeds that the members drew, by round, under a protocol that has any."""

    def encoding_in(self, round: int) -> Encoding:
        """Returns the round's encoding. On a narrow ring or with integer noise, it follows that round's bounds."""
        return self.encoding.at(self.common_bounds.get(round))

    def messages(self, kind: type[M]) -> list[tuple[str, str, M]]:
        """Returns (sender, recipient, message) for each message of that kind which a member received or sent."""
        return [
            (each.sender, each.recipient, each.message)
            for each in (*self.received, *self.sent)
            if isinstance(each.message, kind)
        ]

    def weights_in(self, round: int, client: str | None = None) -> Floats:
        """Returns the latest model seen by that round, or else the starting one.

        Of several, the one that `client` got.
        """
        models = sorted(self.messages(GlobalModel), key=lambda each: each[1] == client)
        seen = {model.round: model.weights for _, _, model in models if model.round <= round}
        return seen[max(seen)] if seen else self.first_weights


@dataclass(frozen=True)
class Truth:
    """This is what really happened. It scores guesses, and never makes them."""

    noisy: dict[ClientRound, Floats]
    exact: dict[ClientRound, Floats]
    outcomes: dict[int, Outcome]
    server_noise: dict[tuple[str, int], Words] = field(default_factory=dict)

    @property
    def rounds_with_server_noise(self) -> set[int]:
        return {round for (_, round), noise in self.server_noise.items() if noise.any()}

    def nearest_update(self, key: ClientRound, guess: Floats) -> Floats | None:
        """Returns the update of that round or, if a faulty client misnumbered it, whichever of its own is closest."""
        if key in self.noisy:
            return self.noisy[key]
        own = (update for (client, _), update in self.noisy.items() if client == key[0])
        return min(own, key=lambda update: float(np.abs(update - guess).max()), default=None)


@dataclass
class Tape:
    """This is all that happened in the sums of one query."""

    setup: Setup
    parties: Parties
    dataset: Dataset | None
    """It is None outside training."""
    truth: Truth = field(default_factory=lambda: Truth({}, {}, {}))
    delivered: list[Envelope] = field(default_factory=list)
    sent: list[Envelope] = field(default_factory=list)
    secrets: dict[tuple[str, int], Any] = field(default_factory=dict)
    updates: Recording = field(default_factory=Recording)
    """It has the updates as a user's protocol got them, if there is one."""

    def trace(self) -> Trace:
        real = self.updates
        real.sends, real.deliveries, real.outcomes = self.sent, self.delivered, self.truth.outcomes
        return trace_of(self.setup, self.parties.cast, real)

    def view(self, members: Iterable[str], from_round: int) -> View:
        """A coalition that is there from round 1 also sees the sums before training."""
        inside, setup, truth = dict.fromkeys(members), self.setup, self.truth
        first = setup.schedule.first if from_round == 1 else from_round
        clients = [name for name in inside if role_of(name) == "client"]

        def records_of(client: str, dataset: Dataset) -> Records:
            return Records(*(array[dataset.rows_of(index_of(client))].copy() for array in dataset.train))

        def own(table: dict[tuple[str, int], Any]) -> dict[tuple[str, int], Any]:
            return {key: each for key, each in table.items() if key[0] in inside and key[1] >= first}

        return View(
            members=tuple(inside),
            from_round=first,
            received=[each for each in self.delivered if each.recipient in inside and each.message.round >= first],
            sent=[each for each in self.sent if each.sender in inside and each.message.round >= first],
            own_updates=own(truth.noisy),
            own_records={name: records_of(name, self.dataset) for name in clients if self.dataset},
            scheme=setup.scheme,
            encoding=setup.encoding,
            record_counts=setup.record_counts,
            first_weights=setup.first_weights,
            common_bounds={round + 1: each.bounds for round, each in truth.outcomes.items() if setup.plan.lattice},
            own_noise=own(truth.server_noise),
            own_secrets=own(self.secrets),
        )


class Wiretap(Observer):
    """A wiretap keeps every message of a run, so that any coalition's view can be cut from it afterwards."""

    _sees_every_sum = True

    def __init__(self) -> None:
        self.tapes: list[Tape] = []

    @property
    def truth(self) -> Truth:
        """Returns each update, noise share and outcome of training, against which guesses are scored."""
        return self.tapes[-1].truth

    def started(self, simulation: Any) -> None:
        """Takes hold of what is public, and of the records for the members' own views."""
        dataset = simulation.learning.problem.dataset if simulation.setup.query.name == TRAINING else None
        self.tapes.append(Tape(simulation.setup, simulation.parties, dataset))

    def sent(self, envelope: Envelope) -> None:
        """Keeps the message as its sender has it."""
        self.tapes[-1].sent.append(envelope)

    def delivered(self, envelope: Envelope) -> None:
        """Keeps the message as its recipient has it."""
        self.tapes[-1].delivered.append(envelope)

    def measured(self, actor: str, event: object) -> None:
        """Keeps each update, noise share and outcome in `self.truth`."""
        if isinstance(event, Update):
            self.truth.noisy[actor, event.round] = event.noisy.copy()
            self.truth.exact[actor, event.round] = event.exact.copy()
            if self.tapes[-1].setup.protocol.is_own:
                self.tapes[-1].updates.measured(actor, event)
        elif isinstance(event, Outcome):
            self.truth.outcomes[event.round] = event
        elif isinstance(event, ServerNoise):
            self.truth.server_noise[actor, event.round] = event.encoded
        elif isinstance(event, Secrets):
            self.tapes[-1].secrets[actor, event.round] = event.content

    def view(self, members: Iterable[str], from_round: int = 1) -> View:
        """Returns the `View` of training that the coalition with these members has, from that round on."""
        return self.tapes[-1].view(members, from_round)
