"""Events are what actors show to observers. No event is in a message, so no other party sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Floats, Ints, Words
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.optimizer import OptimizerState
from ddpsa_actors.sharing.schemes import Payload, Shares


@dataclass
class Prepared:
    """This is the work of a batch of clients at each stage, with one row per client.

    `exact` and `noisy` are [clients, length], and `shares` and `attachments` are indexed [server][client].
    """

    batch: Batch
    clipped: Clipped
    exact: Floats
    noisy: Floats
    integer_noisy: Ints | None = None
    integer_noise: Ints | None = None
    """If noise is added to whole quantisation units, these two have them. The first is then what is shared."""
    releases: tuple["Prepared", ...] = ()
    """If `noisy` is worked out from other noisy sums, such as those of record-level local steps, this has them."""
    shares: Shares = field(default_factory=list)
    attachments: Shares = field(default_factory=list)
    """What a defence sends beside each share."""

    def only(self, row: int) -> "Prepared":
        """Returns a copy of one client's part."""
        if len(self.batch.clients) == 1:
            return self
        rows = slice(row, row + 1)
        arrays = self.exact, self.noisy, self.integer_noisy, self.integer_noise
        copies: list[Any] = [None if each is None else each[rows].copy() for each in arrays]
        own = Prepared(self.batch._replace(clients=self.batch.clients[rows]), self.clipped.only(row), *copies)
        own.releases = tuple(each.only(row) for each in self.releases)
        own.shares, own.attachments = (
            [_apart(each[rows]) for each in sent] for sent in (self.shares, self.attachments)
        )
        return own


class Update:
    """An update is one client's work for one round, as observers and the client's `upload` get it.

    It was computed in a batch, and leads to its own row of that alone.
    """

    __slots__ = ("_cut", "_own", "_plain", "_row", "attachments", "losses", "round", "shares")
    round: int
    losses: tuple[float, float, int]
    """The sum of its records' losses, their number, and the number that were not finite."""
    shares: Sequence[Payload]
    """One share for each server, or none without sharing."""
    attachments: Sequence[Any]
    """What a defence sends beside each share."""

    def __init__(
        self,
        round: int,
        losses: tuple[float, float, int],
        shares: Sequence[Payload],
        attachments: Sequence[Any],
        plain: Floats | None,
        cut: Callable[[int], Prepared],
        row: int,
    ) -> None:
        """Most clients only send their shares or their `plain` update, so the rest is `cut` out on demand."""
        self.round, self.losses, self.shares, self.attachments = round, losses, shares, attachments
        self._plain, self._cut, self._row = plain, cut, row
        self._own: Prepared | None = None

    @property
    def prepared(self) -> Prepared:
        """Returns every stage of this update, as a batch of one client."""
        if self._own is None:
            self._own = self._cut(self._row)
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
    def vector(self) -> Any:
        """Returns the [length] noisy update as your own protocol is to sum it, in the numbers that it computes in."""
        return self.shares[0] if self.shares else self.noisy

    @property
    def noise(self) -> Floats:
        """Returns the [length] noise that the client added."""
        return self.noisy - self.exact

    @property
    def integer_noise(self) -> Ints | None:
        """Returns the [length] noise in quantisation units if it is integer noise, else None.

        `noise` then holds the rounding too.
        """
        drawn = self.prepared.integer_noise
        return None if drawn is None else drawn[0]

    @property
    def releases(self) -> list["Update"]:
        """Returns each noisy sum that went into it, which is itself, or one for each record-level local step."""
        return [_sole_update_in(each) for each in self.prepared.releases] or [self]

    def __reduce__(self) -> tuple[Any, ...]:
        return _sole_update_in, (self.prepared,)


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


class Term(NamedTuple):
    """A term says which of a client's updates is in a buffered sum, and how much it counts."""

    round: int
    """The round in which the client was invited, which its update and its messages bear."""
    staleness: int
    weight: float


@dataclass(frozen=True)
class Outcome:
    """An outcome says how a round ended, and holds the parameter server's state after it.

    `weights` is [parameters], and `total` and `released` are [length], or None if the round aborted.
    """

    round: int
    cohort: tuple[str, ...]
    weights: Floats
    weights_version: int
    """How many steps the model has taken."""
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
    terms: dict[str, Term] | None = None
    """In buffered rounds, the updates whose sum was asked for, by client. `cohort` is then whom the round invited."""


def updates_in(prepared: Prepared) -> list[Update]:
    """Returns one update for each client of the batch."""
    clipped, round, count = prepared.clipped, prepared.batch.round, len(prepared.batch.clients)
    totals = clipped.loss_sums, clipped.loss_counts, clipped.non_finite.astype(int)
    losses = zip(*(each.tolist() for each in totals), strict=True)
    shares, attachments = (
        zip(*map(_apart, each), strict=True) if len(each) else [()] * count
        for each in (prepared.shares, prepared.attachments)
    )
    plain = [None] * count if len(prepared.shares) else _apart(list(prepared.noisy))
    cuts = [lambda row: prepared.only(row)] * count  # No attribute leads into a closure.
    return list(map(Update, [round] * count, losses, shares, attachments, plain, cuts, range(count)))


def _sole_update_in(prepared: Prepared) -> Update:
    return updates_in(prepared)[0]


def _apart(rows: Sequence[Any]) -> Sequence[Any]:
    """A view of a larger array would lead to its other rows, which hold other parties' secrets."""
    if len(rows) == 1 and getattr(getattr(rows[0], "base", None), "size", 0) <= len(rows[0]):
        return rows  # A large model has batches of one, and a copy would be costly.
    return [row if row.base is None else row.copy() for row in rows] if isinstance(rows[0], np.ndarray) else rows
