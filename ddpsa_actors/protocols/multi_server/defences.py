"""The defences of the multi-server protocol, and the hooks that its servers and its reconstruction give them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import repeat
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.protocols.multi_server.messages import Share, ShareSum
from ddpsa_actors.rounds.events import Caught, Prepared, Update
from ddpsa_actors.rounds.messages import GlobalModel, is_bytes
from ddpsa_actors.rounds.protocol import Defence
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.messages import Message, Outbox
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.sharing.mac import KEY_BYTES, TAGS, linear_mac
from ddpsa_actors.sharing.schemes import Scheme, Shamir, wrong_shares

_HALF_DIGEST = 16
DIGEST_BYTES = 2 * _HALF_DIGEST


class CheckedSums(NamedTuple):
    sums: Mapping[int, ShareSum] | None
    """The sums to reconstruct from, by server. Without any, the round aborts with the objection."""
    objection: str | None = None
    accused: tuple[int, ...] = ()


class MultiServerDefence(Defence):
    redundant_sums: ClassVar[int] = 0
    """How many sums it needs beyond the scheme's threshold. With any, the parameter server waits for all."""
    further_reason_left_out: ClassVar[str] = ""
    """It is added to the reason for which a client is missing from a round."""

    def on_share(self, server: Any, client: str, share: Share) -> None:
        """Is told of each share that the server keeps."""

    def vouched_for(self, server: Any, clients: tuple[str, ...]) -> tuple[str, ...]:
        """Returns those of the server's clients that it reports as its holdings."""
        return clients

    def allows_sum(self, server: Any, clients: set[str], bounds: Floats | None) -> bool:
        return True

    def at_sum(self, server: Any, clients: set[str], total: ShareSum) -> ShareSum:
        """Returns the message that the server sends in place of `total`."""
        return total

    def at_reconstruction(self, sums: Mapping[int, ShareSum], key: bytes | None) -> CheckedSums:
        return CheckedSums(sums)


def multi_server_defences(setup: Setup) -> list[MultiServerDefence]:
    return [each for each in setup.defences if isinstance(each, MultiServerDefence)]


def verify_sums(plan: Plan, scheme: Scheme) -> Defence:
    """Returns the check of the servers' sums that suits the scheme."""
    return RedundantShares(scheme) if isinstance(scheme, Shamir) else LinearMac(scheme)


class LinearMac(MultiServerDefence):
    """Clients share a linear MAC of their update under a key that no server knows, so a changed sum fails it."""

    name, sends_key, appended_values = "verify_sums", True, TAGS

    def __init__(self, scheme: Scheme) -> None:
        self.scheme, self.tag_scheme = scheme, scheme.as_linear(TAGS)

    def key(self, streams: RandomSource, round: int) -> bytes:
        return streams.words("tag-key", [0], round, KEY_BYTES // 8).tobytes()

    def after_sharing(self, prepared: Prepared, encoded: Words, key: bytes | None, streams: RandomSource) -> Prepared:
        if key is None:
            return prepared
        masks = streams.words("mask/tags", prepared.batch.clients, prepared.batch.round, self.tag_scheme.random_words)
        return replace(prepared, tags=self.tag_scheme.split(linear_mac(encoded, key, self.scheme.ring), masks))

    def at_upload(self, client: Any, update: Update, uploads: Outbox) -> Outbox:
        return _with_fields(uploads, "tags", update.tags) if update.tags else uploads

    def on_share(self, server: Any, client: str, share: Share) -> None:
        if share.tags is not None:
            server.tags[client] = share.tags

    def at_sum(self, server: Any, clients: set[str], total: ShareSum) -> ShareSum:
        return replace(total, tags=self.tag_scheme.add([server.tags[each] for each in clients]))

    def at_reconstruction(self, sums: Mapping[int, ShareSum], key: bytes | None) -> CheckedSums:
        assert key is not None
        total = self.scheme.reconstruct({server: each.payload for server, each in sums.items()})
        tags = {server: each.tags for server, each in sums.items() if each.tags is not None}
        expected = linear_mac(total[None], key, self.scheme.ring)[0]
        if len(tags) == len(sums) and np.array_equal(self.tag_scheme.reconstruct(tags), expected):
            return CheckedSums(sums)
        return CheckedSums(None, "the sum does not match its tags, so a server or a client cheated")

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

    def at_reconstruction(self, sums: Mapping[int, ShareSum], key: bytes | None) -> CheckedSums:
        wrong = wrong_shares(self.scheme, {server: each.payload for server, each in sums.items()})
        if wrong is None:
            return CheckedSums(None, "the sums disagree, and there are too few spare ones to say which is wrong")
        right = {server: each for server, each in sums.items() if server not in wrong}
        return CheckedSums(right, "some sums were wrong, and were corrected" if wrong else None, tuple(sorted(wrong)))


class SameModel(MultiServerDefence):
    """Each share carries a hash of what its client was sent, and servers sum only shares whose hashes are equal."""

    name, further_reason_left_out = "same_model", ", or was for another model"

    def __init__(self, plan: Plan, scheme: Scheme) -> None:
        self._plan = plan

    def accepts(self, client: Any, model: GlobalModel) -> bool:
        if not self._plan.allows(model.bounds):
            client.report(Caught(model.round, self.name))
            return False
        client.digest = _digest_of(model)
        return True

    def at_upload(self, client: Any, update: Update, uploads: Outbox) -> Outbox:
        return _with_fields(uploads, "digest", repeat(client.digest))

    def on_share(self, server: Any, client: str, share: Share) -> None:
        if share.digest is not None:
            server.digests[client] = share.digest

    def vouched_for(self, server: Any, clients: tuple[str, ...]) -> tuple[str, ...]:
        """Keeps the largest group of equal hashes, so that one client with a wrong hash costs only its own place."""
        counts = Counter(server.digests[client] for client in clients)
        if len(counts) <= 1:
            return clients
        server.report(Caught(server.round, self.name))
        ((commonest, _),) = counts.most_common(1)
        return tuple(client for client in clients if server.digests[client] == commonest)

    def allows_sum(self, server: Any, clients: set[str], bounds: Floats | None) -> bool:
        digests = {server.digests[each] for each in clients}
        has_their_bounds = bounds is None or all(each[_HALF_DIGEST:] == _digest_of_bounds(bounds) for each in digests)
        if len(digests) <= 1 and has_their_bounds:
            return True
        server.report(Caught(server.round, self.name))
        return False

    def is_well_formed(self, message: Message) -> bool:
        return not isinstance(message, Share) or is_bytes(message.digest, DIGEST_BYTES)


def _with_fields(uploads: Outbox, name: str, values: Iterable[Any]) -> Outbox:
    return [(server, replace(share, **{name: each})) for (server, share), each in zip(uploads, values, strict=False)]


@lru_cache(maxsize=1)  # A broadcast is one message.
def _digest_of(model: GlobalModel) -> bytes:
    """Gives the bounds a half of their own, since servers that add noise are told them too."""
    digest = hashlib.sha256(model.weights.dtype.str.encode() + (model.key or b""))
    digest.update(np.ascontiguousarray(model.weights).data)
    return digest.digest()[:_HALF_DIGEST] + _digest_of_bounds(model.bounds)


def _digest_of_bounds(bounds: Floats | None) -> bytes:
    return hashlib.sha256(b"" if bounds is None else bounds.astype(np.float64).tobytes()).digest()[:_HALF_DIGEST]
