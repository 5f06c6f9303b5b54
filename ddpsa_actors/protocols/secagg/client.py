"""A client's four answers in SecAgg+: its keys, its sealed shares, its masked input, and the shares that unmask."""

from typing import Any

from ddpsa_actors.federation.events import Secrets, Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.private_sum import Client
from ddpsa_actors.federation.protocol import ClientPart
from ddpsa_actors.protocols.secagg.messages import (
    REQUESTS,
    ByClient,
    InputRequest,
    KeysRequest,
    MaskedInput,
    NeighbourKeys,
    PublicKeys,
    RevealedShares,
    SealedShares,
    UnmaskRequest,
)
from ddpsa_actors.protocols.secagg.primitives import Channel, Mask, RoundSecrets, sharing_among, with_masks
from ddpsa_actors.runtime.messages import Message, Outbox
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of


class MasksItsUpdate(ClientPart):
    # A checkpoint needs no secret, since whatever is still on its way between two rounds is late or repeated.
    remembers = ("answered",)
    answered: tuple[int, int] | tuple[()] = ()
    """The round and the stage of the latest request that it took up. It answers each stage once, and in order."""
    secrets: RoundSecrets
    _neighbour_keys: ByClient
    _channels: dict[str, Channel]
    _sealed_by: ByClient

    def request_in(self, client: Client, sender: str, message: Message) -> GlobalModel | None:
        stage = next((number for number, kind in enumerate(REQUESTS, 1) if isinstance(message, kind)), 0)
        if reason := self._reason_to_ignore(client, message, stage) if stage else "unexpected":
            client.ignore(message, reason)
            return None
        self.answered = message.round, stage
        if isinstance(message, InputRequest):
            self._sealed_by = message.sealed
            return super().request_in(client, sender, message)
        if isinstance(message, KeysRequest):
            self.advertise_keys(client, message)
        elif isinstance(message, NeighbourKeys):
            self.share_secrets(client, message)
        elif isinstance(message, UnmaskRequest):
            self.reveal_shares(client, message)
        return None

    def advertise_keys(self, client: Client, request: KeysRequest) -> None:
        setup, round = client.setup, request.round
        (randomness,) = setup.streams.words("mask/keys", [client.index], round, RoundSecrets.RANDOM_WORDS)
        self.secrets = RoundSecrets.of(client.index, setup.schedule.nonce(round), randomness)
        client.report(Secrets(round, self.secrets))
        client.send(PARAMETER_SERVER, PublicKeys(round, self.secrets.public_keys()))

    def share_secrets(self, client: Client, request: NeighbourKeys) -> None:
        self._neighbour_keys = keys = request.keys
        self._channels = {name: self.secrets.channel_to(index_of(name), each) for name, each in keys.items()}
        scheme = sharing_among(len(keys), request.threshold)
        randomness = client.setup.streams.words("mask/shares", [client.index], request.round, scheme.random_words)
        shares = zip(self._channels.items(), self.secrets.shares(scheme, randomness), strict=True)
        sealed = {name: channel.seal(share) for (name, channel), share in shares}
        client.send(PARAMETER_SERVER, SealedShares(request.round, sealed))

    def uploads(self, client: Client, update: Update) -> Outbox:
        scheme, masks = client.setup.scheme, [Mask(self.secrets.seed, True), *self.pairwise_masks()]
        assert scheme is not None
        masked = with_masks(scheme.expand(update.shares[0]), masks, scheme.ring)
        return [(PARAMETER_SERVER, MaskedInput(client.round, masked, bits=scheme.bits))]

    def pairwise_masks(self) -> list[Mask]:
        """Returns one mask for each neighbour whose shares came, since only theirs can be removed if they drop out."""
        return [self.secrets.mask_key.mask_with(index_of(name), self._neighbour_keys[name]) for name in self._sealed_by]

    def reveal_shares(self, client: Client, request: UnmaskRequest) -> None:
        opened = {name: shares for name, each in self._sealed_by.items() if (shares := self._channels[name].open(each))}
        of_seeds = {name: opened[name][0] for name in request.included if name in opened}
        of_keys = {name: opened[name][1] for name in request.dropped if name in opened}
        client.send(PARAMETER_SERVER, RevealedShares(request.round, of_seeds, of_keys))
        self._neighbour_keys, self._channels, self._sealed_by = {}, {}, {}

    def _reason_to_ignore(self, client: Client, request: Any, stage: int) -> str | None:
        if (request.round, stage) == self.answered:
            return "repeated"
        if (request.round, stage) < self.answered or client.now > request.due:
            return "late"
        is_next = stage == 1 or (request.round, stage - 1) == self.answered
        return None if is_next and self._is_safe_to_answer(client, request) else "unexpected"

    def _is_safe_to_answer(self, client: Client, request: Message) -> bool:
        if isinstance(request, NeighbourKeys):
            return max(1, client.setup.scenario.privacy.colluding_clients) < request.threshold <= len(request.keys)
        if isinstance(request, InputRequest):
            return bool(request.sealed) and request.sealed.keys() <= self._neighbour_keys.keys()
        # Both shares of one neighbour would take all masks off its input.
        return not isinstance(request, UnmaskRequest) or set(request.included).isdisjoint(request.dropped)
