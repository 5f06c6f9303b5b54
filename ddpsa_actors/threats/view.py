"""What a coalition has: the messages of its members, their own secrets, and public knowledge."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.learning.data.dataset import Records
from ddpsa_actors.rounds.events import Outcome, Secrets, ServerNoise, Update
from ddpsa_actors.rounds.messages import GlobalModel
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.scenario.names import index_of, role_of
from ddpsa_actors.sharing.encoding import Encoding
from ddpsa_actors.sharing.schemes import Scheme
from ddpsa_actors.simulation.simulation import Simulation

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


class Wiretap(Observer):
    """A wiretap keeps every message of a run, so that any coalition's view can be cut from it afterwards."""

    def __init__(self) -> None:
        self.truth = Truth({}, {}, {})
        self._delivered: list[Envelope] = []
        self._sent: list[Envelope] = []
        self._secrets: dict[tuple[str, int], Any] = {}

    def started(self, simulation: Any) -> None:
        """Takes hold of the simulation, for what is public and for the members' own records."""
        self._simulation: Simulation = simulation

    def sent(self, envelope: Envelope) -> None:
        """Keeps the message as its sender has it."""
        self._sent.append(envelope)

    def delivered(self, envelope: Envelope) -> None:
        """Keeps the message as its recipient has it."""
        self._delivered.append(envelope)

    def measured(self, actor: str, reading: object) -> None:
        """Keeps each update, noise share and outcome in `self.truth`, against which guesses are scored."""
        if isinstance(reading, Update):
            self.truth.noisy[actor, reading.round] = reading.noisy.copy()
            self.truth.exact[actor, reading.round] = reading.exact.copy()
        elif isinstance(reading, Outcome):
            self.truth.outcomes[reading.round] = reading
        elif isinstance(reading, ServerNoise):
            self.truth.server_noise[actor, reading.round] = reading.encoded
        elif isinstance(reading, Secrets):
            self._secrets[actor, reading.round] = reading.content

    def view(self, members: Iterable[str], from_round: int = 1) -> View:
        """Returns the `View` of the coalition with these members, from that round on."""
        inside, setup = dict.fromkeys(members), self._simulation.setup
        dataset = self._simulation.learning.problem.dataset
        rows = {name: dataset.rows_of(index_of(name)) for name in inside if role_of(name) == "client"}
        return View(
            tuple(inside),
            from_round,
            [each for each in self._delivered if each.recipient in inside and each.message.round >= from_round],
            [each for each in self._sent if each.sender in inside and each.message.round >= from_round],
            {key: update for key, update in self.truth.noisy.items() if key[0] in inside and key[1] >= from_round},
            {name: Records(*(array[own].copy() for array in dataset.train)) for name, own in rows.items()},
            setup.scheme,
            setup.encoding,
            setup.record_counts,
            setup.first_weights,
            {round + 1: each.bounds for round, each in self.truth.outcomes.items()} if setup.plan.lattice else {},
            {key: noise for key, noise in self.truth.server_noise.items() if key[0] in inside and key[1] >= from_round},
            {key: each for key, each in self._secrets.items() if key[0] in inside and key[1] >= from_round},
        )
