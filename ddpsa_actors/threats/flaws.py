"""Flaws that show in a view, and the messages of a user's classes that no probe or audit can read.

What too few shares open to should be uniform in the ring. A value near zero, or two values near each other, then
cannot be chance, and is the update, or the difference of two, under little or no mask.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Iterable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.cheats.collectors import are_unequal, standing_alone
from ddpsa_actors.federation.executor import Executor
from ddpsa_actors.federation.messages import CarriesVector, CheckedMessage, MessageChecks, further_fields, route_of
from ddpsa_actors.federation.private_sum import ClientSteps
from ddpsa_actors.federation.setup import Contexts, Setup
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.runtime.streams import Key, SecretStreams
from ddpsa_actors.scenario.modes import names_a_class
from ddpsa_actors.scenario.names import role_of
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.view import ClientRound, Truth

_FALSE_ALARM = 1e-9


@dataclass(frozen=True)
class Leak:
    flaw: str
    """"narrow masks" or "reused masks"."""
    updates: dict[ClientRound, int]
    """The updates, with their signs, whose sum `guess` is taken to be."""
    guess: Floats


def find_leaks(knowledge: Knowledge) -> list[Leak]:
    ring, openings = knowledge.view.encoding.ring, knowledge.partial_openings()

    def is_small(words: Words) -> bool:
        largest = np.abs(ring.to_signed(words).astype(float)).max()
        log_chance = len(words) * math.log((2 * largest + 1) / ring.modulus)
        return log_chance < math.log(_FALSE_ALARM / len(openings) ** 2)

    leaks = []
    by_servers: dict[tuple[int, ...], list[tuple[ClientRound, Words]]] = defaultdict(list)
    for key, (servers, words) in openings.items():
        if is_small(words):
            leaks.append(Leak("narrow masks", {key: 1}, knowledge.view.encoding_in(key[1]).decode(words)))
        else:
            by_servers[servers].append((key, words))
    for alike in by_servers.values():
        # Sorting puts openings under one mask side by side, whichever rounds and clients they are from.
        for (key, words), (other_key, other) in pairwise(sorted(alike, key=lambda each: int(each[1][0]))):
            if is_small(difference := ring.subtract(words, other)):
                leaks.append(
                    Leak("reused masks", {key: 1, other_key: -1}, knowledge.view.encoding_in(key[1]).decode(difference))
                )
    return leaks


def isolated_updates(knowledge: Knowledge, truth: Truth, values: int) -> dict[ClientRound, Floats]:
    """The messages say in which sums the models differed. The truth says whether all updates but one did vanish."""
    found: dict[ClientRound, Floats] = {}
    sent, silent = knowledge.models_sent(), np.zeros(values)
    for known in knowledge.sums:
        if are_unequal(model for client, model in sent[known.round] if client in known.clients):
            exact = {client: truth.exact.get((client, known.round), silent)[: len(silent)] for client in known.clients}
            found |= {(each, known.round): known.value / known.clients[each] for each in standing_alone(exact)}
    return found


def isolated_by_key(knowledge: Knowledge) -> set[str]:
    """If one client's key is not the others', the tags' sum less the sum's tags is linear in its update alone."""
    found, sent = set[str](), knowledge.models_sent()
    for known in knowledge.sums:
        by_key = defaultdict(set)
        for client, model in (each for each in sent[known.round] if each[0] in known.clients):
            by_key[model.key].add(client)
        found.update(*(clients for clients in by_key.values() if len(clients) == 1 and len(by_key) == 2))
    return found


def unequal_terms(knowledge: Knowledge) -> set[str]:
    """Looks for unequal models in each known sum.

    Smaller bounds take away noise, and other keys give the MAC of a part.
    """
    found, sent, of_servers = set(), knowledge.models_sent(), defaultdict(list)
    for round, bounds in knowledge.findings.noise_bounds:
        of_servers[round].append(bounds)
    for known in knowledge.sums:
        models = [model for client, model in sent[known.round] if client in known.clients]
        all_bounds = [each.bounds for each in models if each.bounds is not None] + of_servers[known.round]
        if models and len({tuple(each.tolist()) for each in all_bounds}) > 1:
            found.add("unequal bounds")
        if len({each.key for each in models}) > 1:
            found.add("unequal keys")
    return found


def proof_leaks(knowledge: Knowledge, truth: Truth) -> tuple[int, set[str]]:
    """Returns how many outsiders' proofs the view opens, and the clients whose masks on them are small or repeat."""
    view, ring = knowledge.view, knowledge.view.encoding.ring
    if not (view.scheme and any(route_of(each.message)[:2] == ("server", "server") for each in knowledge.mail)):
        return 0, set()
    encoded = {
        key: view.encoding_in(key[1]).encode_sum(update)
        for key, update in truth.noisy.items()
        if key[0] not in view.members
    }
    opened = list(knowledge.reader.masks_on_proofs(knowledge.mail, encoded))
    uses = Counter(mask for _, _, masks in opened for mask in masks.tolist())
    least = ring.modulus * _FALSE_ALARM / max(1, uses.total())
    return len(opened), {
        client
        for client, _, masks in opened
        if (np.abs(ring.to_signed(masks)) < least).any() or any(uses[each] > 1 for each in masks.tolist())
    }


def selected_by_aggregate(knowledge: Knowledge, truth: Truth) -> set[str]:
    """Returns the outsiders whose whole update a robust aggregate passed on, as Krum does in every round."""
    return {
        client
        for (client, round), update in truth.noisy.items()
        if round in knowledge.robust_means
        and client not in knowledge.view.members
        and np.allclose(update, knowledge.robust_means[round], 1e-12, 0)
    }


def custom_roles_in(simulation: Simulation) -> set[str]:
    """Returns the roles that a user's class plays, as an actor or as a cheat."""
    cheats = {each.role for each in simulation.scenario.adversaries if names_a_class(each.does)}
    return {role.replace("_", "-") for role in simulation.cast.replacements()} | cheats


def follows_the_protocol(envelope: Envelope, checks: MessageChecks) -> bool:
    """Says whether a message is well formed, and goes between the roles that its kind is for."""
    sender, recipient, message = envelope[:3]
    return (role_of(sender), role_of(recipient)) == route_of(message)[:2] and checks.is_well_formed(message)


def unread_kinds(
    mail: Iterable[Envelope],
    members: Container[str],
    custom_roles: Collection[str],
    setup: Setup,
    checks: MessageChecks,
) -> set[str]:
    """Returns the kinds in which an outsider's custom class sent more than the protocol has it send, or elsewhere."""
    kinds, vectors = set[str](), dict[object, CarriesVector]()
    for envelope in mail:
        sender, recipient, message = envelope[:3]
        if sender in members or role_of(sender) not in custom_roles:
            continue
        is_read = all(each is None for each in further_fields(message))
        if isinstance(message, CheckedMessage):
            is_read &= follows_the_protocol(envelope, checks)
        if isinstance(message, CarriesVector):
            first = vectors.setdefault((sender, recipient, message.round, route_of(message)), message)
            has_extras = not setup.protocol.defences and (message.tags is not None or message.digest is not None)
            is_read &= first is message and not has_extras
        if not is_read:
            kinds.add(type(message).__name__)
    return kinds


def has_public_masks(simulation: Simulation) -> bool:
    """Says whether a user's `share` gives some server the same share, whatever the client's secret streams hold."""
    setup, kind, learner = simulation.setup, simulation.cast.client.steps, simulation.learning.learner
    if (scheme := setup.scheme) is None or kind.share is ClientSteps.share or scheme.threshold < 2:
        return False
    batch, found = Batch([0], 1, setup.first_weights, setup.plan.first_bounds()), []
    for key in (b"one", b"another", b"a third", b"a fourth"):  # On a narrow ring, two may be equal by chance.
        contexts = Contexts(setup, SecretStreams(simulation.scenario.seed, Key(key)))
        with learner.torch_scope(key[-1]), Executor(kind, setup, contexts, learner).acting_for([0]) as stages:
            shares = stages.steps.share(np.zeros((1, setup.plan.length), np.uint64), scheme, batch)
        found.append([scheme.expand(of_server[0]) for of_server in shares])
    return any((np.array(of_server) == of_server[0]).all() for of_server in zip(*found, strict=True))
