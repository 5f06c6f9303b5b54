"""The two seams of a round: the protocol that takes updates to one sum, and the defences that check it on the way."""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.rounds.events import Prepared, Update
from ddpsa_actors.rounds.messages import GlobalModel, MessageChecks
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Envelope, Message, Outbox
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.sharing.schemes import Scheme


class Observation(NamedTuple):
    """An observation is one thing that a coalition has seen: a sum over some clients, of updates or of shares."""

    round: int
    clients: tuple[str, ...]
    server: int | None
    """The server whose shares are summed. None if the value is a sum of the encoded updates themselves."""
    value: Words
    has_server_noise: bool = False
    is_masked: bool = False
    """Whether masks that the coalition cannot remove are still on it, so that it should look uniform."""


OwnSecrets = Mapping[tuple[str, int], Any]
"""These are the secrets that a coalition's members drew, by party and round."""


class SortedMail(NamedTuple):
    """This is a round's mail as the audit reads it. Shares and sums are by the index of their server."""

    shares: dict[int, Words]
    """The shares of the audited client."""
    sums: dict[int, Words]
    rest: list[Envelope]
    """The messages that are on none of the protocol's routes for those two."""


class AggregationProtocol(ABC):
    """A protocol carries the clients' updates to the parameter server, and gives it their sum over one agreed set.

    It keeps no state, since that belongs to its actors. `parameter_server` below is of its own class for that role.
    """

    actors: ClassVar[Mapping[str, type[Actor]]]
    """By role, the class that holds the protocol's steps. A user's class for that role is put on top of it."""

    has_client_secrets: ClassVar[bool] = False
    """Whether clients send more than their upload, and hold secrets that help to read other clients' mail."""

    def __init__(self, servers: tuple[str, ...], scheme: Scheme | None) -> None:
        self.servers, self.scheme = servers, scheme

    # The round

    @abstractmethod
    def open_round(self, parameter_server: Any, model: GlobalModel) -> None:
        """Has the parameter server send the model to its cohort, and wait for the first phase's replies."""

    @abstractmethod
    def uploads(self, client: Any, update: Update) -> Outbox:
        """Returns what a client sends of its update, as pairs of recipient and message."""

    @abstractmethod
    def proceed(self, parameter_server: Any) -> None:
        """Ends a phase with the replies that came. The last phase calls `release` with the sum, or `abort`."""

    # What collectors, invariants, the probe and the audit ask

    @property
    def messages_per_upload(self) -> int:
        return 1

    def invariants(self) -> Sequence[type[Any]]:
        """Returns the protocol's own invariants. One takes the place of a general invariant of the same name."""
        return ()

    def observations(
        self, mail: Sequence[Envelope], noised_rounds: Container[int], secrets: OwnSecrets
    ) -> Iterator[Observation]:
        """Yields what these well-formed messages show, besides any update that travelled in the clear."""
        return iter(())

    def bounds_for_noise(self, message: Message) -> Floats | None:
        """Returns the bounds by which the message asks a party other than a client to scale its noise."""
        return None

    def sorted_mail(
        self, mail: Sequence[Envelope], client: str, checks: MessageChecks, secrets: OwnSecrets
    ) -> SortedMail:
        return SortedMail({}, {}, list(mail))


class Defence:
    """A defence is called at fixed points of a round. Each hook does nothing until a subclass overrides it.

    The assembly makes it from its entry in `DEFENCES`. It keeps no state, and every party may see it. A protocol can
    add hooks of its own in a subclass.
    """

    name: ClassVar[str]
    """Its key in [defences]."""
    sends_key: ClassVar[bool] = False
    """Whether it defines `key`. The model carries one key, so only one defence of a run may."""
    appended_values: ClassVar[int] = 0
    """How many ring elements it adds to each share and each sum."""

    actors: ClassVar[Mapping[str, type[Actor]]] = {}
    """By role, a class with the steps that it adds to the protocol's."""
    steps: type | None = None
    """A class with what it adds to the honest clients' arithmetic."""
    keeps_the_sum: ClassVar[bool] = True
    """Whether what is released is still the sum of the included updates."""
    fewest_clients = 0

    @property
    def summary(self) -> dict[str, Any]:
        """Returns what the run's summary says of it, beside whom it caught."""
        return {}

    def key(self, streams: RandomSource, round: int) -> bytes | None:
        """Returns a secret that the parameter server sends to the clients with the model."""
        return None

    def accepts(self, client: Any, model: GlobalModel) -> bool:
        """Says whether the client answers this model."""
        return True

    def after_sharing(self, prepared: Prepared, encoded: Words, key: bytes | None, streams: RandomSource) -> Prepared:
        """Adds to the work of a batch of clients, whose encoded updates are [clients, length]."""
        return prepared

    def at_upload(self, client: Any, update: Update, uploads: Outbox) -> Outbox:
        """Returns the messages that the client sends in place of the protocol's."""
        return uploads

    def is_well_formed(self, message: Message) -> bool:
        """Says whether a message that has the protocol's form also holds what this defence needs."""
        return True

    def masks_on_openings(
        self, mail: Sequence[Envelope], encoded: Mapping[tuple[str, int], Words]
    ) -> Iterator[tuple[str, int, Words]]:
        """Yields for the probe each client and round of which its messages open something, with the masks on that.

        It finds them from the true updates in `encoded`. Unless they are uniform and fresh, the opening leaks.
        """
        return iter(())
