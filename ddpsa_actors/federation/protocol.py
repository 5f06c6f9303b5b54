"""A protocol takes the clients' updates to one sum over one agreed set of them. A defence checks it on the way.

`client` and `parameter_server` below are the parties of private_sum.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, TypeVar

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.federation.events import Prepared, Update
from ddpsa_actors.federation.messages import CheckedMessage, GlobalModel
from ddpsa_actors.privacy.guarantee import Trust
from ddpsa_actors.runtime.messages import Envelope, Message, Outbox
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.sharing.schemes import Scheme, Shares

T = TypeVar("T")


class Wait(NamedTuple):
    """The parameter server waits until `enough` of the senders have sent this kind, or until that kind's deadline."""

    kind: type[CheckedMessage]
    senders: Collection[str]
    enough: int


Phases = Generator[Wait, dict[str, Any], T]
"""It yields each wait, gets back the replies by sender, and returns its result."""


class Aborted(Exception):
    """The round cannot give a sum, for the reason in the text."""


class Protocol(ABC):
    """A protocol is public and keeps no state. That belongs to the parties and their parts."""

    messages: ClassVar[tuple[type[CheckedMessage], ...]]
    """Its kinds of message in the order of a round. Each declares its route, its form and its size."""
    invariants: ClassVar[tuple[type[Any], ...]] = ()
    """Its own invariants. One takes the place of a general invariant of the same name."""

    def __init__(self, servers: tuple[str, ...], scheme: Scheme | None, defences: Sequence["Defence"] = ()) -> None:
        self.servers, self.scheme, self.defences = servers, scheme, defences

    @classmethod
    @abstractmethod
    def trust(cls, scenario: Scenario, cohort: int) -> Trust:
        """Declares who must not collude, in cohorts of that usual size. Every epsilon that is stated rests on it."""

    @abstractmethod
    def client_part(self) -> "ClientPart":
        """Returns what one client does under this protocol."""

    @abstractmethod
    def aggregate(self, parameter_server: Any, request: GlobalModel) -> Phases[Words | Floats]:
        """Takes the parameter server through a round, and returns the sum, which is encoded if there is a scheme.

        It sends the request to the cohort, and settles the clients with `include`.
        """

    def reader(self, setup: Any) -> "Reader":
        """Returns what works out how much a coalition's mail determines."""
        return Reader()

    def agree(self, holdings: Mapping[str, frozenset[str]]) -> frozenset[str]:
        return frozenset.intersection(*holdings.values())

    def attachments(self, prepared: Prepared, encoded: Words, key: bytes | None, streams: RandomSource) -> Shares:
        """Returns what a batch of clients sends beside its shares, indexed [server][client]."""
        return []


class ClientPart(Remembering, ABC):
    """This is a protocol's part in a client."""

    def request_in(self, client: Any, message: Message) -> GlobalModel | None:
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
        """Returns what the client sends of its update, as pairs of recipient and message."""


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
