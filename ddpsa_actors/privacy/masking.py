"""The terms of secure aggregation with one server: how many neighbours and shares it takes, and against whom they hold.

The rule is that of Bell et al. (CCS 2020), with the constants of Google's federated-compute.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtrc, gammaln

from ddpsa_actors.arrays import Floats

_EXPOSURE, _ABORT = 2.0**-41, 2.0**-20
"""The chances that a round may have of each of two ways to expose a client, and of aborting."""
_USUAL_DROPOUTS, _MORE_DROPOUTS = Fraction(1, 20), 1e-3
"""By default there is room for this share of a cohort, and for more lost clients than all but this share of rounds has.
"""
_MISSES_IN_A_ROW = 64


class Graph(NamedTuple):
    neighbours: int
    threshold: int
    resists_corrupt: bool
    resists_dropouts: bool


@dataclass(frozen=True)
class Masking:
    corrupt: float
    dropouts: float | None
    colluding_clients: int
    neighbours: int | None
    threshold: int | None
    """These three are None unless the scenario gives them."""
    usual_cohort: int
    chance_of_loss: float = 0.0
    """How likely the scenario's network and devices are to lose a client in a round."""
    faulty_clients: int = 0
    """How many clients its faults name."""

    def lost_of(self, cohort: int) -> int:
        """Returns how many clients may drop out without aborting the round."""
        if self.dropouts is not None:
            return max(math.floor(Fraction(str(self.dropouts)) * cohort), 1)
        by_chance = np.count_nonzero(bdtrc(np.arange(cohort), cohort, self.chance_of_loss) > _MORE_DROPOUTS)
        return max(math.floor(_USUAL_DROPOUTS * cohort), min(int(by_chance) + self.faulty_clients, cohort - 1), 1)

    @property
    def usual_dropouts(self) -> float:
        """Returns `sharing.dropouts`, or the share that stands for it in the usual cohort."""
        if self.dropouts is not None:
            return self.dropouts
        lost = self.lost_of(self.usual_cohort)
        is_usual = lost == 1 or lost <= _USUAL_DROPOUTS * self.usual_cohort
        return float(_USUAL_DROPOUTS) if is_usual else math.ceil(1000 * lost / self.usual_cohort) / 1000

    @property
    def fewest_clients(self) -> int:
        """Returns the smallest cohort in which each client has enough neighbours to hold its shares."""
        return 1 + max(self.threshold or 2, self.colluding_clients + 1)

    def graph_for(self, cohort: int) -> Graph:
        return _graph_for(self, max(cohort, self.fewest_clients))

    @property
    def summary(self) -> dict[str, Any]:
        """Returns the summary's `secagg`. Where the cohort's size is random, it describes one of the expected size."""
        graph = self.graph_for(self.usual_cohort)
        return {
            "neighbours": graph.neighbours,
            "threshold": graph.threshold,
            "corrupt": self.corrupt if graph.resists_corrupt else None,
            "dropouts": self.usual_dropouts if graph.resists_dropouts else None,
            "colluding_clients": self.colluding_clients,
        }

    def notes(self) -> Iterator[str]:
        graph, colluding = self.graph_for(self.usual_cohort), self.colluding_clients
        yield (
            "The secrecy of single updates is computational: it rests on X25519 and AES, and on a parameter server "
            "that tells the truth about who dropped out."
        )
        yield (
            f"Each epsilon that counts on that secrecy allows for privacy.colluding_clients = {colluding:,} on the "
            "parameter server's side, and for no more."
        )
        if graph.resists_corrupt:
            yield (
                f"Apart from epsilon, {graph.neighbours:,} neighbours and a threshold of {graph.threshold:,} keep the "
                f"masks on against sharing.corrupt = {self.corrupt:g} of a cohort, chosen before the graph is drawn. "
                "That covers the masks alone, and not the noise which those clients know."
            )

    @property
    def warnings(self) -> list[str]:
        graph = self.graph_for(self.usual_cohort)
        terms = f"In a cohort of {self.usual_cohort:,}, {graph.neighbours:,} neighbours"
        terms += f" and a threshold of {graph.threshold:,}"
        found = []
        if not graph.resists_corrupt:
            found.append(
                f"{terms} do not keep the masks on against sharing.corrupt = {self.corrupt:g}. Raise or remove "
                "sharing.neighbours and sharing.threshold."
            )
        if not graph.resists_dropouts:
            found.append(
                f"{terms} leave too little room for sharing.dropouts = {self.usual_dropouts:g} or for one lost client, "
                "so rounds may abort. Use more clients or neighbours, or a lower threshold."
            )
        return found


@lru_cache(maxsize=1024)
def _graph_for(terms: Masking, cohort: int) -> Graph:
    """Takes the fewest neighbours that serve, or else everyone."""
    judged = partial(_judged, terms, cohort, terms.lost_of(cohort))
    if terms.neighbours:
        return judged(min(terms.neighbours, cohort - 1))
    counts = range(2 * (terms.fewest_clients // 2), cohort - 1, 2)
    place = fewest = bisect_left(counts, True, key=lambda count: all(judged(count)))
    while place > max(0, fewest - _MISSES_IN_A_ROW):  # Thresholds are whole, so a count may serve where the next fails.
        place -= 1
        fewest = place if all(judged(counts[place])) else fewest
    return judged(counts[fewest] if fewest < len(counts) else cohort - 1)


def _judged(terms: Masking, n: int, lost: int, k: int) -> Graph:
    corrupt = max(math.floor(Fraction(str(terms.corrupt)) * n), terms.colluding_clients)
    gone = min(corrupt + lost, n)
    is_connected = k > gone or k >= n - 1
    if not is_connected:
        is_connected = n * (n - k - 1) / 2 * math.exp(_log_choose(gone, k) - _log_choose(n, k)) < _EXPOSURE
    # A client's corrupt neighbours are all but sure to be at most this many, and its surviving ones at least this many.
    most_corrupt = int(np.count_nonzero(np.cumsum(_chances(n, corrupt, k)[:0:-1]) > _EXPOSURE / n))
    fewest_left = int(np.count_nonzero(np.cumsum(_chances(n, n - lost, k)) <= _ABORT / n))
    threshold = terms.threshold or min(k, max(most_corrupt + 1, terms.fewest_clients - 1))
    return Graph(k, threshold, is_connected and threshold > most_corrupt, threshold <= fewest_left)


def _chances(n: int, marked: int, drawn: int) -> Floats:
    """Returns the hypergeometric chance of each count of marked clients, from 0 to `drawn`."""
    counts = np.arange(drawn + 1)
    return np.exp(_log_choose(marked, counts) + _log_choose(n - marked, drawn - counts) - _log_choose(n, drawn))


def _log_choose(n: int, k: Any) -> Any:
    return gammaln(n + 1) - gammaln(k + 1) - gammaln(n - k + 1)
