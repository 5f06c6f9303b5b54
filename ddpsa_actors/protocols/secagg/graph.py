"""The graph of a round: the cohort stands on a ring, and each client is joined to its nearest on either side."""

from collections.abc import Container, Sequence

import numpy as np


class RingGraph:
    def __init__(self, order: Sequence[str], neighbours: int) -> None:
        self._order, self._places = order, {client: place for place, client in enumerate(order)}
        self._reach, self._is_complete = neighbours // 2, neighbours >= len(order) - 1
        steps = range(1, len(order)) if self._is_complete else range(-self._reach, self._reach + 1)
        self._steps = [step for step in steps if step]

    def neighbours(self, client: str, among: Container[str]) -> list[str]:
        order, place = self._order, self._places[client]
        return [other for step in self._steps if (other := order[(place + step) % len(order)]) in among]

    def can_fall_apart(self, present: Container[str], removed: int) -> bool:
        """Says whether the graph on the clients present falls apart, if the worst `removed` of them are taken out.

        It does so between two clients that are not neighbours, once each has lost all its neighbours ahead of it.
        """
        if self._is_complete:
            return False
        is_present, reach = np.array([client in present for client in self._order]), self._reach
        so_far = np.cumsum(np.concatenate([is_present, is_present[:reach]]))
        ahead, places = so_far[reach:] - so_far[:-reach], np.flatnonzero(is_present)
        # A client has at most 2 x reach neighbours, so the weakest pair is among so many of the weakest clients.
        weakest = places[np.argsort(ahead[places], kind="stable")[: 2 * reach + 2]]
        distances = np.abs(weakest[:, None] - weakest)
        are_apart = np.minimum(distances, len(is_present) - distances) > reach
        return bool((are_apart & (ahead[weakest, None] + ahead[weakest] <= removed)).any())
