"""What a parameter server gains by telling clients different things, as its messages show."""

from collections import defaultdict

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.simulation.instruments.isolation import singled_out, stands_alone
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.view import ClientRound, Truth


def isolated_updates(knowledge: Knowledge, truth: Truth) -> dict[ClientRound, Floats]:
    """The messages say whom it singled out. The truth says whether the others' updates did vanish."""
    found: dict[ClientRound, Floats] = {}
    sent, parameters = knowledge.models_sent(), len(knowledge.view.first_weights)
    for known in knowledge.sums:
        models = {client: sent[known.round][client] for client in known.clients if client in sent[known.round]}
        if len(models) == len(known.clients) and (suspects := singled_out(models)):
            exact = {
                client: truth.exact.get((client, known.round), np.zeros(parameters))[:parameters] for client in models
            }
            found |= {
                (each, known.round): known.value / known.clients[each] for each in suspects if stands_alone(each, exact)
            }
    return found


def unequal_terms(knowledge: Knowledge) -> set[str]:
    """Within a sum that the coalition knows. Smaller bounds take away noise, and other keys give tags of a part."""
    found, sent, of_servers = set(), knowledge.models_sent(), defaultdict(list)
    for round, bounds in knowledge.server_bounds():
        of_servers[round].append(bounds)
    for known in knowledge.sums:
        models = [sent[known.round][client] for client in known.clients if client in sent[known.round]]
        all_bounds = [each.bounds for each in models if each.bounds is not None] + of_servers[known.round]
        if models and len({tuple(each.tolist()) for each in all_bounds}) > 1:
            found.add("unequal bounds")
        if len({each.key for each in models}) > 1:
            found.add("unequal keys")
    return found
