"""What f of the m servers learn: the sets of each size that are worth trying, and the worst verdict among them."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, pairwise

from ddpsa_actors.federation.messages import is_upload
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.threats.verdict import Verdict
from ddpsa_actors.threats.view import Tape

_MOST_SERVERS_FOR_EVERY_SET = 6
_FROM_BEST_TO_WORST = "nothing", "aggregate", "unknown", "updates"
Members = tuple[str, ...]


@dataclass(frozen=True)
class SizeVerdict:
    """This is the worst that a coalition of this many servers learns."""

    servers: int
    parameter_server: bool
    learns: str
    epsilon: float | None
    """The largest of any such coalition. It is None if one has none."""
    tried: int
    """How many sets were tried. With none, a subset and a superset of `worst` both learned the same."""
    all_tried: bool
    worst: list[str]
    """A coalition that learns this much."""
    unread: list[str]


class ServerSets:
    """These are all the sets of a few servers. Of many, it is one chain of sets, each inside the next."""

    def __init__(self, tapes: Sequence[Tape], cheaters: Collection[str], tries_every_size: bool) -> None:
        self._servers = tapes[-1].setup.servers
        self._is_chain = len(self._servers) > _MOST_SERVERS_FOR_EVERY_SET
        self._bisects = self._is_chain and not (tries_every_size or tapes[-1].setup.protocol.is_own)
        holders = defaultdict(set)
        for sender, recipient, message, _, _ in (each for tape in tapes for each in tape.delivered):
            if is_upload(message):
                holders[sender, message.round].add(recipient)
        most = max(holders.values(), key=len, default=set())
        # No set opens an update sooner than those who hold most of one. Of equals, the last has the unseeded share.
        self._by_reach = sorted(
            self._servers, key=lambda name: (name not in most, name not in cheaters, -self._servers.index(name))
        )

    def of_size(self, size: int, parameter_server: bool) -> list[Members]:
        sets = (
            [sorted(self._by_reach[:size], key=self._servers.index)]
            if self._is_chain
            else combinations(self._servers, size)
        )
        return [(*each, *[PARAMETER_SERVER] * parameter_server) for each in sets]

    def every(self) -> Iterator[Members]:
        for size in range(1, len(self._servers) + 1):
            for pair in zip(self.of_size(size, False), self.of_size(size, True), strict=True):
                yield from pair
        if not self._servers:
            yield (PARAMETER_SERVER,)

    def by_size(
        self, verdict_on: Callable[[Members], Verdict], planned_epsilon: Callable[[Members], float | None]
    ) -> list[SizeVerdict]:
        """`planned_epsilon` is the epsilon against members who find no update and no flaw."""
        rows = [row for side in (False, True) for row in self._side(side, verdict_on, planned_epsilon)]
        return sorted(rows, key=lambda row: row.servers)

    def _side(
        self, side: bool, verdict_on: Callable[[Members], Verdict], planned_epsilon: Callable[[Members], float | None]
    ) -> Iterator[SizeVerdict]:
        count = len(self._servers)

        def verdicts_at(size: int) -> list[Verdict]:
            return [verdict_on(each) for each in self.of_size(size, side)]

        sizes = sorted({0, *_turning_points(0, count, verdicts_at), count} if self._bisects else range(count + 1))
        for size in sizes:
            yield _worst_of(verdicts_at(size), size, side, math.comb(count, size))
        for low, high in pairwise(sizes):
            (below, *_), (above, *_) = verdicts_at(low), verdicts_at(high)
            for size in range(low + 1, high):
                (members,) = self.of_size(size, side)
                epsilon = above.epsilon if above.epsilon == below.epsilon else planned_epsilon(members)
                alike = replace(above, members=list(members), epsilon=epsilon)
                yield replace(_worst_of([alike], size, side, math.comb(count, size)), tried=0)


def _turning_points(low: int, high: int, verdicts_at: Callable[[int], list[Verdict]]) -> Iterator[int]:
    """A set learns all that its subsets do, so the sizes between two with one verdict need not be tried."""
    (below,), (above,) = verdicts_at(low), verdicts_at(high)
    is_planned = not (above.how or above.flaws or above.unread)
    if high - low > 1 and not (below.learns == above.learns and (is_planned or below.epsilon == above.epsilon)):
        yield (middle := (low + high) // 2)
        yield from _turning_points(low, middle, verdicts_at)
        yield from _turning_points(middle, high, verdicts_at)


def _worst_of(verdicts: list[Verdict], size: int, parameter_server: bool, sets: int) -> SizeVerdict:
    def cost(verdict: Verdict) -> float:
        return math.inf if verdict.epsilon is None else verdict.epsilon

    worst = max(verdicts, key=lambda each: (_FROM_BEST_TO_WORST.index(each.learns), cost(each)))
    epsilon, unread = max(verdicts, key=cost).epsilon, sorted({kind for each in verdicts for kind in each.unread})
    return SizeVerdict(
        size, parameter_server, worst.learns, epsilon, len(verdicts), len(verdicts) == sets, worst.members, unread
    )
