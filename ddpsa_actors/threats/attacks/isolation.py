"""Differencing: sums over different participants, solved for one client as if updates never changed."""

from typing import Any

import numpy as np

from ddpsa_actors.threats.attacks.side_information import unit
from ddpsa_actors.threats.knowledge import Knowledge, KnownSum
from ddpsa_actors.threats.view import Truth


def isolate(knowledge: Knowledge, truth: Truth, target: str) -> dict[str, Any]:
    """Scores what sets the client apart from the average one, since any sum gives the average away."""
    singles = [
        KnownSum(round, {client: 1}, value)
        for (client, round), value in (knowledge.isolated | knowledge.updates).items()
    ]
    whole_sums = [each for each in knowledge.sums if (target, each.round) not in knowledge.isolated]
    sums = [each for each in whole_sums + singles if all((name, each.round) in truth.exact for name in each.clients)]
    clients = sorted({client for each in sums for client in each.clients})
    result = {"score": 0.0, "chance": 0.0, "isolated": False}
    if target not in clients:
        return result
    participation = np.array([[each.clients.get(client, 0) for client in clients] for each in sums], float)
    solver, row = np.linalg.pinv(participation), clients.index(target)
    if not np.isclose(solver[row] @ participation[:, row], 1):
        return result  # The target always takes part with the same others.
    values = np.array([each.value for each in sums])
    rounds = {each.round for each in sums}
    typical = {
        client: np.mean([truth.exact[client, round] for round in rounds if (client, round) in truth.exact], axis=0)
        for client in clients
    }
    centring = np.eye(len(clients))[row] - (1 / len(clients) if len(clients) > 1 else 0)
    guess, real = centring @ solver @ values, centring @ np.array(list(typical.values()))
    return result | {"score": float(unit(guess) @ unit(real)), "isolated": True}
