"""Who may send each of the protocol's messages to whom, and what it must hold."""

import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.privacy.clipping.rule import SMALLEST_BOUND
from ddpsa_actors.protocol.agreement import as_set
from ddpsa_actors.protocol.messages import (
    Deadline,
    Garbled,
    GlobalModel,
    Holdings,
    NextRound,
    Opening,
    PlainUpdate,
    Share,
    ShareSum,
    SumRequest,
)
from ddpsa_actors.protocol.same_model import DIGEST_BYTES
from ddpsa_actors.protocol.setup import Setup
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario.names import PARAMETER_SERVER, are_clients
from ddpsa_actors.sharing.mac import KEY_BYTES

_TIMES = int, float, np.integer
_FLOATS = tuple(map(np.dtype, (np.float32, np.float64, np.float16)))
_LISTS = tuple, list, set, frozenset


class MessageForm(NamedTuple):
    sender: str | None
    """The role. None for an alarm, which no other party may send."""
    recipient: str | None
    is_well_formed: Callable[[Any], bool]


class MessageForms:
    def __init__(self, setup: Setup) -> None:
        self._setup, self._has_bounds = setup, setup.plan.first_bounds() is not None
        self._known_clients = frozenset[str]()
        self._tag_scheme = setup.tag_scheme
        nobody = MessageForm(None, None, lambda message: False)
        self.by_kind: dict[type[Message], MessageForm] = {
            Opening: MessageForm(PARAMETER_SERVER, "server", self._is_opening),
            GlobalModel: MessageForm(PARAMETER_SERVER, "client", self._is_model),
            Share: MessageForm("client", "server", self._is_share),
            PlainUpdate: MessageForm("client", PARAMETER_SERVER, self._is_plain_update),
            Holdings: MessageForm("server", PARAMETER_SERVER, self._names_clients),
            SumRequest: MessageForm(PARAMETER_SERVER, "server", self._is_request),
            ShareSum: MessageForm("server", PARAMETER_SERVER, self._is_sum),
            Deadline: nobody,
            NextRound: nobody,
            Garbled: nobody,
        }

    def inherited_by(self, message: Message) -> MessageForm | None:
        """That of its kind, or of the protocol's kind from which a user derived it."""
        return self.by_kind.get(type(message)) or next(filter(None, map(self.by_kind.get, type(message).__mro__)), None)

    def is_well_formed(self, message: Message) -> bool:
        """Whoever sent it to whom. A user's own kind has no form to break."""
        form = self.inherited_by(message)
        return form is None or form.is_well_formed(message)

    def are_plain_shares(self, shares: Sequence[Any]) -> bool:
        """False unless they are all well formed, and need no tags or digest."""
        scheme, payloads = self._setup.scheme, list(map(attrgetter("payload"), shares))
        if scheme is None or self._tag_scheme or self._setup.compares_models or not scheme.is_share(payloads[0]):
            return False
        if len(set(map(type, payloads))) > 1:
            return False
        if isinstance(payloads[0], bytes):
            return len(set(map(len, payloads))) == 1
        are_alike = len(set(map(attrgetter("shape"), payloads))) == len(set(map(attrgetter("dtype"), payloads))) == 1
        return are_alike and scheme.ring.modulus > 2**63

    def _is_opening(self, opening: Opening) -> bool:
        return _is_time(opening.due) and self._names_clients(opening)

    def _is_model(self, model: GlobalModel) -> bool:
        plan = self._setup.plan
        is_rightly_unbounded = model.bounds is None and not self._has_bounds
        return (
            _is_time(model.due)
            and _is_real_vector(model.weights, plan.parameters)
            and (is_rightly_unbounded or self._are_bounds(model.bounds))
            and (_is_bytes(model.key, KEY_BYTES) if self._tag_scheme else model.key is None)
        )

    def _are_bounds(self, bounds: Any) -> bool:
        """A lattice's step and the noise's scale follow from them."""
        plan = self._setup.plan
        least = SMALLEST_BOUND**2 if plan.lattice else 0
        most = SMALLEST_BOUND**-2 if plan.lattice or plan.placement else math.inf
        return _is_real_vector(bounds, len(plan.clipper.groups)) and all(
            least <= each <= most for each in bounds.tolist()
        )

    def _is_share(self, share: Share) -> bool:
        scheme, tag_scheme = self._setup.scheme, self._tag_scheme
        return (
            scheme is not None
            and scheme.is_share(share.payload)
            and (tag_scheme is None or tag_scheme.is_vector(share.tags))
            and (not self._setup.compares_models or _is_bytes(share.digest, DIGEST_BYTES))
        )

    def _is_sum(self, total: ShareSum) -> bool:
        scheme, tag_scheme = self._setup.scheme, self._tag_scheme
        has_sound_tags = tag_scheme is None or total.tags is None or tag_scheme.is_vector(total.tags)
        return scheme is not None and scheme.is_vector(total.payload) and has_sound_tags

    def _is_request(self, request: SumRequest) -> bool:
        bounds: Any = request.bounds
        if self._setup.plan.has_server_noise and not (self._are_bounds(bounds) and bounds.min() > 0):
            return False
        return self._names_clients(request)

    def _is_plain_update(self, update: PlainUpdate) -> bool:
        return _is_real_vector(update.payload, self._setup.plan.length) and bool(np.isfinite(update.payload).all())

    def _names_clients(self, message: Opening | Holdings | SumRequest) -> bool:
        names = message.clients
        if not isinstance(names, _LISTS) or not {str, np.str_}.issuperset(map(type, names)):
            return False
        if self._known_clients.issuperset(names):  # A round's lists are all parts of its cohort.
            return True
        if not are_clients(names, self._setup.clients):
            return False
        self._known_clients = as_set(tuple(names))
        return True


def _is_bytes(value: object, length: int) -> bool:
    return type(value) is bytes and len(value) == length


def _is_time(value: object) -> bool:
    return isinstance(value, _TIMES) and math.isfinite(value)


def _is_real_vector(value: object, length: int) -> bool:
    return type(value) is np.ndarray and value.shape == (length,) and value.dtype in _FLOATS
