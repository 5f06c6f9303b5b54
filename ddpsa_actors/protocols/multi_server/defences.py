"""The defences of the multi-server protocol, and the points of a round at which it calls them."""

import hashlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.federation.events import Caught, Prepared, Update
from ddpsa_actors.federation.messages import GlobalModel, is_bytes
from ddpsa_actors.federation.private_sum import Client, ParameterServer
from ddpsa_actors.federation.protocol import Aborted, ClientPart, Defence
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.protocols.multi_server.messages import Holdings, Opening, Share, ShareSum
from ddpsa_actors.runtime.messages import Message, Outbox
from ddpsa_actors.runtime.state import Remembering
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.scenario.names import server_name
from ddpsa_actors.sharing.mac import KEY_BYTES, TAGS, linear_mac
from ddpsa_actors.sharing.schemes import Scheme, Shamir, Shares, wrong_shares

_HALF_DIGEST = 16
DIGEST_BYTES = 2 * _HALF_DIGEST
Sums = dict[int, ShareSum]


class MultiServerDefence(Defence, Remembering):
    """Each client and each server has a copy of its own, which holds whatever the defence keeps for that party.

    The methods stand in the order of a round, and change nothing until a subclass overrides them.
    """

    redundant_sums: ClassVar[int] = 0
    """How many sums it needs beyond the scheme's threshold. With any, the parameter server waits for all."""

    def at_opening(self, opening: Opening, request: GlobalModel, streams: RandomSource) -> tuple[Opening, GlobalModel]:
        """Returns what the parameter server sends to the servers and to the clients."""
        return opening, request

    def accepts(self, client: Client, request: GlobalModel) -> bool:
        return True

    def attachments(self, prepared: Prepared, encoded: Words, key: bytes | None, streams: RandomSource) -> Shares:
        """Returns what it sends beside the shares of a batch of clients, whose updates are [clients, length]."""
        return []

    def at_upload(self, update: Update, shares: list[Share]) -> list[Share]:
        return shares

    def begin(self) -> None:
        """Forgets what a server's copy held of the earlier round."""

    def on_opening(self, opening: Opening) -> None:
        """Is told of the opening that the server takes."""

    def on_share(self, client: str, share: Share) -> None:
        """Is told of each share that the server keeps."""

    def takes(self, server: Any, sender: str, message: Message) -> bool:
        """Handles a kind of message that is its own, and says whether this was one."""
        return False

    def vouched_for(self, server: Any, clients: tuple[str, ...]) -> tuple[str, ...] | None:
        """Returns those of its clients that the server reports, or None if the defence will report them by itself."""
        return clients

    def at_holdings(self, parameter_server: ParameterServer, replies: Mapping[str, Holdings]) -> None:
        """Is told what the servers reported."""

    def left_out(self, reasons: dict[str, str], replies: Mapping[str, Holdings]) -> dict[str, str]:
        """Returns why each missing client is missing."""
        return reasons

    def allows_sum(self, server: Any, clients: set[str], bounds: Floats | None) -> bool:
        return True

    def at_sum(self, clients: set[str], total: ShareSum) -> ShareSum:
        return total

    def checked_sums(self, parameter_server: ParameterServer, sums: Sums, key: bytes | None) -> Sums:
        """Returns the sums to reconstruct from, by server, or raises `Aborted`."""
        return sums


class DefendedPart(ClientPart):
    """This wraps a client's part in that client's copy of a defence."""

    def __init__(self, inner: ClientPart, defence: MultiServerDefence) -> None:
        self._inner, self._defence = inner, defence

    def request_in(self, client: Client, sender: str, message: Message) -> GlobalModel | None:
        if (request := self._inner.request_in(client, sender, message)) and not self._defence.accepts(client, request):
            client.ignore(request, "unexpected")
            return None
        return request

    def uploads(self, client: Client, update: Update) -> Outbox:
        uploads: Any = self._inner.uploads(client, update)
        shares = self._defence.at_upload(update, [share for _, share in uploads])
        return list(zip(client.setup.servers, shares, strict=False))


def verify_sums(plan: Plan, scheme: Scheme) -> Defence:
    """Returns the check of the servers' sums that suits the scheme."""
    return RedundantShares(scheme) if isinstance(scheme, Shamir) else LinearMac(scheme)


class LinearMac(MultiServerDefence):
    """Clients share a linear MAC of their update under a key that no server knows, so a changed sum fails it."""

    name, sends_key, appended_values = "verify_sums", True, TAGS
    remembers = ("tags",)

    def __init__(self, scheme: Scheme) -> None:
        self.scheme, self.tag_scheme = scheme, scheme.as_linear(TAGS)

    def at_opening(self, opening: Opening, request: GlobalModel, streams: RandomSource) -> tuple[Opening, GlobalModel]:
        return opening, replace(request, key=streams.words("tag-key", [0], request.round, KEY_BYTES // 8).tobytes())

    def attachments(self, prepared: Prepared, encoded: Words, key: bytes | None, streams: RandomSource) -> Shares:
        if key is None:
            return []
        masks = streams.words("mask/tags", prepared.batch.clients, prepared.batch.round, self.tag_scheme.random_words)
        return self.tag_scheme.split(linear_mac(encoded, key, self.scheme.ring), masks)

    def at_upload(self, update: Update, shares: list[Share]) -> list[Share]:
        return [replace(share, tags=tags) for share, tags in zip(shares, update.attachments, strict=False)] or shares

    def begin(self) -> None:
        self.tags: dict[str, Words] = {}

    def on_share(self, client: str, share: Share) -> None:
        if share.tags is not None:
            self.tags[client] = share.tags

    def at_sum(self, clients: set[str], total: ShareSum) -> ShareSum:
        tags, self.tags = self.tag_scheme.add([self.tags[each] for each in clients]), {}
        return replace(total, tags=tags)

    def checked_sums(self, parameter_server: ParameterServer, sums: Sums, key: bytes | None) -> Sums:
        assert key is not None
        total = self.scheme.reconstruct({server: each.payload for server, each in sums.items()})
        tags = {server: each.tags for server, each in sums.items() if each.tags is not None}
        expected = linear_mac(total[None], key, self.scheme.ring)[0]
        if len(tags) == len(sums) and np.array_equal(self.tag_scheme.reconstruct(tags), expected):
            return sums
        parameter_server.report(Caught(parameter_server.round, self.name))
        raise Aborted("the sum does not match its tags, so a server or a client cheated")

    def is_well_formed(self, message: Message) -> bool:
        if isinstance(message, GlobalModel):
            return is_bytes(message.key, KEY_BYTES)
        if isinstance(message, Share) or (isinstance(message, ShareSum) and message.tags is not None):
            return self.tag_scheme.is_vector(message.tags)
        return True


class RedundantShares(MultiServerDefence):
    """Shamir sums beyond the threshold show a wrong one, and with two more for each wrong one they correct it."""

    name, redundant_sums = "verify_sums", 1

    def __init__(self, scheme: Shamir) -> None:
        self.scheme = scheme

    def checked_sums(self, parameter_server: ParameterServer, sums: Sums, key: bytes | None) -> Sums:
        wrong = wrong_shares(self.scheme, {server: each.payload for server, each in sums.items()})
        if wrong is None or wrong:
            accused = tuple(map(server_name, sorted(wrong or ())))
            parameter_server.report(Caught(parameter_server.round, self.name, accused))
        if wrong is None:
            raise Aborted("the sums disagree, and there are too few spare ones to say which is wrong")
        return {server: each for server, each in sums.items() if server not in wrong}


class SameModel(MultiServerDefence):
    """Each share carries a hash of what its client was sent, and servers sum only shares whose hashes are equal."""

    name = "same_model"
    remembers = ("digests",)

    def __init__(self, plan: Plan, scheme: Scheme) -> None:
        self._plan = plan

    def accepts(self, client: Client, request: GlobalModel) -> bool:
        if not self._plan.allows(request.bounds):
            client.report(Caught(request.round, self.name))
            return False
        self._own_digest = _digest_of(request)
        return True

    def at_upload(self, update: Update, shares: list[Share]) -> list[Share]:
        return [replace(share, digest=self._own_digest) for share in shares]

    def begin(self) -> None:
        self.digests: dict[str, bytes] = {}

    def on_share(self, client: str, share: Share) -> None:
        if share.digest is not None:
            self.digests[client] = share.digest

    def vouched_for(self, server: Any, clients: tuple[str, ...]) -> tuple[str, ...]:
        """Keeps the largest group of equal hashes, so that one client with a wrong hash costs only its own place."""
        counts = Counter(self.digests[client] for client in clients)
        if len(counts) <= 1:
            return clients
        server.report(Caught(server.round, self.name))
        ((commonest, _),) = counts.most_common(1)
        return tuple(client for client in clients if self.digests[client] == commonest)

    def left_out(self, reasons: dict[str, str], replies: Mapping[str, Holdings]) -> dict[str, str]:
        return {client: f"{reason}, or was for another model" for client, reason in reasons.items()}

    def allows_sum(self, server: Any, clients: set[str], bounds: Floats | None) -> bool:
        digests = {self.digests[each] for each in clients}
        has_their_bounds = bounds is None or all(each[_HALF_DIGEST:] == _digest_of_bounds(bounds) for each in digests)
        if len(digests) <= 1 and has_their_bounds:
            return True
        server.report(Caught(server.round, self.name))
        return False

    def at_sum(self, clients: set[str], total: ShareSum) -> ShareSum:
        self.digests = {}
        return total

    def is_well_formed(self, message: Message) -> bool:
        return not isinstance(message, Share) or is_bytes(message.digest, DIGEST_BYTES)


@lru_cache(maxsize=1)  # A broadcast is one message.
def _digest_of(model: GlobalModel) -> bytes:
    """Gives the bounds a half of their own, since servers that add noise are told them too."""
    digest = hashlib.sha256(model.weights.dtype.str.encode() + (model.key or b""))
    for values in (model.weights, *([] if model.sent_back is None else [model.sent_back])):
        digest.update(np.ascontiguousarray(values).data)
    return digest.digest()[:_HALF_DIGEST] + _digest_of_bounds(model.bounds)


def _digest_of_bounds(bounds: Floats | None) -> bytes:
    return hashlib.sha256(b"" if bounds is None else bounds.astype(np.float64).tobytes()).digest()[:_HALF_DIGEST]
