"""Events are what actors show to observers. No event is in a message, so no other party sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.learning.clipped_sums import Batch, Clipped
from ddpsa_actors.learning.optimizer import OptimizerState
from ddpsa_actors.sharing.schemes import Payload, Shares


@dataclass(frozen=True)
class Prepared:
    """This is the work of a batch of clients at each stage, with one row per client.

    `exact` and `noisy` are [clients, length], and `shares` is indexed [server][client].
    """

    batch: Batch
    clipped: Clipped
    exact: Floats
    noisy: Floats
    shares: Shares
    steps: tuple["Prepared", ...] = ()
    """If `noisy` is worked out from other noisy sums, such as those of record-level local steps, this has them."""
    noise_in_steps: Ints | None = None
    noisy_in_steps: Ints | None = None
    """If noise is added to whole numbers, these two have them, in quantisation units and not in local steps.

    The second, and not `noisy`, is then what is shared.
    """
    tags: Shares | None = None

    def with_shares(self, shares: Shares) -> "Prepared":
        changed = object.__new__(Prepared)  # `replace` would be a fiftieth of a small round.
        vars(changed).update(vars(self), shares=shares)
        return changed


class Update:
    """An update is one client's work for one round, as observers and the client's `upload` get it.

    It was computed in a batch, and leads to its own row of that alone.
    """

    __slots__ = ("_cut", "_own", "_plain", "_shares", "losses", "round", "tags")
    row = 0
    """Its row in `prepared`."""
    round: int
    losses: tuple[float, float, int]
    """The sum of its records' losses, their number, and the number that were not finite."""
    tags: Sequence[Any] | None
    """Its shares of them, if sums are verified by tags."""
    _shares: Sequence[Payload]
    _plain: Floats | None
    _cut: Callable[[], Prepared]
    """Most clients only send, and cutting out the rest would cost more than their round."""
    _own: Prepared | None

    def __init__(self, prepared: Prepared, row: int) -> None:
        _fill([self], _only(prepared, row))

    @property
    def prepared(self) -> Prepared:
        """Returns every stage of this update, as a batch of one client."""
        if self._own is None:
            self._own = self._cut()
            if self._plain is not None:
                self._own.noisy[0] = self._plain
        return self._own

    @property
    def bounds(self) -> Floats:
        """Returns the [groups] bounds at which the client clipped."""
        return self.prepared.clipped.bounds[0]

    @property
    def norms(self) -> Floats:
        """Returns the [groups, units] norms before clipping."""
        return self.prepared.clipped.norms

    @property
    def exact(self) -> Floats:
        """Returns the [length] clipped sum, with any votes, before noise."""
        return self.prepared.exact[0].astype(np.float64, copy=False)

    @property
    def noisy(self) -> Floats:
        """Returns the [length] update with the client's own noise, which is what it encodes or sends."""
        return self.prepared.noisy[0] if self._own or self._plain is None else self._plain

    @property
    def noise(self) -> Floats:
        """Returns the [length] noise that the client added."""
        return self.noisy - self.exact

    @property
    def noise_in_steps(self) -> Ints | None:
        """Returns the [length] noise in quantisation units if it is integer noise, else None.

        `noise` then holds the rounding too.
        """
        drawn = self.prepared.noise_in_steps
        return None if drawn is None else drawn[0]

    @property
    def shares(self) -> list[Payload]:
        """Returns one share for each server, or none without sharing."""
        return [of_server[0] for of_server in self._own.shares] if self._own else list(self._shares)

    @property
    def releases(self) -> list["Update"]:
        """Returns each noisy sum that went into it, which is itself, or one for each record-level local step."""
        return [Update(step, 0) for step in self.prepared.steps] or [self]

    # It was released as the named tuple (prepared, row).

    def __getitem__(self, position: int) -> Any:
        return (self.prepared, self.row)[position]

    def __reduce__(self) -> tuple[Any, ...]:
        return Update, (self.prepared, self.row)

    def _replace(self, prepared: Prepared | None = None, row: int = 0) -> "Update":
        return Update(prepared or self.prepared, row)


@dataclass(frozen=True)
class ServerNoise:
    """A server has added this noise share to its sum. Both arrays are [length]."""

    round: int
    noise: Floats
    """The noise share, in quantisation units on a lattice, and otherwise in the model's units."""
    encoded: Words


@dataclass(frozen=True)
class Secrets:
    """A party has drawn secrets for the round, in its protocol's form. A coalition that holds the party has them."""

    round: int
    content: Any


@dataclass(frozen=True)
class Caught:
    """A defence found something wrong."""

    round: int
    defence: str
    accused: tuple[str, ...] = ()


@dataclass(frozen=True)
class SatOut:
    """Cheats have led the model to where an honest client's update does not fit the ring."""

    round: int


@dataclass(frozen=True)
class Outcome:
    """An outcome says how a round ended, and holds the parameter server's state after it.

    `weights` is [parameters], and `total` and `released` are [length], or None if the round aborted.
    """

    round: int
    cohort: tuple[str, ...]
    weights: Floats
    bounds: Floats | None
    optimizer: OptimizerState
    included: tuple[str, ...] = ()
    left_out: dict[str, str] = field(default_factory=dict)
    """Why each missing client is missing."""
    abort_reason: str | None = None
    total: Floats | None = None
    """The decoded sum of the included clients' noisy updates, with any noise from the servers."""
    released: Floats | None = None
    """That sum with central noise, if there is any."""


def updates_in(prepared: Prepared) -> dict[int, Update]:
    """Returns the batch's updates by client."""
    clients = prepared.batch.clients
    updates = list(map(Update.__new__, [Update] * len(clients)))
    _fill(updates, prepared.with_shares(list(map(_apart, prepared.shares))))
    return dict(zip(clients, updates, strict=True))


def _fill(updates: list[Update], prepared: Prepared) -> None:
    """Fills them column by column, which is several times as fast as one update after another."""
    clipped, round, nothing = prepared.clipped, prepared.batch.round, [None] * len(updates)
    losses = zip(
        clipped.loss_sums.tolist(), clipped.loss_counts.tolist(), clipped.non_finite.astype(int).tolist(), strict=True
    )
    shares: Any = zip(*prepared.shares, strict=True) if prepared.shares else [()] * len(updates)
    plain = nothing if prepared.shares else _apart(list(prepared.noisy))
    tags: Any = zip(*map(_apart, prepared.tags), strict=True) if prepared.tags else nothing
    for row, (update, own_losses, own_shares, own_plain, own_tags) in enumerate(
        zip(updates, losses, shares, plain, tags, strict=True)
    ):
        update.round, update.losses, update.tags = round, own_losses, own_tags
        update._shares, update._plain, update._own = own_shares, own_plain, None
        update._cut = lambda row=row: _only(prepared, row)  # type: ignore[misc]


def _apart(rows: Sequence[Any]) -> Sequence[Any]:
    """A view of a larger array would lead to its other rows, which hold other parties' secrets."""
    if len(rows) == 1 and getattr(getattr(rows[0], "base", None), "size", 0) <= len(rows[0]):
        return rows  # A large model has batches of one, and a copy would be costly.
    return [row.copy() if isinstance(row, np.ndarray) else row for row in rows]


def _only(prepared: Prepared, row: int) -> Prepared:
    batch, rows = prepared.batch, slice(row, row + 1)
    if len(batch.clients) == 1:
        return prepared
    return Prepared(
        Batch(batch.clients[rows], batch.round, batch.weights, batch.bounds),
        prepared.clipped.only(row),
        prepared.exact[rows].copy(),
        prepared.noisy[rows].copy(),
        [of_server[rows] for of_server in prepared.shares],
        tuple(_only(each, row) for each in prepared.steps),
        noise_in_steps=None if prepared.noise_in_steps is None else prepared.noise_in_steps[rows].copy(),
        tags=prepared.tags and [_apart(of_server[rows]) for of_server in prepared.tags],
    )
