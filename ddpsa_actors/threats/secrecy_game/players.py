"""Chooses the round to replay, and the outsiders who play in it."""

from typing import NamedTuple

from ddpsa_actors.rounds.events import Outcome
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.view import Truth

# Further clients would only add masks.
_MOST_PLAYERS = 8


class _Candidate(NamedTuple):
    """Ordered so that the greatest gives the coalition its best chance."""

    is_playable: bool
    has_exposed_player: bool
    observations: int
    round: int
    players: tuple[str, ...]


def most_revealing_round(knowledge: Knowledge, truth: Truth) -> tuple[int, tuple[str, ...]]:
    """The amount moves between the first two players. There are none if no round can be played."""
    best = max(_candidate(knowledge, outcome) for outcome in truth.outcomes.values())
    return best.round, best.players if best.is_playable else ()


def _candidate(knowledge: Knowledge, outcome: Outcome) -> _Candidate:
    def is_exposed(client: str) -> bool:
        return (client, outcome.round) in knowledge.updates

    outsiders = [client for client in outcome.cohort if client not in knowledge.view.members]
    outsiders.sort(key=lambda client: (not is_exposed(client), client not in outcome.included))
    pair = outsiders[:2]
    has_exposed = any(map(is_exposed, pair))
    # Unless one is exposed anyway, the pair must be on one side of the sum, or the worlds' sums differ.
    is_on_one_side = len({client in outcome.included for client in pair}) == 1
    return _Candidate(
        is_playable=len(pair) == 2 and (has_exposed or is_on_one_side),
        has_exposed_player=has_exposed,
        observations=len(knowledge.observations.get(outcome.round, ())),
        round=outcome.round,
        players=tuple(outsiders[:_MOST_PLAYERS]),
    )
