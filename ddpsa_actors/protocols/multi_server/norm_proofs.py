"""`defences.max_norm` on seeded shares: clients prove their norm with PINE, and the servers check it together.

    parameter server -> servers   Opening       with a fresh key for the servers' queries
    client -> each server         ProvedShare   its share of the update and of the proofs, by D
    server -> each other server   Queries       its answer for each client whose share it holds
    server -> parameter server    Holdings      the clients whose proofs hold, by 2D

A server decides only from every server's answers, so a lost message can silence it but never make it disagree.
PINE's leader is the last server, which gets the long share here as it does without proofs.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, cast

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.federation.events import Caught, Prepared, Update
from ddpsa_actors.federation.max_norm import MaxNorm
from ddpsa_actors.federation.messages import (
    BYTES_PER_CLIENT_ID,
    CheckedMessage,
    GlobalModel,
    MessageChecks,
    Route,
    is_bytes,
    size_of,
)
from ddpsa_actors.federation.private_sum import ParameterServer
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.protocols.multi_server.defences import MultiServerDefence
from ddpsa_actors.protocols.multi_server.messages import Holdings, Opening, Share
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.streams import RandomSource
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of
from ddpsa_actors.sharing import goldilocks, pine
from ddpsa_actors.sharing.goldilocks import FIELD, Q
from ddpsa_actors.sharing.pine import SEED_BYTES, Pine
from ddpsa_actors.sharing.rings import Ring
from ddpsa_actors.sharing.schemes import Payload, Scheme, Seeded, Shares

_NONCE_BYTES = 16


class ProvedShares(Seeded):
    """These are seeded shares as PINE makes them. A helper's is its seed, followed by its number in one byte."""

    usual_ring: ClassVar[Ring] = FIELD

    def is_share(self, payload: object) -> bool:
        return len(payload) == SEED_BYTES + 1 if isinstance(payload, bytes) else self.is_vector(payload)

    def split(self, secrets: Words, randomness: Words) -> Shares:
        seeds = [
            [seed.tobytes() + bytes([helper]) for helper, seed in enumerate(row.reshape(self.servers - 1, -1), 1)]
            for row in randomness
        ]
        return [*zip(*seeds, strict=True), list(map(FIELD.subtract, secrets, map(self.add, seeds)))]

    def add(self, payloads: Sequence[Payload]) -> Words:
        total = super().add([each for each in payloads if not isinstance(each, bytes)])
        for seed in (each for each in payloads if isinstance(each, bytes)):
            total = FIELD.add(total, pine.helper_share(seed[:SEED_BYTES], seed[SEED_BYTES], self.length))
        return total


@dataclass(frozen=True, slots=True, eq=False)
class ProvedShare(Share):
    """A client sends a server its share, with a random nonce, PINE's public share and the rest of that server's."""

    ROUTE = Share.ROUTE
    proof: bytes = field(default=b"", kw_only=True, repr=False)

    @property
    def payload_bytes(self) -> int:
        return size_of(self.payload) + size_of(self.proof) + size_of(self.digest)


@dataclass(frozen=True, slots=True, eq=False)
class Queries(CheckedMessage):
    """A server sends another its answer for each client, followed by the nonce that it got.

    An answer is empty if that client's share was malformed.
    """

    ROUTE = Route("server", "server", deadlines=2)
    answers: dict[str, bytes]

    @property
    def payload_bytes(self) -> int:
        answers = self.answers.values() if isinstance(self.answers, dict) else ()
        return sum(BYTES_PER_CLIENT_ID + size_of(each) for each in answers)

    def is_well_formed(self, checks: MessageChecks) -> bool:
        return type(self.answers) is dict and checks.are_clients(tuple(self.answers))


class NormProofs(MaxNorm, MultiServerDefence):
    remembers = ("proofs", "verify_key", "answers", "own_seeds")

    def __init__(self, plan: Plan, scheme: Scheme) -> None:
        super().__init__(plan)
        units = int(self.bound.proved_norm / plan.quantisation.encoding.step * (1 + 1e-12))
        self.pine = Pine.sized_for(plan.length, units, scheme.servers)

    def at_opening(self, opening: Opening, request: GlobalModel, streams: RandomSource) -> tuple[Opening, GlobalModel]:
        key = streams.words("tag-key/proofs", [0], opening.round, SEED_BYTES // 8).tobytes()
        return replace(opening, key=key), request

    def attachments(self, prepared: Prepared, encoded: Words, key: bytes | None, streams: RandomSource) -> Shares:
        """Proves whatever was encoded. The helpers' seeds are those of the shares, so the proofs are about these."""
        clients, round, helpers = prepared.batch.clients, prepared.batch.round, prepared.shares[:-1]
        randomness = streams.words(
            "mask/proofs", clients, round, (3 * self.pine.servers * SEED_BYTES + _NONCE_BYTES) // 8
        )
        proofs = []
        for row, (words, nonce) in enumerate(zip(*np.split(randomness, [-_NONCE_BYTES // 8], axis=1), strict=True)):
            seeds = [cast(bytes, each[row])[:SEED_BYTES] for each in helpers]
            others = words.reshape(self.pine.servers, -1)
            rand = b"".join(seed + more.tobytes() for seed, more in zip([*seeds, b""], others, strict=True))
            public, (leader, *of_helpers) = pine.shard(self.pine, encoded[row], nonce.tobytes(), rand)
            rests = *(each[SEED_BYTES:] for each in of_helpers), leader[8 * self.pine.dimension :]
            proofs.append([nonce.tobytes() + public + each for each in rests])
        return list(zip(*proofs, strict=True))

    def at_upload(self, update: Update, shares: list[Share]) -> list[Share]:
        return [
            ProvedShare(share.round, share.payload, digest=share.digest, proof=proof)
            for share, proof in zip(shares, update.attachments, strict=False)
        ]

    def begin(self) -> None:
        self.proofs: dict[str, bytes] = {}
        self.verify_key = b""
        self.answers: dict[str, dict[str, bytes]] = {}
        """Each server's answers by client, this one's included."""
        self.own_seeds: dict[str, bytes] = {}

    def on_opening(self, opening: Opening) -> None:
        self.verify_key = opening.key or b""

    def on_share(self, client: str, share: Share) -> None:
        if isinstance(share, ProvedShare):
            self.proofs[client] = share.proof

    def vouched_for(self, server: Any, clients: tuple[str, ...]) -> None:
        """Sends the other servers this one's answers, and then waits for theirs."""
        answers = dict.fromkeys(clients, b"")
        for client in clients:
            with suppress(ValueError):
                proof = self.proofs.pop(client, b"")
                queried = self.query(index_of(server.name), self.verify_key, server.shares[client], proof)
                answers[client], self.own_seeds[client] = queried.message + proof[:_NONCE_BYTES], queried.seeds
        server.broadcast((each for each in server.setup.servers if each != server.name), Queries(server.round, answers))
        self._take_answers(server, server.name, answers)

    def takes(self, server: Any, sender: str, message: Message) -> bool:
        if not isinstance(message, Queries):
            return False
        if sender in self.answers:
            server.ignore(message, "repeated")
        else:
            self._take_answers(server, sender, message.answers)
        return True

    def _take_answers(self, server: Any, sender: str, answers: dict[str, bytes]) -> None:
        self.answers[sender] = answers
        if len(self.answers) < self.pine.servers:
            return
        *helpers, leader = (self.answers[each] for each in server.setup.servers)
        tables, accepted, rejected = [leader, *helpers], list[str](), list[str]()
        for client in self.answers[server.name]:
            messages = [each[client] for each in tables if client in each]
            if len(messages) == len(tables):
                answered, nonces = _without_nonces(messages)
                holds = (
                    all(messages) and len(nonces) == 1 and pine.decide(self.pine, answered) == self.own_seeds[client]
                )
                (accepted if holds else rejected).append(client)
        server.shares = {client: server.shares[client] for client in accepted if client in server.shares}
        self.answers, self.own_seeds = {each: {} for each in self.answers}, {}
        server.send(PARAMETER_SERVER, Holdings(server.round, tuple(accepted), rejected=tuple(rejected)))

    def at_holdings(self, parameter_server: ParameterServer, replies: Mapping[str, Holdings]) -> None:
        if rejected := _rejected_in(replies):
            parameter_server.report(Caught(parameter_server.round, self.name, tuple(sorted(rejected, key=index_of))))

    def left_out(self, reasons: dict[str, str], replies: Mapping[str, Holdings]) -> dict[str, str]:
        rejected = _rejected_in(replies)
        unchecked = "its share did not reach every server in time, so its proof could not be checked"
        return {client: "the proof of its norm was rejected" if client in rejected else unchecked for client in reasons}

    def query(self, server: int, key: bytes, payload: Payload, proof: bytes) -> pine.Queried:
        """It raises ValueError unless the share that would be summed is the very one that is checked."""
        number, public_bytes = (server + 1) % self.pine.servers, 2 * self.pine.servers * SEED_BYTES
        if isinstance(payload, bytes) != bool(number) or (isinstance(payload, bytes) and payload[-1] != number):
            raise ValueError("the share is one for another server")
        start = payload[:SEED_BYTES] if isinstance(payload, bytes) else payload.tobytes()
        nonce, proof = proof[:_NONCE_BYTES], proof[_NONCE_BYTES:]
        return pine.query(self.pine, number, key, nonce, proof[:public_bytes], start + proof[public_bytes:])

    def is_well_formed(self, message: Message) -> bool:
        if isinstance(message, Queries):
            return all(
                is_bytes(each, self.pine.message_bytes + _NONCE_BYTES) or is_bytes(each, 0)
                for each in message.answers.values()
            )
        if isinstance(message, Share):
            return isinstance(message, ProvedShare) and type(message.proof) is bytes
        return not isinstance(message, Opening) or is_bytes(message.key, SEED_BYTES)


def masks_on_wires(
    proofs: Pine, mail: Sequence[Envelope], encoded: Mapping[tuple[str, int], Words]
) -> Iterator[tuple[str, int, Words]]:
    """Each opened wire of the norm's proof is a linear form in the update, plus a multiple of one wire seed."""
    keys = {each.message.round: each.message.key for each in mail if isinstance(each.message, Opening)}
    answers: dict[tuple[str, int], dict[int, bytes]] = defaultdict(dict)
    for sender, _, message, _, _ in mail:
        for client, answer in message.answers.items() if isinstance(message, Queries) else ():
            answers[client, message.round][index_of(sender)] = answer
    circuit = proofs.circuits[0]
    for (client, round), by_server in answers.items():
        (messages, nonces), key = _without_nonces(list(filter(None, by_server.values()))), keys.get(round)
        if key and len(messages) == proofs.servers and len(nonces) == 1 and (client, round) in encoded:
            point = pine.query_points(proofs, key, *nonces)[0]
            weights = goldilocks.lagrange_weights(circuit.order, point)
            table = circuit.table(np.zeros(circuit.wires, np.uint64), [encoded[client, round]])
            wires = goldilocks.words(pine.opened_answers(proofs, messages)[0][1:-1])
            masks = FIELD.subtract(wires, FIELD.dot(goldilocks.words([weights]), table)[0])
            yield client, round, FIELD.scale(masks, pow(weights[0], -1, Q))


def _rejected_in(replies: Mapping[str, Holdings]) -> set[str]:
    return {client for each in replies.values() for client in each.rejected or ()}


def _without_nonces(answers: Sequence[bytes]) -> tuple[list[bytes], set[bytes]]:
    return [each[:-_NONCE_BYTES] for each in answers], {each[-_NONCE_BYTES:] for each in answers}
