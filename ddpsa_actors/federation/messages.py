"""The messages that every protocol has, and what a protocol declares of each of its own: its route, check and size."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.privacy.clipping import SMALLEST_BOUND
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.runtime.messages import Message, arrays_in
from ddpsa_actors.scenario.names import PARAMETER_SERVER, are_clients, as_set
from ddpsa_actors.sharing.schemes import Payload, Scheme

ROUND_DEADLINES = 4
"""No round lasts longer than this many times `federation.deadline_ms`."""
BYTES_PER_CLIENT_ID = 4
_OURS = "ddpsa_actors."
_TIMES = int, float, np.integer
_FLOATS = tuple(map(np.dtype, (np.float32, np.float64, np.float16)))
_LISTS = tuple, list, set, frozenset


class Route(NamedTuple):
    """A route says which role sends a kind of message to which: "client", "parameter-server", or a protocol's own.

    A message between any other roles is dropped, with a warning. An alarm has neither role, and only goes to oneself.
    """

    sender: str | None = None
    recipient: str | None = None
    deadlines: int = ROUND_DEADLINES
    """It is awaited for this many times `federation.deadline_ms` from the start of its round, which is at most four."""
    carries: Literal["update", "share", "sum", None] = None
    """Its payload is the sender's noisy update in the clear, a share of that, or a sum of shares."""
    begins: str | None = None
    """The phase of the round that begins when it is sent."""
    can_diverge: bool = False
    """Whether training that diverges can make a built-in party send it malformed."""


_NO_ROUTE = Route()


class MessageChecks:
    """These checks say whether a message's content has the type, shape and range that a run allows."""

    def __init__(
        self,
        plan: Plan,
        scheme: Scheme | None,
        parameters: int,
        clients: int,
        of_defences: Sequence[Callable[[Message], bool]],
        expects_key: bool,
        sent_back: int = 0,
    ) -> None:
        self.sent_back = sent_back
        self.plan, self.scheme, self.parameters, self.expects_key = plan, scheme, parameters, expects_key
        self.expects_bounds = plan.first_bounds() is not None
        self._clients, self._of_defences = clients, of_defences
        self._known_clients = frozenset[str]()

    def is_well_formed(self, message: Message) -> bool:
        """Judges the content, whoever sent it to whom. A user's own kind has no form to break."""
        if not isinstance(message, CheckedMessage):
            return True
        return message.is_well_formed(self) and all(check(message) for check in self._of_defences)

    def are_bounds(self, bounds: Any) -> bool:
        """Limits their range, since a lattice's quantisation unit and the noise's scale follow from them."""
        least = SMALLEST_BOUND**2 if self.plan.lattice else 0
        most = SMALLEST_BOUND**-2 if self.plan.lattice or self.plan.placement else math.inf
        is_vector = is_real_vector(bounds, len(self.plan.clipper.groups))
        return is_vector and all(least <= each <= most for each in bounds.tolist())

    def are_clients(self, names: Any) -> bool:
        if not isinstance(names, _LISTS) or not {str, np.str_}.issuperset(map(type, names)):
            return False
        if self._known_clients.issuperset(names):  # A round's lists are all parts of its cohort.
            return True
        if not are_clients(names, self._clients):
            return False
        self._known_clients = as_set(tuple(names))
        return True


@dataclass(frozen=True, slots=True, eq=False)
class CheckedMessage(Message):
    """A protocol's messages derive from this class, and each is held to its `ROUTE` and its form as it arrives."""

    ROUTE: ClassVar[Route]

    def __init_subclass__(cls) -> None:
        """A user's kind that derives from a protocol's is larger by the arrays in its further fields."""
        if (
            not cls.__module__.startswith(_OURS)
            and cls.value_count is CheckedMessage.value_count
            and not hasattr(cls.__base__, "ROUTE")
        ):
            cls.value_count = Message.value_count  # type: ignore[method-assign]
        if (
            hasattr(cls, "ROUTE")
            and "ROUTE" not in vars(cls)
            and cls.payload_bytes is _built_in_kind(cls).payload_bytes
        ):
            cls.payload_bytes = property(_bytes_with_further_fields)  # type: ignore[assignment]

    @property
    def value_count(self) -> int:
        """Returns 0, since it carries no update."""
        return 0

    def is_well_formed(self, checks: MessageChecks) -> bool:
        """Says whether its content makes sense. One that does not is dropped and counted."""
        return True


@dataclass(frozen=True, slots=True, eq=False)
class Vector(CheckedMessage):
    """This message carries one vector of your protocol. Derive a kind from it, with a `ROUTE` and any more fields."""

    payload: Any
    """[length] of the numbers that the protocol computes in."""

    def is_well_formed(self, checks: MessageChecks) -> bool:
        """Says whether the payload is one vector."""
        return (
            checks.scheme.is_vector(self.payload) if checks.scheme else is_real_vector(self.payload, checks.plan.length)
        )


@dataclass(frozen=True, slots=True, eq=False)
class NamesClients(CheckedMessage):
    clients: tuple[str, ...]

    @property
    def payload_bytes(self) -> int:
        """Returns four bytes for each client that it names."""
        return self._bytes_of_names()

    def _bytes_of_names(self) -> int:
        return BYTES_PER_CLIENT_ID * operator.length_hint(self.clients)


@dataclass(frozen=True, slots=True, eq=False)
class CarriesVector(CheckedMessage):
    payload: Payload | Floats
    bits: int = field(default=64, kw_only=True, repr=False)
    """On the wire, a narrow ring's values are packed to this width."""
    tags: Words | None = field(default=None, kw_only=True, repr=False)
    """The tags of a linear MAC, which `defences.verify_sums` shares and sums like the payload."""
    digest: bytes | None = field(default=None, kw_only=True, repr=False)
    """The hash of what the client was sent, which `defences.same_model` compares."""

    @property
    def value_count(self) -> int:
        """Returns the length of the payload, or 0 if that is a seed."""
        return self.payload.size if isinstance(self.payload, np.ndarray) else 0

    @property
    def payload_bytes(self) -> int:
        """Returns the size of the packed payload, with any tags and digest."""
        if self.tags is None and self.digest is None:
            return self._packed(self.payload)
        return self._packed(self.payload) + self._packed(self.tags) + size_of(self.digest)

    def _packed(self, content: object) -> int:
        if isinstance(content, np.ndarray) and type(self.bits) is int and self.bits != 64:
            return -(-content.size * self.bits // 8)
        return size_of(content)


@dataclass(frozen=True, slots=True, eq=False)
class GlobalModel(CheckedMessage):
    """The parameter server asks a client for its update at these weights, by the virtual time `due`.

    `weights` is [parameters]. `bounds` is [groups], or None unless all clients clip alike.
    """

    ROUTE = Route(PARAMETER_SERVER, "client", deadlines=1, can_diverge=True)

    weights: Floats
    bounds: Floats | None
    due: int
    key: bytes | None = field(default=None, kw_only=True, repr=False)
    """A secret for the clients, if a defence needs one. No server may learn it."""
    version: int = field(default=0, kw_only=True, repr=False)
    """How many steps the model has taken."""
    sent_back: Floats | None = field(default=None, kw_only=True, repr=False)
    """The vectors of an algorithm's `sends_back`, end to end."""

    @property
    def payload_bytes(self) -> int:
        """Returns the size of the weights, the bounds, the key and what an algorithm sends back."""
        return size_of(self.weights) + size_of(self.bounds) + size_of(self.key) + size_of(self.sent_back)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        is_rightly_unbounded = self.bounds is None and not checks.expects_bounds
        return (
            is_time(self.due)
            and is_real_vector(self.weights, checks.parameters)
            and (is_rightly_unbounded or checks.are_bounds(self.bounds))
            and (self.key is None or checks.expects_key)
            and (is_real_vector(self.sent_back, checks.sent_back) if checks.sent_back else self.sent_back is None)
        )


@dataclass(frozen=True, slots=True, eq=False)
class Deadline(CheckedMessage):
    """This alarm tells a party to stop waiting."""

    ROUTE = Route()


@dataclass(frozen=True, slots=True, eq=False)
class NextRound(CheckedMessage):
    """This alarm tells the parameter server to open the round."""

    ROUTE = Route()


@dataclass(frozen=True, slots=True, eq=False)
class Garbled(CheckedMessage):
    """This stands for something that was sent and cannot be kept as it is. It reaches no actor."""

    ROUTE = Route()


def route_of(message: Message) -> Route:
    """Returns the route of its kind or of the kind that it derives from, and an empty one for a user's own kind."""
    return message.ROUTE if isinstance(message, CheckedMessage) else _NO_ROUTE


def is_derived(message: Message) -> bool:
    """Says whether its kind is a user's, even if that derives from one of a protocol's."""
    return "ROUTE" not in vars(type(message))


def further_fields(message: Message) -> list[Any]:
    """Returns the values of the fields that a user's kind has beyond those of the protocol's, or beyond its round."""
    known = {each.name for each in fields(_built_in_kind(type(message)))}
    return [getattr(message, each.name) for each in fields(message) if each.name not in known]


def _built_in_kind(kind: type) -> Any:
    return next((each for each in kind.__mro__ if "ROUTE" in vars(each)), Message)


def _bytes_with_further_fields(message: Message) -> int:
    further = sum(each.nbytes for each in arrays_in(further_fields(message)))
    return _built_in_kind(type(message)).payload_bytes.fget(message) + further


def is_upload(message: Message) -> bool:
    return route_of(message).carries in ("update", "share")


def size_of(content: object) -> int:
    """Measures malformed content too, on its way to being ignored."""
    return content.nbytes if isinstance(content, np.ndarray) else len(content) if isinstance(content, bytes) else 0


def is_bytes(value: object, length: int) -> bool:
    return type(value) is bytes and len(value) == length


def is_time(value: object) -> bool:
    return isinstance(value, _TIMES) and math.isfinite(value)


def is_real_vector(value: object, length: int) -> bool:
    return type(value) is np.ndarray and value.shape == (length,) and value.dtype in _FLOATS
