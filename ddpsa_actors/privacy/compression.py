"""Compression: the stage that shortens an update before its noise, so that only what is sent is noised.

    unit = "client":  compress -> clip -> noise     any compressor, since clipping bounds whatever it returns
    unit = "record":  clip -> compress -> noise     only one that makes no norm larger

The parameter server expands the sum after all noise, which is post-processing.
"""

import copy
import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from types import MappingProxyType, ModuleType
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats, Ints
from ddpsa_actors.errors import InputError, RunError, describe
from ddpsa_actors.privacy.clipping import Group
from ddpsa_actors.runtime.streams import RandomSource

CompressorState = dict[str, Any]
_CLASSES = threading.RLock()
_SHAREABLE = ModuleType, MappingProxyType


class Compressor:
    """A compressor shortens each client's update, and expands their sum. Derive from it, and pass it as `compressor=`.

    Define `compress` and `expand`, and `length` unless `compression.keep` gives it. Arrays are flat NumPy floats. Each
    party has a copy of the object and of its class's data, and a `state`, a dict of arrays that starts empty and that
    checkpoints keep. Passing data between parties through globals or closures voids the guarantee.
    """

    keep: float = 1.0
    """The scenario's compression.keep."""
    options: Mapping[str, Any] = MappingProxyType({})
    """The scenario's compression.options."""
    parameters: int
    """The number of values in an update before it is compressed."""
    _generators: Callable[[int, bool], np.random.Generator]
    _of_classes: Mapping[type, dict[str, Any]] = MappingProxyType({})
    """The party's own copy of the data that the user's classes hold."""

    def length(self, parameters: int) -> int:
        """Takes the number of trainable parameters, and returns the number of values that a client sends."""
        return math.ceil(Fraction(str(self.keep)) * parameters)  # In floating point, 0.07 * 100 is above 7.

    def compress(self, update: Floats, round: int, state: CompressorState) -> Floats:
        """Takes one client's [parameters] update and that client's state, and returns the [length] values to send."""
        raise NotImplementedError

    def expand(self, total: Floats, round: int, state: CompressorState) -> Floats:
        """Takes the noisy [length] sum of the clients' values and the server's state, and returns [parameters]."""
        raise NotImplementedError

    def public(self, round: int) -> np.random.Generator:
        """Returns a new generator whose draws are the same for all parties in that round."""
        return self._generators(round, True)

    def private(self, round: int) -> np.random.Generator:
        """Returns a new generator whose draws for that round are this party's alone, as for stochastic rounding."""
        return self._generators(round, False)


class LinearCompressor(Compressor):
    """A built-in compressor is a public linear map that is drawn afresh each round, and its `expand` is unbiased."""

    groups: Sequence[tuple[Group, Group]]
    """Each clipping group of the model, with the part of a message that stands for it."""
    _drawn: tuple[int, tuple[Ints, Floats]] | None = None

    def draw(self, generator: np.random.Generator) -> tuple[Ints, Floats]:
        """Returns the positions and the factors that define one round's map."""
        raise NotImplementedError

    def map_of(self, round: int) -> tuple[Ints, Floats]:
        if self._drawn is None or self._drawn[0] != round:
            self._drawn = round, self.draw(self.public(round))
        return self._drawn[1]


class RandomK(LinearCompressor):
    """All clients keep the same coordinates of each clipping group. Leaving values out makes no norm larger."""

    def draw(self, generator: np.random.Generator) -> tuple[Ints, Floats]:
        kept = [
            whole.span.start + generator.choice(whole.size, part.size, replace=False) for whole, part in self.groups
        ]
        rescaling = [np.full(part.size, whole.size / part.size) for whole, part in self.groups]
        return np.concatenate(kept), np.concatenate(rescaling)

    def compress(self, update: Floats, round: int, state: CompressorState) -> Floats:
        return update[self.map_of(round)[0]]

    def expand(self, total: Floats, round: int, state: CompressorState) -> Floats:
        (kept, rescaling), whole = self.map_of(round), np.zeros(self.parameters)
        whole[kept] = rescaling * total
        return whole


class CountSketch(LinearCompressor):
    """Each coordinate is added to a random bucket with a random sign. Collisions can make the L2 norm larger."""

    def draw(self, generator: np.random.Generator) -> tuple[Ints, Floats]:
        buckets = [generator.integers(part.span.start, part.span.stop, whole.size) for whole, part in self.groups]
        return np.concatenate(buckets), generator.integers(0, 2, self.parameters) * 2.0 - 1

    def compress(self, update: Floats, round: int, state: CompressorState) -> Floats:
        buckets, signs = self.map_of(round)
        return np.bincount(buckets, signs * update, minlength=self.groups[-1][1].span.stop).astype(float, copy=False)

    def expand(self, total: Floats, round: int, state: CompressorState) -> Floats:
        buckets, signs = self.map_of(round)
        return signs * total[buckets]


@dataclass(frozen=True)
class Compression:
    """This is the stage as the plan holds it. It is public, and every party makes its own compressor from it."""

    name: str
    prototype: Compressor
    model_groups: tuple[Group, ...]
    groups: tuple[Group, ...]
    """The groups of a compressed update, one for each of the model's."""
    precedes_clipping: bool

    @classmethod
    def of(cls, name: str, compressor: Compressor, groups: Sequence[Group], precedes_clipping: bool) -> "Compression":
        vars(compressor)["parameters"] = parameters = groups[-1].span.stop
        parts = _apportioned(groups, _length_of(name, compressor, parameters))
        if isinstance(compressor, LinearCompressor):
            compressor.groups = list(zip(groups, parts, strict=True))
        return cls(name, compressor, tuple(groups), parts, precedes_clipping)

    @property
    def parameters(self) -> int:
        return self.model_groups[-1].span.stop

    @property
    def length(self) -> int:
        return self.groups[-1].span.stop

    @property
    def is_built_in(self) -> bool:
        """Says whether the compressor is known to be linear, and to keep no state."""
        return type(self.prototype) in (RandomK, CountSketch)


class PartyCompressor:
    """This is one party's copy of the compressor. It holds the results to the lengths that the plan states."""

    def __init__(self, compression: Compression, streams: RandomSource, purpose: str, index: int = 0) -> None:
        """The party's private draws are those of `purpose` under its `index`."""

        def generator(round: int, is_public: bool) -> np.random.Generator:
            if is_public:
                return streams.generator("compression", round=round)
            return streams.generator(purpose, index, round)

        kinds = [each for each in type(compression.prototype).__mro__[:-1] if each.__module__ != __name__]
        with _CLASSES:
            self.own, of_classes = copy.deepcopy((compression.prototype, {each: _data_of(each) for each in kinds}))
        self._compression = compression
        vars(self.own).update(_generators=generator, _of_classes=of_classes)

    def compress(self, update: Floats, round: int, state: CompressorState) -> Floats:
        return self._called("compress", update, round, state, self._compression.length)

    def expand(self, total: Floats, round: int, state: CompressorState) -> Floats:
        return self._called("expand", total, round, state, self._compression.parameters)

    def _called(self, method: str, values: Floats, round: int, state: CompressorState, length: int) -> Floats:
        """Both arrays are copied, so that the compressor can keep neither another's values nor a hold on its own."""
        name = f"{self._compression.name}.{method}"
        try:
            with np.errstate(all="ignore"), _in_place(self.own._of_classes):
                found = np.array(getattr(self.own, method)(values.astype(np.float64), round, state), np.float64)
        except Exception as error:
            raise RunError(f"{name} failed in round {round}: {describe(error)}") from error
        if found.shape != (length,):
            raise RunError(
                f"{name} returned an array of shape {found.shape} in round {round}, and must return a flat one of "
                f"length {length:,}."
            )
        return found


@contextmanager
def _in_place(own: Mapping[type, dict[str, Any]]) -> Iterator[None]:
    """Inside it the classes hold one party's data. Shared, it would pass one client's update to the next."""
    with _CLASSES:
        shared = {kind: _exchanged(kind, data) for kind, data in own.items()}
        try:
            yield
        finally:
            for kind, data in own.items():
                data.clear()
                data.update(_exchanged(kind, shared[kind]))


def _exchanged(kind: type, data: dict[str, Any]) -> dict[str, Any]:
    before = _data_of(kind)
    for name in before.keys() - data.keys():
        delattr(kind, name)
    for name, value in data.items():
        setattr(kind, name, value)
    return before


def _data_of(kind: type) -> dict[str, Any]:
    held = ((name, each) for name, each in vars(kind).items() if not name.startswith(("__", "_abc_")))
    return {name: each for name, each in held if not (hasattr(type(each), "__get__") or isinstance(each, _SHAREABLE))}


def _length_of(name: str, compressor: Compressor, parameters: int) -> int:
    try:
        length = compressor.length(parameters)
    except Exception as error:
        raise InputError(f"{name}.length failed: {describe(error)}") from error
    if isinstance(length, bool) or not isinstance(length, int | np.integer) or length < 1:
        raise InputError(f"{name}.length must return a whole number of at least 1, not {length!r:.80}.")
    return int(length)


def _apportioned(groups: Sequence[Group], length: int) -> tuple[Group, ...]:
    """Gives each group one value of a message, and the rest in proportion to what else it has."""
    if length < len(groups):
        raise InputError(
            f"The compressed update has {length:,} values, which is too few for {len(groups):,} clipping groups. "
            'Raise compression.keep, or set clipping.per = "model".'
        )
    spare, room = length - len(groups), groups[-1].span.stop - len(groups)
    ends = [number + spare * (each.span.stop - number) // max(1, room) for number, each in enumerate(groups, 1)]
    spans = pairwise([0, *ends[:-1], length])
    return tuple(Group(group.name, slice(*span)) for group, span in zip(groups, spans, strict=True))
