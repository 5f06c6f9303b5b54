"""A client's four answers in SecAgg+: its keys, its sealed shares, its masked input, and the shares that unmask."""

from typing import Any, ClassVar

from ddpsa_actors.arrays import Words
from ddpsa_actors.protocols.secagg.messages import (
    REQUESTS,
    ByClient,
    InputRequest,
    KeysRequest,
    NeighbourKeys,
    PublicKeys,
    RevealedShares,
    SealedShares,
    UnmaskRequest,
)
from ddpsa_actors.protocols.secagg.primitives import Channel, Mask, RoundSecrets, sharing_among, with_masks
from ddpsa_actors.rounds.client import Client
from ddpsa_actors.rounds.events import Secrets
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of


class SecAggClient(Client):
    # A checkpoint needs no secret, since whatever is still on its way between two rounds is late or repeated.
    remembers: ClassVar[tuple[str, ...]] = ("answered",)
    answered: tuple[int, int] = (0, 0)
    """The round and the stage of the latest request that it took up. It answers each stage once, and in order."""
    secrets: RoundSecrets
    _neighbour_keys: ByClient
    _channels: dict[str, Channel]
    _sealed_by: ByClient

    async def receive(self, sender: str, message: Message) -> None:
        """Answers the request of the next stage, if it came in time."""
        stage = next((number for number, kind in enumerate(REQUESTS, 1) if isinstance(message, kind)), None)
        if reason := self._reason_to_ignore(message, stage) if stage else "unexpected":
            self.ignore(message, reason)
            return
        self.answered = message.round, stage or 0
        if isinstance(message, KeysRequest):
            self.advertise_keys(message)
        elif isinstance(message, NeighbourKeys):
            self.share_secrets(message)
        elif isinstance(message, InputRequest):
            self._sealed_by = message.sealed
            await super().receive(sender, message)  # It computes the update, which goes up under `masked`.
        elif isinstance(message, UnmaskRequest):
            self.reveal_shares(message)

    def advertise_keys(self, request: KeysRequest) -> None:
        (randomness,) = self.setup.streams.words("mask/keys", [self.index], request.round, RoundSecrets.RANDOM_WORDS)
        self.secrets = RoundSecrets.of(self.index, request.round, randomness)
        self.report(Secrets(request.round, self.secrets))
        self.send(PARAMETER_SERVER, PublicKeys(request.round, self.secrets.public_keys()))

    def share_secrets(self, request: NeighbourKeys) -> None:
        self._neighbour_keys = keys = request.keys
        self._channels = {name: self.secrets.channel_to(index_of(name), each) for name, each in keys.items()}
        scheme = sharing_among(len(keys), request.threshold)
        randomness = self.setup.streams.words("mask/shares", [self.index], request.round, scheme.random_words)
        shares = zip(self._channels.items(), self.secrets.shares(scheme, randomness), strict=True)
        sealed = {name: channel.seal(share) for (name, channel), share in shares}
        self.send(PARAMETER_SERVER, SealedShares(request.round, sealed))

    def masked(self, encoded: Words) -> Words:
        """Returns the encoded update under this client's masks."""
        return with_masks(encoded, [Mask(self.secrets.seed, True), *self.pairwise_masks()], self.setup.encoding.ring)

    def pairwise_masks(self) -> list[Mask]:
        """Returns one mask for each neighbour whose shares came, since only theirs can be removed if they drop out."""
        return [self.secrets.mask_key.mask_with(index_of(name), self._neighbour_keys[name]) for name in self._sealed_by]

    def reveal_shares(self, request: UnmaskRequest) -> None:
        opened = {name: shares for name, each in self._sealed_by.items() if (shares := self._channels[name].open(each))}
        of_seeds = {name: opened[name][0] for name in request.included if name in opened}
        of_keys = {name: opened[name][1] for name in request.dropped if name in opened}
        self.send(PARAMETER_SERVER, RevealedShares(request.round, of_seeds, of_keys))
        self._neighbour_keys, self._channels, self._sealed_by = {}, {}, {}

    def _reason_to_ignore(self, request: Any, stage: int) -> str | None:
        if (request.round, stage) == self.answered:
            return "repeated"
        if (request.round, stage) < self.answered or self.now > request.due:
            return "late"
        is_next = stage == 1 or (request.round, stage - 1) == self.answered
        return None if is_next and self._is_safe_to_answer(request) else "unexpected"

    def _is_safe_to_answer(self, request: Message) -> bool:
        if isinstance(request, NeighbourKeys):
            return max(1, self.setup.scenario.privacy.colluding_clients) < request.threshold <= len(request.keys)
        if isinstance(request, InputRequest):
            return bool(request.sealed) and request.sealed.keys() <= self._neighbour_keys.keys()
        # Both shares of one neighbour would take all masks off its input.
        return not isinstance(request, UnmaskRequest) or set(request.included).isdisjoint(request.dropped)
