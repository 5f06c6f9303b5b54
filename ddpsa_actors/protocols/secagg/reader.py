"""What a coalition can unmask in a round of SecAgg+, from the keys, the shares and the inputs that it really holds."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ddpsa_actors.arrays import Words
from ddpsa_actors.federation.protocol import Findings, Observation, OwnSecrets, Reader
from ddpsa_actors.protocols.secagg.messages import (
    MESSAGES,
    ByClient,
    InputRequest,
    MaskedInput,
    NeighbourKeys,
    PublicKeys,
    RevealedShares,
    SealedShares,
)
from ddpsa_actors.protocols.secagg.primitives import Mask, MaskKey, RoundSecrets, rebuilt, with_masks
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.sharing.schemes import Scheme


class MaskReader(Reader):
    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme

    def read(self, mail: Iterable[Envelope], secrets: OwnSecrets) -> Findings:
        found, by_round = Findings(), defaultdict[int, list[Envelope]](list)
        for envelope in mail:
            (by_round[envelope.message.round] if isinstance(envelope.message, MESSAGES) else found.unread).append(
                envelope
            )
        for round, of_round in by_round.items():
            own = {client: each for (client, its_round), each in secrets.items() if its_round == round}
            opened = RoundView(of_round, own, self._scheme).opened_inputs()
            for clients, total in sums_without_masks(opened, self._scheme):
                found.observations.append(Observation(round, clients, None, total, is_sum=True))
            for client, each in opened.items():
                is_masked = each.has_self_mask or bool(each.masked_with)
                found.observations.append(Observation(round, (client,), None, each.values, is_masked=is_masked))
        return found


class Opened(NamedTuple):
    """This is a client's input, less every mask that the coalition can work out."""

    values: Words
    has_self_mask: bool
    masked_with: frozenset[str]
    """The neighbours whose masks are still on it."""


class RoundView:
    def __init__(self, mail: Iterable[Envelope], own: Mapping[str, RoundSecrets], scheme: Scheme) -> None:
        """`mail` is of one round, late messages included, and `own` has the secrets of the members who are clients."""
        self._scheme, self._own = scheme, own
        self._public: ByClient = {}
        self._sharings: dict[str, NeighbourKeys] = {}
        self._sealed: dict[tuple[str, str], bytes] = {}
        self._masked_with: dict[str, list[str]] = {}
        self._inputs: dict[str, Words] = {}
        self._of_seeds: dict[str, ByClient] = defaultdict(dict)
        self._of_keys: dict[str, ByClient] = defaultdict(dict)
        for envelope in mail:
            self._read(envelope)
        self._open_sealed_shares()

    def opened_inputs(self) -> dict[str, Opened]:
        seeds = self._rebuilt(self._of_seeds) | {name: each.seed for name, each in self._own.items()}
        keys = {name: MaskKey(index_of(name), secret) for name, secret in self._rebuilt(self._of_keys).items()}
        keys |= {name: each.mask_key for name, each in self._own.items()}
        found = {}
        for client in sorted(self._inputs.keys() & self._masked_with.keys(), key=index_of):
            pairwise = {other: self._mask_between(client, other, keys) for other in self._masked_with[client]}
            masks = [mask.undone() for mask in pairwise.values() if mask]
            masks += [Mask(seeds[client], False)] if client in seeds else []
            unknown = frozenset(other for other, mask in pairwise.items() if not mask)
            values = with_masks(self._inputs[client], masks, self._scheme.ring)
            found[client] = Opened(values, client not in seeds, unknown)
        return found

    def _read(self, envelope: Envelope) -> None:
        sender, recipient, message = envelope[:3]
        if isinstance(message, PublicKeys):
            self._public[sender] = message.keys
        elif isinstance(message, NeighbourKeys):
            self._public |= message.keys
            self._sharings.setdefault(recipient, message)
        elif isinstance(message, SealedShares):
            self._sealed |= {(sender, holder): each for holder, each in message.sealed.items()}
        elif isinstance(message, InputRequest):
            self._masked_with.setdefault(recipient, list(message.sealed))
        elif isinstance(message, MaskedInput):
            self._inputs.setdefault(sender, message.payload)
        elif isinstance(message, RevealedShares):
            for known, revealed in ((self._of_seeds, message.of_seeds), (self._of_keys, message.of_keys)):
                for owner, share in revealed.items():
                    known[owner][sender] = share

    def _open_sealed_shares(self) -> None:
        for (owner, holder), sealed in self._sealed.items():
            if holder in self._own and owner in self._public:
                channel = self._own[holder].channel_to(index_of(owner), self._public[owner])
                if shares := channel.open(sealed):
                    self._of_seeds[owner][holder], self._of_keys[owner][holder] = shares

    def _rebuilt(self, shares: Mapping[str, ByClient]) -> ByClient:
        sharings = ((owner, self._sharings[owner]) for owner in shares.keys() & self._sharings.keys())
        found = {owner: rebuilt(shares[owner], list(each.keys), max(1, each.threshold)) for owner, each in sharings}
        return {owner: secret for owner, secret in found.items() if secret}

    def _mask_between(self, client: str, other: str, keys: Mapping[str, MaskKey]) -> Mask | None:
        """Returns the mask that `client` applied for `other`. The secret key of either gives it."""
        if client in keys and other in self._public:
            return keys[client].mask_with(index_of(other), self._public[other])
        if other in keys and client in self._public:
            return keys[other].mask_with(index_of(client), self._public[client]).undone()
        return None


def sums_without_masks(opened: Mapping[str, Opened], scheme: Scheme) -> Iterator[tuple[tuple[str, ...], Words]]:
    """Yields each smallest set of inputs in whose sum all masks that are still on them cancel, with that sum."""
    unvisited = dict.fromkeys(opened)
    while unvisited:
        part, does_cancel = [unvisited.popitem()[0]], True
        for client in part:  # It grows as it is walked.
            does_cancel &= not opened[client].has_self_mask
            for other in opened[client].masked_with:
                does_cancel &= other in opened and client in opened[other].masked_with
                if other in unvisited:
                    del unvisited[other]
                    part.append(other)
        if does_cancel:
            yield tuple(sorted(part, key=index_of)), scheme.add([opened[each].values for each in part])
