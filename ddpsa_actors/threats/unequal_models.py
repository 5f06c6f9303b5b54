"""What a parameter server gains by telling clients different things, as its messages show."""

from collections import defaultdict

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.cheats.servers import are_unequal, standing_alone
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.view import ClientRound, Truth


def isolated_updates(knowledge: Knowledge, truth: Truth) -> dict[ClientRound, Floats]:
    """The messages say in which sums the models differed. The truth says whether all updates but one did vanish."""
    found: dict[ClientRound, Floats] = {}
    sent, silent = knowledge.models_sent(), np.zeros(len(knowledge.view.first_weights))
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
    """Within a sum that the coalition knows. Smaller bounds take away noise, and other keys give tags of a part."""
    found, sent, of_servers = set(), knowledge.models_sent(), defaultdict(list)
    for round, bounds in knowledge.server_bounds():
        of_servers[round].append(bounds)
    for known in knowledge.sums:
        models = [model for client, model in sent[known.round] if client in known.clients]
        all_bounds = [each.bounds for each in models if each.bounds is not None] + of_servers[known.round]
        if models and len({tuple(each.tolist()) for each in all_bounds}) > 1:
            found.add("unequal bounds")
        if len({each.key for each in models}) > 1:
            found.add("unequal keys")
    return found
