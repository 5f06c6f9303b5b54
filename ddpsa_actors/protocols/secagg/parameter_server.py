"""The parameter server's side of SecAgg+: it relays keys and shares, sums the masked inputs, and removes the masks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ddpsa_actors.privacy.masking import Masking
from ddpsa_actors.protocols.secagg.graph import RingGraph
from ddpsa_actors.protocols.secagg.messages import (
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
from ddpsa_actors.rounds.messages import CheckedMessage, GlobalModel
from ddpsa_actors.rounds.parameter_server import ParameterServerBase
from ddpsa_actors.scenario.names import index_of


class SecAggParameterServer(ParameterServerBase):
    def collect_keys(self, model: GlobalModel) -> None:
        """Draws the round's graph, and asks the cohort for public keys."""
        if len(self.cohort) < self._masking.fewest_clients:
            self.abort(f"{len(self.cohort)} clients were sampled, and SecAgg+ needs {self._masking.fewest_clients}")
            return
        neighbours, self._shares_needed, _, _ = self._masking.graph_for(len(self.cohort))
        order = self.setup.streams.generator("cohort/ring", round=self.round).permutation(len(self.cohort))
        self._graph, self._model = RingGraph([self.cohort[each] for each in order], neighbours), model
        self._ask(dict.fromkeys(self.cohort, KeysRequest(self.round, self._due(PublicKeys))), PublicKeys)

    def collect_shares(self) -> None:
        """Sends each client that answered the keys of its neighbours that did."""
        self._keys = keys = {client: reply.keys for client, reply in self._answers("keys").items()}
        if self._can_go_on(keys, owners=keys):
            self._holders = {client: self._graph.neighbours(client, keys) for client in keys}
            requests = {
                client: NeighbourKeys(
                    self.round, {each: keys[each] for each in holders}, self._shares_needed, self._due(SealedShares)
                )
                for client, holders in self._holders.items()
            }
            self._ask(requests, SealedShares)

    def collect_inputs(self) -> None:
        """Sends each client that shared its secrets the model, and the shares that its neighbours sealed for it."""
        self.replies = {name: each for name, each in self.replies.items() if list(each.sealed) == self._holders[name]}
        sealed, model = {client: reply.sealed for client, reply in self._answers("shares").items()}, self._model
        if self._can_go_on(sealed, owners=sealed):
            self._masked_with = {client: self._graph.neighbours(client, sealed) for client in sealed}
            requests = {
                client: InputRequest(
                    self.round,
                    model.weights,
                    model.bounds,
                    self._due(MaskedInput),
                    sealed={each: sealed[each][client] for each in others},
                )
                for client, others in self._masked_with.items()
            }
            self._ask(requests, MaskedInput)

    def collect_unmasking_shares(self) -> None:
        """Sums the inputs that came, and asks their senders for the shares that unmask that sum and no other."""
        inputs = self._answers("masked input")
        self._dropped = [
            client
            for client, others in self._masked_with.items()
            if client not in inputs and not inputs.keys().isdisjoint(others)
        ]
        if not self._can_go_on(inputs, owners=[*inputs, *self._dropped]) or not self.include(frozenset(inputs)):
            return
        assert self.setup.scheme is not None
        self._masked_sum = self.setup.scheme.add([each.payload for each in inputs.values()])
        requests = {
            client: UnmaskRequest(
                self.round,
                tuple(each for each in self._masked_with[client] if each in inputs),
                tuple(each for each in self._masked_with[client] if each not in inputs),
                self._due(RevealedShares),
            )
            for client in inputs
        }
        self._ask(requests, RevealedShares)

    def unmask(self) -> None:
        """Rebuilds the included clients' seeds and the dropped clients' mask keys, and releases the unmasked sum."""
        seeds = self._secrets_of(self.included, {name: each.of_seeds for name, each in self.replies.items()})
        if seeds is None:
            return
        keys = self._secrets_of(self._dropped, {name: each.of_keys for name, each in self.replies.items()})
        if keys is None:
            return
        masks = self.masks_to_undo(seeds, keys)
        self.release(self._decode(with_masks(self._masked_sum, masks, self.setup.encoding.ring)))

    def masks_to_undo(self, seeds: ByClient, mask_keys: ByClient) -> list[Mask]:
        """Returns what takes off each self-mask, and what each dropped client would have added to cancel the rest."""
        masks = [Mask(seed, False) for seed in seeds.values()]
        for client, secret in mask_keys.items():
            key = MaskKey(index_of(client), secret)
            masks += [
                key.mask_with(index_of(each), self._keys[each]) for each in self._masked_with[client] if each in seeds
            ]
        return masks

    def _secrets_of(self, owners: Iterable[str], revealed: Mapping[str, ByClient]) -> ByClient | None:
        """Returns each owner's secret. If one has too few shares, it aborts the round and returns None."""
        shares: dict[str, ByClient] = defaultdict(dict)
        for holder, by_owner in revealed.items():
            for owner, share in by_owner.items():
                shares[owner][holder] = share
        secrets = {}
        for owner in owners:
            if (secret := rebuilt(shares[owner], self._holders[owner], self._shares_needed)) is None:
                self.abort(self._too_few_holders(owner, len(shares[owner]), "revealed their shares"))
                return None
            secrets[owner] = secret
        return secrets

    def _can_go_on(self, present: Collection[str], owners: Iterable[str]) -> bool:
        """Aborts the round unless these clients are enough to unmask their sum, and show nothing but that sum."""
        fewest, colluding = max(1, self.setup.min_clients), self._masking.colluding_clients
        counts = {owner: len(self._graph.neighbours(owner, present)) for owner in owners}
        if len(present) < fewest:
            self.abort(f"{len(present)} clients got through, and min_clients is {self.setup.min_clients}")
        elif counts[weakest := min(counts, key=counts.__getitem__)] < self._shares_needed:
            self.abort(self._too_few_holders(weakest, counts[weakest], "are left"))
        elif self._graph.can_fall_apart(present, colluding):
            without = f" without {colluding} of them, who may collude" if colluding else ""
            self.abort(f"the graph of the {len(present)} clients that are left would fall apart{without}")
        else:
            return True
        return False

    def _too_few_holders(self, owner: str, count: int, did: str) -> str:
        return f"only {count} neighbours of {owner} {did}, and the threshold is {self._shares_needed}"

    def _answers(self, what: str) -> dict[str, Any]:
        """Returns the stage's replies in the cohort's order, and notes who was lost in it."""
        asked = [client for client in self.cohort if client in self.asked]
        self.left_out |= {each: f"its {what} did not arrive in time" for each in asked if each not in self.replies}
        return {client: self.replies[client] for client in asked if client in self.replies}

    def _ask(self, requests: Mapping[str, CheckedMessage], answer: type[CheckedMessage]) -> None:
        for client, request in requests.items():
            self.send(client, request)
        self.wait_for(answer, requests, len(requests), answer.ROUTE.deadlines)

    def _due(self, answer: type[CheckedMessage]) -> int:
        return self.opened_at + answer.ROUTE.deadlines * self.setup.deadline

    @property
    def _masking(self) -> Masking:
        assert self.plan.guarantee.masking is not None
        return self.plan.guarantee.masking
