"""A round of SecAgg+ (Bonawitz et al., CCS 2017; Bell et al., CCS 2020). D is `federation.deadline_ms`.

    stage   the parameter server sends               a client answers                                 by
    keys    KeysRequest                              PublicKeys: two fresh ones                       D
    shares  NeighbourKeys                            SealedShares: of its seed and its mask key       2D
    input   InputRequest: the model, sealed shares   MaskedInput: update + self-mask + pairwise masks 3D
    unmask  UnmaskRequest: who is in the sum         RevealedShares: of a seed or of a key, not both  4D

Pairwise masks cancel in the sum. The self-mask hides an input that comes after its sender's key was rebuilt.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any, ClassVar

from ddpsa_actors.protocols.secagg.client import SecAggClient
from ddpsa_actors.protocols.secagg.invariants import SECAGG_INVARIANTS
from ddpsa_actors.protocols.secagg.messages import ANSWERS, REQUESTS, MaskedInput, PublicKeys, SealedShares
from ddpsa_actors.protocols.secagg.parameter_server import SecAggParameterServer
from ddpsa_actors.protocols.secagg.unmasking import RoundView, sums_without_masks
from ddpsa_actors.rounds.events import Update
from ddpsa_actors.rounds.messages import GlobalModel, MessageChecks
from ddpsa_actors.rounds.protocol import AggregationProtocol, Observation, OwnSecrets, SortedMail
from ddpsa_actors.runtime.messages import Envelope, Outbox
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.sharing.schemes import Scheme


class SecAgg(AggregationProtocol):
    """Its scheme has a single share, which is the encoded update itself. The masks are the protocol's."""

    actors: ClassVar = {"client": SecAggClient, PARAMETER_SERVER: SecAggParameterServer}
    has_client_secrets = True
    scheme: Scheme

    def open_round(self, parameter_server: SecAggParameterServer, model: GlobalModel) -> None:
        parameter_server.collect_keys(model)

    def uploads(self, client: SecAggClient, update: Update) -> Outbox:
        masked = client.masked(self.scheme.expand(update.shares[0]))
        return [(PARAMETER_SERVER, MaskedInput(client.round, masked, bits=self.scheme.bits))]

    def proceed(self, parameter_server: SecAggParameterServer) -> None:
        if parameter_server.awaited is PublicKeys:
            parameter_server.collect_shares()
        elif parameter_server.awaited is SealedShares:
            parameter_server.collect_inputs()
        elif parameter_server.awaited is MaskedInput:
            parameter_server.collect_unmasking_shares()
        else:
            parameter_server.unmask()

    def invariants(self) -> Sequence[type[Any]]:
        return SECAGG_INVARIANTS

    def observations(
        self, mail: Sequence[Envelope], noised_rounds: Container[int], secrets: OwnSecrets
    ) -> Iterator[Observation]:
        by_round = defaultdict(list)
        for envelope in mail:
            by_round[envelope.message.round].append(envelope)
        for round, of_round in by_round.items():
            own = {client: each for (client, its_round), each in secrets.items() if its_round == round}
            opened = RoundView(of_round, own, self.scheme).opened_inputs()
            for clients, total in sums_without_masks(opened, self.scheme):
                yield Observation(round, clients, None, total)
            for client, each in opened.items():
                if each.has_self_mask or each.masked_with:
                    yield Observation(round, (client,), None, each.values, is_masked=True)

    def sorted_mail(
        self, mail: Sequence[Envelope], client: str, checks: MessageChecks, secrets: OwnSecrets
    ) -> SortedMail:
        ours = [each for each in mail if type(each.message) in (*REQUESTS, *ANSWERS)]
        own = {name: each for (name, _), each in secrets.items()}
        readable = (each for each in ours if checks.is_well_formed(each.message))
        opened = RoundView(readable, own, self.scheme).opened_inputs()
        sums = [total for _, total in sums_without_masks(opened, self.scheme)]
        return SortedMail(
            {0: opened[client].values} if client in opened else {},
            {0: self.scheme.add(sums)} if sums else {},
            [each for each in mail if type(each.message) not in (*REQUESTS, *ANSWERS)],
        )
