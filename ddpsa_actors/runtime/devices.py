"""Which class of device each party has, and what that costs it in time."""

from collections.abc import Sequence

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.runtime.messages import microseconds
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import index_of, role_of

_PLAIN = tables.Device()


class Devices:
    def __init__(self, classes: Sequence[tables.Device], records_per_round: Floats, streams: Streams) -> None:
        """`records_per_round` is each client's expected number. The number drawn is secret, and must not show."""
        self._classes, self._records, self._streams = [*classes, _PLAIN], records_per_round, streams
        self._named = {name: number for number, each in enumerate(classes) for name in each.actors or ()}
        clients = len(records_per_round)
        named = [index_of(name) for name in self._named if role_of(name) == "client"]
        free = streams.generator("devices").permutation(np.setdiff1d(np.arange(clients), named))
        ends = np.rint(np.cumsum([each.share or 0 for each in classes]) * clients)
        self._of_clients = np.full(clients, len(classes), np.int16)
        self._of_clients[free] = np.searchsorted(ends, np.arange(len(free)), side="right")

    def class_of(self, party: str) -> int:
        """One past the last for a party that no table covers."""
        if (number := self._named.get(party)) is not None:
            return number
        return self._of_clients.item(index_of(party)) if role_of(party) == "client" else len(self._classes) - 1

    def of(self, party: str) -> tables.Device:
        return self._classes[self.class_of(party)]

    def compute_time(self, party: str) -> int:
        is_client = role_of(party) == "client"
        return microseconds(self.of(party).ms_per_record * self._records.item(index_of(party))) if is_client else 0

    def is_away(self, party: str, round: int) -> bool:
        availability = self.of(party).availability
        return availability < 1 and self._streams.chances(f"dropout/away/{party}/{round}")[0] >= availability
