"""Which clients a round includes: the largest set whose shares enough servers all hold."""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import combinations

from ddpsa_actors.scenario.names import index_of

_MOST_COMBINATIONS = 2000


@lru_cache(maxsize=1)
def as_set(clients: tuple[str, ...]) -> frozenset[str]:
    """Most of a round's lists are its whole cohort, and a set of a million names is large."""
    return frozenset(clients)


def agreed_clients(holdings: Mapping[str, frozenset[str]], threshold: int) -> frozenset[str]:
    """Ties go to the lowest client numbers. With very many servers the search is greedy."""
    held = [holdings[server] for server in sorted(holdings, key=index_of)]
    fullest = max(held, key=len)
    if held.count(fullest) >= threshold and all(each is fullest or each <= fullest for each in held):
        return fullest
    if math.comb(len(held), threshold) > _MOST_COMBINATIONS:
        return _greedy(held, threshold)
    candidates = {frozenset.intersection(*chosen) for chosen in combinations(held, threshold)}
    return min(candidates, key=lambda clients: (-len(clients), sorted(map(index_of, clients))))


def _greedy(held: Sequence[frozenset[str]], threshold: int) -> frozenset[str]:
    remaining, common = list(held), frozenset[str]().union(*held)
    for _ in range(threshold):
        overlaps = [common & each for each in remaining]
        common = max(overlaps, key=len)
        del remaining[overlaps.index(common)]
    return common


def reasons_left_out(
    missing: Sequence[str], holdings: Mapping[str, frozenset[str]], servers: Sequence[str]
) -> dict[str, str]:
    def reason(client: str) -> str:
        lacking = [server for server in servers if server in holdings and client not in holdings[server]]
        return (
            f"its share did not reach {'any server' if len(lacking) == len(holdings) else ', '.join(lacking)} in time"
        )

    return {client: reason(client) for client in missing}
