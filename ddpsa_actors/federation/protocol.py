"""A protocol takes the clients' updates to one sum over one agreed set of them. A defence checks it on the way.

`client` and `parameter_server` below are the parties of private_sum.py.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar, cast

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.errors import RunError
from ddpsa_actors.federation.events import Prepared, Update
from ddpsa_actors.federation.messages import CheckedMessage, GlobalModel
from ddpsa_actors.privacy.guarantee import Trust
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Envelope, Message, Outbox
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.rings import Ring, WordRing
from ddpsa_actors.sharing.schemes import Additive, Scheme, Shamir, Shares

T = TypeVar("T")


class Wait(NamedTuple):
    """The parameter server waits until `enough` of the senders have sent this kind, or until that kind's deadline.

    `aggregate` yields it, and gets the first such message of each sender, by sender.
    """

    kind: type[CheckedMessage]
    senders: Collection[str]
    enough: int


Roles = Mapping[str, tuple[type[Actor], int]]
Phases = Generator[Wait, dict[str, Any], T]
"""It yields each wait, gets back the replies by sender, and returns its result."""


class Aborted(Exception):
    """A protocol raises this if the round cannot give a sum, with the reason as its text. The model stays as it is."""


class Protocol(ABC):
    """A protocol takes the clients' noisy updates to their sum. It is public, so any state belongs to the parties.

    Its vectors are [length] arrays of the numbers that it `computes_in`.
    """

    messages: ClassVar[tuple[type[CheckedMessage], ...]]
    """Its kinds of message, each with its `ROUTE`. One with more fields is a `@dataclass(frozen=True, eq=False)`."""
    invariants: ClassVar[tuple[type[Any], ...]] = ()
    """Its own invariants. One takes the place of a general invariant of the same name."""
    computes_in: ClassVar[Literal["ring", "field", "floats"]] = "ring"
    """The default "ring" is modulo a power of two, "field" allows thresholds, and "floats" encodes nothing."""
    options: Mapping[str, Any] = {}
    """The scenario's `sharing.options`."""
    clients: int
    """How many clients the federation has."""
    usual_cohort: int
    """How many of them a round invites, on average."""
    scenario: Scenario
    """The scenario, without its seed."""
    length: int
    """How many values an update has. It is set only once rounds run."""
    scheme: Scheme | None
    defences: Sequence["Defence"]
    is_own = False
    weight_scale = 1  # In the ring, a sum is this many times too large.
    parameter_server: ClassVar[type[Actor] | None] = None  # Only where it is not the usual one.

    def parties(self) -> Roles:
        """Returns each further role with its class and its number of parties, as in `{"region": (Region, 3)}`.

        Those are then called `region-0`, `region-1` and `region-2`, in `[[faults]]` and in coalitions too.
        """
        return {}

    @cached_property
    def servers(self) -> tuple[str, ...]:
        """Returns the names of all parties but the clients and the parameter server."""
        return tuple(f"{role}-{index}" for role, (_, count) in self.parties().items() for index in range(count))

    @abstractmethod
    def trust(self) -> Trust:
        """Declares who must not collude, and how small a sum the others can see. Every epsilon rests on it."""

    @abstractmethod
    def client_part(self) -> "ClientPart":
        """Returns a new object for what one client does."""

    @abstractmethod
    def aggregate(self, parameter_server: Any, request: GlobalModel) -> Phases[Words | Floats]:
        """Takes the parameter server through a round, and returns the sum as a vector. It yields each `Wait`.

        It sends the request to `parameter_server.cohort`, and names the clients in the sum to
        `parameter_server.include`. It may raise `Aborted`.
        """

    def for_sums_of(self, length: int, scheme: Scheme | None, defences: Sequence["Defence"] = ()) -> Self:
        bound = copy.copy(self)
        bound.length, bound.scheme, bound.defences = length, scheme, defences
        return bound

    def add(self, vectors: Iterable[Any]) -> Any:
        """Returns the sum of any number of vectors."""
        return self.scheme.add(list(vectors)) if self.scheme else sum(vectors, np.zeros(self.length))

    def subtract(self, left: Any, right: Any) -> Any:
        """Returns the difference of two vectors."""
        return self.scheme.ring.subtract(left, right) if self.scheme else left - right

    def masks(self, party: Any, round: int, count: int = 1, label: str = "") -> Words:
        """Returns [count, length] uniform masks that only this party knows. Each round and label has its own."""
        return self._ring.reduce(_draw(party, f"mask/{label}", round, count * self.length)).reshape(count, self.length)

    def seed(self, party: Any, round: int, label: str = "") -> bytes:
        """Returns 32 secret bytes, which can be sent in place of a mask. Each round and label has its own."""
        return _draw(party, f"seed/{label}", round, 4).tobytes()

    def expand(self, seed: bytes) -> Words:
        """Returns the mask that a seed stands for."""
        return self._ring.reduce(replace(cast(Scheme, self.scheme), ring=WordRing()).expand(seed))

    def split(
        self, party: Any, round: int, secret: Words, shares: int, threshold: int | None = None, label: str = ""
    ) -> list[Words]:
        """Returns shares that add up to the secret. With a `threshold`, `interpolate` needs only that many."""
        scheme = self._sharing(shares, threshold)
        masks = self.masks(party, round, scheme.threshold - 1, f"shares/{label}")
        return [scheme.expand(of_one[0]) for of_one in scheme.split(secret[None], masks.reshape(1, -1))]

    def interpolate(self, shares: Mapping[int, Words], threshold: int) -> Words:
        """Returns the secret behind shares with a threshold, or sums of such, each under its place in `split`."""
        return self._sharing(threshold, threshold).reconstruct(shares)

    def _sharing(self, shares: int, threshold: int | None) -> Scheme:
        if threshold is None:
            return Additive(self._ring, shares, shares, self.length)
        if self.computes_in != "field" or not 2 <= threshold <= shares:
            raise RunError('a threshold lies between 2 and the number of shares, and needs computes_in = "field".')
        return Shamir(self._ring, shares, threshold, self.length)

    @property
    def _ring(self) -> Ring:
        if self.scheme is None:
            raise RunError('no float is uniform, so masks and shares need computes_in = "ring" or "field".')
        return self.scheme.ring

    def reader(self, setup: Any) -> "Reader":
        """Returns what works out how much a coalition's mail determines."""
        return Reader()

    def agree(self, holdings: Mapping[str, frozenset[str]]) -> frozenset[str]:
        return frozenset.intersection(*holdings.values())

    def stages(self, stages: Any) -> Any:
        for defence in self.defences:
            stages = defence.stages(stages)
        return stages

    def attachments(self, prepared: Prepared, encoded: Words, key: bytes | None, streams: RandomSource) -> Shares:
        """Returns what a batch of clients sends beside its shares, indexed [server][client]."""
        return []


def _draw(party: Any, purpose: str, round: int, count: int) -> Words:
    index = 0 if party.name == PARAMETER_SERVER else index_of(party.name)
    return party.setup.streams.words(f"{role_of(party.name)}'s {purpose}", [index], round, count)[0]


class ClientPart(Remembering, ABC):
    """This is a protocol's part in one client, which only uploads. `client.setup.protocol` is the protocol."""

    def request_in(self, client: Any, sender: str, message: Message) -> GlobalModel | None:
        """Returns the message if the client is to answer it with an update. It deals with any other by itself."""
        if not isinstance(message, GlobalModel):
            client.ignore(message, "unexpected")
        elif message.round == client.round:
            client.ignore(message, "repeated")
        elif message.round < client.round or client.now > message.due:
            client.ignore(message, "late")  # An answer could not count, and would still cost privacy.
        else:
            return message
        return None

    @abstractmethod
    def uploads(self, client: Any, update: Update) -> Outbox:
        """Returns what the client sends of `update.vector`, as pairs of recipient and message."""

    def upload(self, client: Any, update: Update) -> None:
        client.send_all(self.uploads(client, update))


class Defence:
    """A defence is a part of the protocol that it is built for, which calls it at fixed points of a round."""

    name: ClassVar[str]
    """Its key in [defences]."""
    sends_key: ClassVar[bool] = False
    """Whether the request carries a key of this defence. There is room for one."""
    appended_values: ClassVar[int] = 0
    """How many ring elements it adds to each share and each sum."""
    keeps_the_sum: ClassVar[bool] = True
    """Whether what is released is still the sum of the included updates."""
    fewest_clients = 0

    @property
    def summary(self) -> dict[str, Any]:
        """Returns what the run's summary says of it, beside whom it caught."""
        return {}

    def stages(self, stages: Any) -> Any:
        """Returns the clients' stages, with any that it replaces."""
        return stages

    def is_well_formed(self, message: Message) -> bool:
        """Says whether a message that has the protocol's form also holds what this defence needs."""
        return True


class Observation(NamedTuple):
    """An observation is one thing that a coalition has seen: a sum over some clients, of updates or of shares."""

    round: int
    clients: tuple[str, ...]
    """It is empty where the coalition did not see whose sum was asked for."""
    server: int | None
    """The server whose shares are summed. None if the value is a sum of the encoded updates themselves."""
    value: Words
    is_sum: bool = False
    """Whether it is a result of summing, and not something that one client uploaded."""
    is_masked: bool = False
    """Whether masks that the coalition cannot remove are still on it, so that it should look uniform."""


@dataclass
class Findings:
    """These are what some mail determines. The probe and the audits all start from them."""

    observations: list[Observation] = field(default_factory=list)
    noise_bounds: list[tuple[int, Floats]] = field(default_factory=list)
    """Each round in which a server was asked to scale its noise, with the bounds that it was told."""
    unread: list[Envelope] = field(default_factory=list)
    """The messages that are in none of the observations."""


OwnSecrets = Mapping[tuple[str, int], Any]
"""These are the secrets that a coalition's members drew, by party and round."""


class Reader:
    """A reader stands beside its protocol, and no party calls it. This one finds nothing that is not in the clear."""

    def read(self, mail: Iterable[Envelope], secrets: OwnSecrets) -> Findings:
        """Takes well-formed messages, each from a party of the role that sends its kind."""
        return Findings(unread=list(mail))

    def masks_on_proofs(
        self, mail: Sequence[Envelope], encoded: Mapping[tuple[str, int], Words]
    ) -> Iterator[tuple[str, int, Words]]:
        """Yields each client and round of whose proof the mail opens something, with the masks on that.

        It finds them from the true updates in `encoded`. Unless they are uniform and fresh, the opening leaks.
        """
        return iter(())
