"""A round of SecAgg+ (Bonawitz et al., CCS 2017; Bell et al., CCS 2020). D is `federation.deadline_ms`.

    stage   the parameter server sends               a client answers                                 by
    keys    KeysRequest                              PublicKeys: two fresh ones                       D
    shares  NeighbourKeys                            SealedShares: of its seed and its mask key       2D
    input   InputRequest: the model, sealed shares   MaskedInput: update + self-mask + pairwise masks 3D
    unmask  UnmaskRequest: who is in the sum         RevealedShares: of a seed or of a key, not both  4D

Pairwise masks cancel in the sum. The self-mask hides an input that comes after its sender's key was rebuilt.
"""

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.federation.messages import CheckedMessage, GlobalModel
from ddpsa_actors.federation.private_sum import ParameterServer
from ddpsa_actors.federation.protocol import Aborted, ClientPart, Phases, Protocol, Reader, Wait
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.privacy.guarantee import Trust
from ddpsa_actors.privacy.masking import Masking
from ddpsa_actors.protocols.secagg.client import MasksItsUpdate
from ddpsa_actors.protocols.secagg.invariants import SECAGG_INVARIANTS
from ddpsa_actors.protocols.secagg.messages import (
    MESSAGES,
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
from ddpsa_actors.protocols.secagg.primitives import Mask, MaskKey, rebuilt, with_masks
from ddpsa_actors.protocols.secagg.reader import MaskReader
from ddpsa_actors.scenario.names import index_of, role_of
from ddpsa_actors.sharing.schemes import Scheme

_MESSAGES_OF_A_CLIENT = 8
Neighbours = dict[str, list[str]]


class SecAgg(Protocol):
    """Its scheme has a single share, which is the encoded update itself. The masks are the protocol's."""

    messages = MESSAGES
    invariants = SECAGG_INVARIANTS
    scheme: Scheme

    def trust(self) -> Trust:
        scenario, cohort = self.scenario, self.usual_cohort
        sharing, colluding = scenario.sharing, scenario.privacy.colluding_clients
        terms = sharing.corrupt, sharing.dropouts, colluding, sharing.neighbours, sharing.threshold
        network, clients = scenario.network, [each for each in scenario.devices if each.share]
        stays = (1 - network.client_dropout) * (1 - network.loss ** (1 + network.retries)) ** _MESSAGES_OF_A_CLIENT
        stays *= 1 - sum((each.share or 0) * (1 - each.availability) for each in clients)
        faulty = {name for each in scenario.faults for name in (each.actor, *(each.peers or ()))}
        faulty |= {name for each in scenario.devices if each.availability < 1 for name in each.actors or ()}
        return Trust(masking=Masking(*terms, cohort, 1 - stays, sum(role_of(each) == "client" for each in faulty)))

    def client_part(self) -> ClientPart:
        return MasksItsUpdate()

    def reader(self, setup: Setup) -> Reader:
        return MaskReader(self.scheme)

    def aggregate(self, parameter_server: ParameterServer, request: GlobalModel) -> Phases[Words]:
        this, round = _Round(parameter_server), request.round
        graph, threshold, due = this.graph, this.threshold, this.due

        answers = yield from this.ask(
            dict.fromkeys(parameter_server.cohort, KeysRequest(round, due(PublicKeys))), PublicKeys
        )
        keys = {client: reply.keys for client, reply in this.present(answers, "keys").items()}
        this.require_enough(keys, owners=keys)
        holders = {client: graph.neighbours(client, keys) for client in keys}

        answers = yield from this.ask(
            {
                client: NeighbourKeys(round, {each: keys[each] for each in own}, threshold, due(SealedShares))
                for client, own in holders.items()
            },
            SealedShares,
        )
        answers = {client: reply for client, reply in answers.items() if list(reply.sealed) == holders[client]}
        sealed = {client: reply.sealed for client, reply in this.present(answers, "shares").items()}
        this.require_enough(sealed, owners=sealed)
        masked_with = {client: graph.neighbours(client, sealed) for client in sealed}

        model = round, request.weights, request.bounds, due(MaskedInput)
        answers = yield from this.ask(
            {
                client: InputRequest(
                    *model,
                    version=request.version,
                    sent_back=request.sent_back,
                    sealed={each: sealed[each][client] for each in own},
                )
                for client, own in masked_with.items()
            },
            MaskedInput,
        )
        inputs = this.present(answers, "masked input")
        dropped = [
            name for name, own in masked_with.items() if name not in inputs and not inputs.keys().isdisjoint(own)
        ]
        this.require_enough(inputs, owners=[*inputs, *dropped])
        parameter_server.include(frozenset(inputs))
        masked_sum = self.scheme.add([each.payload for each in inputs.values()])

        answers = yield from this.ask(
            {client: _unmask_request(round, masked_with[client], inputs, due(RevealedShares)) for client in inputs},
            RevealedShares,
        )
        seeds = this.rebuilt(
            parameter_server.included, holders, {name: each.of_seeds for name, each in answers.items()}
        )
        mask_keys = this.rebuilt(dropped, holders, {name: each.of_keys for name, each in answers.items()})
        return with_masks(masked_sum, masks_to_undo(seeds, mask_keys, keys, masked_with), self.scheme.ring)


def _unmask_request(round: int, neighbours: list[str], inputs: Collection[str], due: int) -> UnmaskRequest:
    included, dropped = (tuple(each for each in neighbours if (each in inputs) == is_in) for is_in in (True, False))
    return UnmaskRequest(round, included, dropped, due)


def masks_to_undo(seeds: ByClient, mask_keys: ByClient, public_keys: ByClient, masked_with: Neighbours) -> list[Mask]:
    """Returns what takes off each self-mask, and what each dropped client would have added to cancel the rest."""
    masks = [Mask(seed, False) for seed in seeds.values()]
    for client, secret in mask_keys.items():
        key = MaskKey(index_of(client), secret)
        masks += [key.mask_with(index_of(each), public_keys[each]) for each in masked_with[client] if each in seeds]
    return masks


class _Round:
    """This draws a round's graph, asks each stage's clients, and aborts once too few of them are left."""

    def __init__(self, parameter_server: ParameterServer) -> None:
        masking, cohort = parameter_server.plan.guarantee.trust.masking, parameter_server.cohort
        assert masking is not None
        if len(cohort) < masking.fewest_clients:
            raise Aborted(f"{len(cohort)} clients were sampled, and SecAgg+ needs {masking.fewest_clients}")
        neighbours, self.threshold, _, _ = masking.graph_for(len(cohort))
        dice = parameter_server.setup.streams.generator("cohort/ring", round=parameter_server.round)
        self.graph = RingGraph([cohort[each] for each in dice.permutation(len(cohort))], neighbours)
        self._server, self._colluding = parameter_server, masking.colluding_clients

    def due(self, answer: type[CheckedMessage]) -> int:
        return self._server.time_after(answer.ROUTE.deadlines)

    def ask(self, requests: Mapping[str, CheckedMessage], answer: type[CheckedMessage]) -> Phases[dict[str, Any]]:
        self._server.send_all(requests.items())
        return (yield Wait(answer, requests, len(requests)))

    def present(self, answers: dict[str, Any], what: str) -> dict[str, Any]:
        """Returns the stage's answers in the cohort's order, and notes who was lost in it."""
        asked = [client for client in self._server.cohort if client in self._server.asked]
        self._server.left_out |= {each: f"its {what} did not arrive in time" for each in asked if each not in answers}
        return {client: answers[client] for client in asked if client in answers}

    def require_enough(self, present: Collection[str], owners: Iterable[str]) -> None:
        """Aborts the round unless these clients are enough to unmask their sum, and show nothing but that sum."""
        if len(present) < max(1, fewest := self._server.setup.min_clients):
            raise Aborted(f"{len(present)} clients got through, and min_clients is {fewest}")
        counts = {owner: len(self.graph.neighbours(owner, present)) for owner in owners}
        if counts[weakest := min(counts, key=counts.__getitem__)] < self.threshold:
            raise self._too_few_holders(weakest, counts[weakest], "are left")
        if self.graph.can_fall_apart(present, self._colluding):
            without = f" without {self._colluding} of them, who may collude" if self._colluding else ""
            raise Aborted(f"the graph of the {len(present)} clients that are left would fall apart{without}")

    def rebuilt(self, owners: Iterable[str], holders: Neighbours, revealed: Mapping[str, ByClient]) -> ByClient:
        """Returns each owner's secret from the shares that its holders revealed."""
        shares: dict[str, ByClient] = defaultdict(dict)
        for holder, by_owner in revealed.items():
            for owner, share in by_owner.items():
                shares[owner][holder] = share
        secrets = {}
        for owner in owners:
            if (secret := rebuilt(shares[owner], holders[owner], self.threshold)) is None:
                raise self._too_few_holders(owner, len(shares[owner]), "revealed their shares")
            secrets[owner] = secret
        return secrets

    def _too_few_holders(self, owner: str, count: int, did: str) -> Aborted:
        return Aborted(f"only {count} neighbours of {owner} {did}, and the threshold is {self.threshold}")


class RingGraph:
    """The cohort stands on a ring, and each client is joined to its nearest on either side."""

    def __init__(self, order: Sequence[str], neighbours: int) -> None:
        self._order, self._places = order, {client: place for place, client in enumerate(order)}
        self._reach, self._is_complete = neighbours // 2, neighbours >= len(order) - 1
        steps = range(1, len(order)) if self._is_complete else range(-self._reach, self._reach + 1)
        self._steps = [step for step in steps if step]

    def neighbours(self, client: str, among: Container[str]) -> list[str]:
        order, place = self._order, self._places[client]
        return [other for step in self._steps if (other := order[(place + step) % len(order)]) in among]

    def can_fall_apart(self, present: Container[str], removed: int) -> bool:
        """Says whether the graph on the clients present falls apart, if the worst `removed` of them are taken out.

        It does so between two clients that are not neighbours, once each has lost all its neighbours ahead of it.
        """
        if self._is_complete:
            return False
        is_present, reach = np.array([client in present for client in self._order]), self._reach
        so_far = np.cumsum(np.concatenate([is_present, is_present[:reach]]))
        ahead, places = so_far[reach:] - so_far[:-reach], np.flatnonzero(is_present)
        # A client has at most 2 x reach neighbours, so the weakest pair is among this many of the weakest clients.
        weakest = places[np.argsort(ahead[places], kind="stable")[: 2 * reach + 2]]
        distances = np.abs(weakest[:, None] - weakest)
        are_apart = np.minimum(distances, len(is_present) - distances) > reach
        return bool((are_apart & (ahead[weakest, None] + ahead[weakest] <= removed)).any())
