"""Finds what each message of a user's protocol is made of, without knowing the protocol.

Its parties play the same rounds again, and each message arrives just when it did. But each update and each mask is now
a unit vector of its own. A linear message then shows its coefficients. They count only if they also give the real
message from the real updates and masks, and if all else in the message is the same in both runs.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, is_dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.errors import RunError
from ddpsa_actors.federation.events import Outcome, Prepared, Update
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.query import Query
from ddpsa_actors.federation.records import SurveyedRecords
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.batches import Batch, Clipped
from ddpsa_actors.learning.data.records import require_memory
from ddpsa_actors.privacy.clipping import Clipper
from ddpsa_actors.runtime.messages import Envelope, Message, Outboxes
from ddpsa_actors.runtime.network import Faults, Network
from ddpsa_actors.runtime.observer import Hooks, Observer
from ddpsa_actors.runtime.streams import Party
from ddpsa_actors.runtime.threads import run_blocking
from ddpsa_actors.scenario import tables
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name
from ddpsa_actors.sharing.encoding import FixedPoint
from ddpsa_actors.sharing.rings import WordRing, weighted_sum
from ddpsa_actors.sharing.schemes import Additive, Payload
from ddpsa_actors.simulation.federation import Federation

_SHORTEST, _SEED_WORDS, _UPDATES_TRACED = 67, 4, 600
_LARGEST_DENOMINATOR = 10**6
_OF_A_MODEL = {each.name for each in fields(GlobalModel)}


class Unknown(NamedTuple):
    """This is a client's update in a round, or a mask. Its owner knows it."""

    owner: str
    round: int
    mask: Any = None
    """What selects the mask: its seed, or its place in a stream."""


Row = dict[Unknown, int | Fraction]
"""It has the coefficients of one vector. Whole numbers are those of the ring, nearest to zero."""


class Recording(Observer):
    """This keeps what a trace is checked against."""

    def __init__(self) -> None:
        self.sends: list[Envelope] = []
        self.deliveries: list[Envelope] = []
        self.updates: dict[Unknown, tuple[Floats, Any]] = {}
        """Each is kept as floats, and as the protocol's vector."""
        self.outcomes: dict[int, Outcome] = {}

    def sent(self, envelope: Envelope) -> None:
        self.sends.append(envelope)

    def delivered(self, envelope: Envelope) -> None:
        self.deliveries.append(envelope)

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Update):
            self.updates[Unknown(actor, event.round)] = event.noisy.copy(), event.vector.copy()
        elif isinstance(event, Outcome):
            self.outcomes[event.round] = event


@dataclass
class Trace:
    setup: Setup
    real: Recording
    rows: dict[tuple[str, int], list[Row]] = field(default_factory=dict)
    """The vectors in each message that is linear, by its recipient and its identity."""
    totals: dict[int, Row] = field(default_factory=dict)
    """Each round's sum, if that is linear."""


def traceable_rounds(cohort: float) -> int:
    """Returns how many rounds can be traced in about a second. The time grows with the square of the updates."""
    return max(3, int(_UPDATES_TRACED / cohort))


def trace_of(setup: Setup, cast: Cast, real: Recording) -> Trace:
    """The unit vectors must be as long as there are unknowns, so a first try may only count those."""
    length = max(_SHORTEST, 4 * len(real.updates)) | 1
    while True:
        what = f"Tracing {length:,} updates and masks through {len(real.outcomes)} rounds (probe.rounds)"
        require_memory(
            what, 24 * length * len(real.sends) / max(1, len(real.outcomes)), setup.scenario.training.memory_gb
        )
        tracer = _Tracer(Trace(setup, real), length + 2 * (length == setup.plan.length))
        with suppress(RunError):  # What was not traced by then stays unread.
            run_blocking(_Replay(tracer, cast).run)
        if len(tracer.places) <= tracer.length:
            return tracer.trace
        length = len(tracer.places) | 1


def rehearsal(setup: Setup, cast: Cast, rounds: int) -> Trace:
    """Returns the trace of the first rounds on made-up updates."""
    generator, real = np.random.default_rng(0), Recording()
    short = _resized(setup, 5, lambda client, round: generator.integers(-99, 99, 5).astype(float))
    federation = CutShort(short, _no_records(short), cast, [real])
    federation.last_round = min(setup.schedule.last, setup.schedule.first + rounds - 1)
    run_blocking(federation.run)
    return trace_of(short, cast, real)


class CutShort(Federation):
    last_round: int

    @property
    def is_finished(self) -> bool:
        return self.round >= self.last_round


class _Tracer(Observer):
    """This stands for the streams in the second run. It hands out the unit vectors, and reads them off the messages."""

    def __init__(self, trace: Trace, length: int) -> None:
        self.trace, self.length, self._real, self._scheme = trace, length, trace.setup.streams, trace.setup.scheme
        self.places: dict[Unknown, int] = {}
        self._unknowns: list[Unknown] = []
        self._seeds: dict[bytes, Unknown] = {}
        self._masks: dict[Unknown, Words] = {}
        self._role = ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def unit(self, unknown: Unknown) -> Words:
        if unknown not in self.places:
            self.places[unknown] = len(self._unknowns)
            self._unknowns.append(unknown)
        vector = np.zeros(self.length, np.uint64)
        vector[self.places[unknown] % self.length] = 1
        return vector

    def drawn_by(self, party: Party) -> "_Tracer":
        self._role = party.role
        return self

    def words(self, purpose: str, actors: Sequence[int], nonce: int, count: int, skip: int = 0) -> Words:
        owners = [PARAMETER_SERVER if self._role == PARAMETER_SERVER else f"{self._role}-{each}" for each in actors]
        if not count or count % self.length or skip % self.length:
            words = self._real.words(purpose, actors, nonce, count, skip)
            if count == _SEED_WORDS:
                self._seeds |= {
                    each.tobytes(): Unknown(owner, nonce, each.tobytes())
                    for owner, each in zip(owners, words, strict=True)
                }
            return words
        blocks = range(skip // self.length, (skip + count) // self.length)
        masks = [
            Unknown(owner, nonce, (purpose, actor, block))
            for owner, actor in zip(owners, actors, strict=True)
            for block in blocks
        ]
        return np.array(list(map(self.unit, masks))).reshape(len(actors), count)

    def expanded(self, seed: bytes) -> Words:
        """Anyone might work out a seed that no party drew. So it gives no mask, and what holds it is unread."""
        return self.unit(self._seeds[seed]) if seed in self._seeds else np.zeros(self.length, np.uint64)

    def measured(self, actor: str, event: object) -> None:
        if not isinstance(event, Outcome) or event.total is None:
            return
        if (real := self.trace.real.outcomes.get(event.round)) and real.total is not None:
            with suppress(_Unread):
                self.trace.totals[real.round] = self._row(real.total, event.total)

    def read(self, recipient: str, real: Message, traced: Message) -> None:
        with suppress(_Unread):
            self.trace.rows[recipient, id(real)] = list(self._rows(real, traced))

    def _rows(self, real: Any, traced: Any) -> Iterator[Row]:
        if type(real) is not type(traced):
            raise _Unread
        if hasattr(real, "detach"):
            real, traced = real.numpy(force=True), traced.numpy(force=True)
        length = self.trace.setup.plan.length
        if isinstance(real, np.ndarray) and real.size and real.size * self.length == traced.size * length:
            if real.size % length:
                raise _Unread
            yield from map(self._row, real.reshape(-1, length), traced.reshape(-1, self.length))
        elif (parts := _parts_of(real)) is not None:
            if len(parts) != len(others := _parts_of(traced) or []):
                raise _Unread
            for pair in zip(parts, others, strict=True):
                yield from self._rows(*pair)
        elif not (isinstance(real, _PLAIN) and np.array_equal(np.asarray(real), traced)):
            raise _Unread
        elif isinstance(real, bytes | np.ndarray):
            content = real if isinstance(real, bytes) else real.tobytes()
            seeds = [
                self._seeds.get(content[at : at + 8 * _SEED_WORDS]) for at in range(0, len(content), 8 * _SEED_WORDS)
            ]
            if self._seeds and not all(seeds) and (isinstance(real, bytes) or real.dtype.kind == "u"):
                raise _Unread  # It may be a seed under another's cover.
            yield from (Row({each: 1}) for each in seeds if each)

    def _row(self, real: Any, traced: Any) -> Row:
        places, scheme = np.flatnonzero(traced), self._scheme
        if len(self._unknowns) > self.length or (len(places) and places[-1] >= len(self._unknowns)):
            raise _Unread
        unknowns = [self._unknowns[place] for place in places.tolist()]
        if any(each.mask is None and each not in self.trace.real.updates for each in unknowns):
            raise _Unread
        if real.dtype.kind == "f":
            return self._row_of_floats(real, unknowns, traced[places])
        if scheme is None or real.dtype != np.uint64 or traced.dtype != np.uint64:
            raise _Unread
        weights = scheme.ring.to_signed(traced[places]).tolist()
        total = weighted_sum(scheme.ring, weights, list(map(self._value, unknowns))) if unknowns else 0
        if not (total == real).all():
            raise _Unread
        return dict(zip(unknowns, weights, strict=True))

    def _row_of_floats(self, real: Floats, unknowns: list[Unknown], weights: Floats) -> Row:
        if any(each.mask is not None for each in unknowns) or not np.isfinite(weights).all():
            raise _Unread
        terms = weights[:, None] * np.reshape([self.trace.real.updates[each][0] for each in unknowns], (-1, len(real)))
        step = self.trace.setup.encoding.step * np.sqrt(len(real)) if self._scheme else 0
        tolerance = 1e-6 * np.abs(terms).sum(axis=0) + step * np.abs(weights).sum()
        if not (np.abs(terms.sum(axis=0) - real) <= tolerance).all():
            raise _Unread
        fractions = (
            Fraction(each).limit_denominator(_LARGEST_DENOMINATOR) or Fraction(each) for each in weights.tolist()
        )
        return dict(zip(unknowns, fractions, strict=True))

    def _value(self, unknown: Unknown) -> Words:
        if unknown.mask is None:
            return self.trace.real.updates[unknown][1]
        if unknown not in self._masks:
            protocol, place = self.trace.setup.protocol, unknown.mask
            if isinstance(place, tuple) and self._scheme:
                words = self._real.words(
                    place[0], [place[1]], unknown.round, protocol.length, place[2] * protocol.length
                )
                self._masks[unknown] = self._scheme.ring.reduce(words[0])
            else:
                self._masks[unknown] = protocol.expand(place)
        return self._masks[unknown]


class _Unread(Exception):
    """The content is not linear in the updates and the masks."""


_PLAIN = np.ndarray, np.generic, str, bytes, int, float, type(None)


def _parts_of(value: Any) -> list[Any] | None:
    """Returns None for what is no container. A model is public, whatever the updates were."""
    if is_dataclass(value) and not isinstance(value, type):
        skipped = _OF_A_MODEL if isinstance(value, GlobalModel) else ()
        return [getattr(value, each.name) for each in fields(value) if each.name not in skipped]
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, Mapping):
        return list(value.items())
    return list(value) if isinstance(value, list | tuple) else None


def has_model(value: Any) -> bool:
    return isinstance(value, GlobalModel) or any(map(has_model, _parts_of(value) or ()))


@dataclass(frozen=True)
class _TracedSeeds(Additive):
    tracer: Any = field(compare=False)

    def expand(self, payload: Payload) -> Words:
        return self.tracer.expanded(payload) if isinstance(payload, bytes) else payload


class _Replay(CutShort):
    def __init__(self, tracer: _Tracer, cast: Cast) -> None:
        def unit_of(client: int, round: int) -> Floats:
            return tracer.unit(Unknown(client_name(client), round)).astype(float)

        self._tracer, real = tracer, tracer.trace.setup
        scheme = real.scheme and _TracedSeeds(real.scheme.ring, 1, 1, tracer.length, tracer)
        setup = _resized(real, tracer.length, unit_of, scheme)._replace(streams=tracer)
        self.last_round = max(tracer.trace.real.outcomes, default=setup.schedule.first - 1)
        super().__init__(setup, _no_records(real), cast, [tracer])

    def _network(self, hooks: Hooks) -> Network:
        return _Scripted(self._tracer, hooks)


class _Scripted(Network):
    """This network delivers each message when, and as often as, the real one delivered its counterpart."""

    def __init__(self, tracer: _Tracer, hooks: Hooks) -> None:
        streams, real = tracer.trace.setup.streams, tracer.trace.real
        super().__init__(tables.Network(), Faults((), tables.Network(), 1, streams), streams, hooks)
        self._tracer, self._turns = tracer, dict[int, int]()
        self._waiting: dict[object, dict[int, Message]] = defaultdict(dict)
        self._arrivals: dict[object, list[tuple[int, int]]] = defaultdict(list)
        for sender, recipient, message, _, _ in real.sends:
            self._waiting[sender, recipient, type(message), message.round][id(message)] = message
        for turn, (sender, recipient, message, _, time) in enumerate(real.deliveries):
            self._arrivals[sender, recipient, id(message)].append((turn, time))

    def send_all(self, outboxes: Outboxes) -> None:
        for sender, recipient, message in ((sender, *each) for sender, outbox in outboxes for each in outbox):
            if waiting := self._waiting[sender, recipient, type(message), message.round]:
                real = waiting.pop(next(iter(waiting)))
                self._tracer.read(recipient, real, message)
                for turn, time in self._arrivals[sender, recipient, id(real)]:
                    self.clock.schedule([envelope := Envelope(sender, recipient, message, self.clock.now, time)])
                    self._turns[id(envelope)] = turn

    def _arriving(self, due: list[Envelope]) -> list[Envelope]:
        return sorted(due, key=lambda each: self._turns.pop(id(each)))


@dataclass(frozen=True)
class _MadeUp(Query):
    """Each client's update is given, and nothing is done with the sum."""

    name: str
    update_of: Callable[[int, int], Floats]

    def noisy_update(self, stages: Any, batch: Batch) -> Prepared:
        noisy = np.array([self.update_of(client, batch.round) for client in batch.clients])
        # A message that shows anything from before the noise must differ between the runs, and so stay unread.
        exact = np.random.default_rng([*noisy.shape, batch.clients[0], batch.round % 2**32]).normal(size=noisy.shape)
        size = np.abs(exact).sum(keepdims=True)
        clipped = Clipped(exact, size, size, np.ones(1, np.int64), size[0], np.ones(1), np.zeros(1))
        return Prepared(batch, clipped, exact, noisy)

    def clipped(self, steps: Any, batch: Batch) -> Clipped:
        return self.noisy_update(None, batch).clipped

    def use(self, parameter_server: Any, released: Floats) -> None:
        """Leaves the parameter server as it is."""

    def batches(self, learner: Any, cohort: Batch, clipper: Clipper) -> Sequence[Batch]:
        return ()


def _resized(setup: Setup, length: int, update_of: Callable[[int, int], Floats], scheme: Any = None) -> Setup:
    """Returns the setup for given updates of that length, which are encoded as the whole numbers that they are."""
    scheme, plan = scheme or (setup.scheme and Additive(setup.scheme.ring, 1, 1, length)), copy.copy(setup.plan)
    plan.length, plan.compression, plan.has_central_noise = length, None, False
    return setup._replace(
        query=_MadeUp(setup.query.name, update_of),
        protocol=setup.protocol.for_sums_of(length, scheme),
        plan=plan,
        scheme=scheme,
        encoding=FixedPoint(scheme.ring if scheme else WordRing(), 0, 1),
    )


def _no_records(setup: Setup) -> SurveyedRecords:
    return SurveyedRecords(None, setup.streams)  # type: ignore[arg-type]
