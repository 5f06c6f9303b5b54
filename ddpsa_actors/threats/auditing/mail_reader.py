"""Reads a round's mail for the first client's update, on the protocol's routes and off them."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.learning.data.source_records import Array
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.messages import Envelope
from ddpsa_actors.scenario.names import client_name, index_of, role_of

Estimates = dict[str, Floats]
"""By the channel through which it came."""
TARGET = client_name(0)
_MOST_CHANNELS = 40


class MailReader:
    def __init__(self, setup: Setup) -> None:
        self._setup, self.checks = setup, setup.message_checks()
        self.encoding = setup.encoding
        """That of the round which was read last."""

    def read(self, mail: list[Envelope], bounds: Floats | None) -> tuple[Estimates, Estimates]:
        """The readings of a single update, and those of a sum."""
        self.encoding = self._setup.encoding.at(bounds)
        shares, sums, rest = self._setup.protocol.sorted_mail(mail, TARGET, self.checks)
        strays: dict[tuple[str, str], Array] = {}
        for sender, _, message, _, _ in (each for each in rest if each[0] == TARGET or role_of(each[0]) != "client"):
            for array in islice(_arrays_in(message), _MOST_CHANNELS - len(strays)):
                strays[sender, f"{type(message).__name__} {len(strays)} from {sender}"] = array
        single = {"shares": self._opened(shares)} if shares else {}
        for (sender, channel), array in strays.items():
            single |= self._in_stray(array, sender, shares, channel)
        return single, {"sums": self._opened(sums)} if sums else {}

    def _in_stray(self, array: Array, sender: str, shares: dict[int, Words], channel: str) -> Estimates:
        """An array outside the protocol's routes may be an update, its encoding, or a share that the observer lacks."""
        plan, scheme = self._setup.plan, self._setup.scheme
        if scheme and scheme.is_vector(array):
            missing = next((server for server in range(scheme.servers) if server not in shares), 0)
            opened = self._opened(shares | {index_of(sender) if role_of(sender) == "server" else missing: array})
            return {channel: self.encoding.decode(array), f"{channel}, opened": opened}
        if array.shape in ((plan.length,), (plan.parameters,)) and array.dtype.kind in "fiu":
            return {channel: np.concatenate([array, np.zeros(plan.length - len(array))])}
        return {}

    def _opened(self, shares: dict[int, Words]) -> Floats:
        scheme = self._setup.scheme
        assert scheme is not None
        opened = scheme.reconstruct(shares) if len(shares) >= scheme.threshold else scheme.open_partly(shares)
        return self.encoding.decode(opened)


def _arrays_in(value: Any) -> Iterator[Array]:
    if isinstance(value, np.ndarray):
        yield from value if value.ndim == 2 else [value]
    elif isinstance(value, Tensor):
        yield from _arrays_in(value.numpy(force=True))
    elif is_dataclass(value):
        yield from _arrays_in([getattr(value, each.name) for each in fields(value)])
    elif isinstance(value, dict | list | tuple):
        items = list(value.values() if isinstance(value, dict) else value)
        if items and isinstance(items[0], float):
            yield np.array(items)
        for item in items:
            yield from _arrays_in(item)
