"""A round of the multi-server protocol. D is `federation.deadline_ms`.

    parameter server -> servers   Opening       the cohort
    parameter server -> clients   GlobalModel   the weights and the bounds
    client -> each server         Share         one share of its update, by D
    server -> parameter server    Holdings      whose shares it holds, by 2D
    parameter server -> servers   SumRequest    the one set of clients to sum
    server -> parameter server    ShareSum      the sum of those shares, by 4D

A client that reached only some servers would turn the sum into garbage, which is why the servers first agree on a set.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from typing import Any, ClassVar

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.protocols.multi_server.invariants import MULTI_SERVER_INVARIANTS
from ddpsa_actors.protocols.multi_server.messages import Holdings, Opening, Share, ShareSum, SumRequest
from ddpsa_actors.protocols.multi_server.parameter_server import MultiServerParameterServer
from ddpsa_actors.protocols.multi_server.server import Server
from ddpsa_actors.rounds.client import Client
from ddpsa_actors.rounds.events import Update
from ddpsa_actors.rounds.messages import GlobalModel, MessageChecks, route_of
from ddpsa_actors.rounds.protocol import AggregationProtocol, Observation, OwnSecrets, SortedMail
from ddpsa_actors.runtime.messages import Envelope, Message, Outbox
from ddpsa_actors.scenario.names import PARAMETER_SERVER, as_set, index_of, role_of
from ddpsa_actors.sharing.schemes import Scheme


class MultiServer(AggregationProtocol):
    actors: ClassVar = {"server": Server, PARAMETER_SERVER: MultiServerParameterServer}
    scheme: Scheme

    def open_round(self, parameter_server: MultiServerParameterServer, model: GlobalModel) -> None:
        parameter_server.broadcast(self.servers, Opening(model.round, parameter_server.cohort, model.due))
        parameter_server.broadcast(parameter_server.cohort, model)
        parameter_server.wait_for(Holdings, self.servers, enough=len(self.servers), deadlines=Holdings.ROUTE.deadlines)

    def uploads(self, client: Client, update: Update) -> Outbox:
        round, bits, shares = client.round, self.scheme.bits, update.shares
        return [(server, Share(round, shares[number], bits)) for number, server in enumerate(self.servers)]

    def proceed(self, parameter_server: MultiServerParameterServer) -> None:
        if parameter_server.awaited is Holdings:
            replies = parameter_server.replies.items()
            parameter_server.request_sums({server: as_set(tuple(reply.clients)) for server, reply in replies})
        else:
            parameter_server.reconstruct()

    @property
    def messages_per_upload(self) -> int:
        return len(self.servers)

    def invariants(self) -> Sequence[type[Any]]:
        return MULTI_SERVER_INVARIANTS

    def observations(
        self, mail: Sequence[Envelope], noised_rounds: Container[int], secrets: OwnSecrets
    ) -> Iterator[Observation]:
        """Each share is an observation, and so is each sum whose request is in the mail too."""
        shares: dict[tuple[int, str, int], Share] = {}
        requests: dict[tuple[int, str], tuple[str, ...]] = {}
        for sender, recipient, message, _, _ in mail:
            if isinstance(message, Share) and role_of(recipient) == "server":
                shares[message.round, sender, index_of(recipient)] = message
            elif isinstance(message, SumRequest):
                requests[message.round, recipient] = tuple(message.clients)
        for (round, client, server), share in shares.items():
            yield Observation(round, (client,), server, self.scheme.expand(share.payload))

        sums: dict[tuple[int, tuple[str, ...]], dict[int, Words]] = defaultdict(dict)
        for sender, _, message, _, _ in mail:
            if isinstance(message, ShareSum) and (clients := requests.get((message.round, sender))):
                sums[message.round, clients].setdefault(index_of(sender), message.payload)
        for (round, clients), by_server in sums.items():
            if round not in noised_rounds:
                yield from (Observation(round, clients, server, total) for server, total in by_server.items())
            elif len(by_server) >= self.scheme.threshold:
                yield Observation(round, clients, None, self.scheme.reconstruct(by_server), has_server_noise=True)

    def bounds_for_noise(self, message: Message) -> Floats | None:
        return message.bounds if isinstance(message, SumRequest) else None

    def sorted_mail(
        self, mail: Sequence[Envelope], client: str, checks: MessageChecks, secrets: OwnSecrets
    ) -> SortedMail:
        found = SortedMail({}, {}, [])
        for envelope in mail:
            sender, recipient, message, _, _ = envelope
            is_on_route = (role_of(sender), role_of(recipient)) == route_of(message)[:2]
            if type(message) is Share and is_on_route and sender == client and index_of(recipient) not in found.shares:
                if checks.is_well_formed(message):
                    found.shares[index_of(recipient)] = self.scheme.expand(message.payload)
            elif type(message) is ShareSum and is_on_route and index_of(sender) not in found.sums:
                if checks.is_well_formed(message):
                    found.sums[index_of(sender)] = message.payload
            else:
                found.rest.append(envelope)
        return found
