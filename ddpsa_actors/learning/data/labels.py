"""Classes: how arrays number them, a positive class, their weights, and the labels of a held-out set."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ddpsa_actors.arrays import Mask
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.records import Array, SourceRecords, sorted_categories
from ddpsa_actors.learning.data.spelling import Spellings, as_written, number_in

IGNORED_LABEL = -100
"""Torch's cross-entropy passes over it."""
_MAX_CLASS_INDEX = 1_000_000


def numbered(y: Array) -> tuple[list[str], Array]:
    """Returns the classes, and each label's position among them. Fractions are left to a loss that can read them."""
    if y.dtype.kind == "f" and (y != np.round(y)).any():
        return [], y
    if y.dtype.kind in "US" or ((y < 0) & (y != IGNORED_LABEL)).any() or y.max() > _MAX_CLASS_INDEX:
        return sorted_categories(y)
    # Indices are kept as they are, since the user's model may have outputs for absent classes.
    return indices(int(y.max()) + 1), y.astype(np.int64)


def indices(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def relabelled(y: Array, new_labels: Sequence[int] | Array) -> Array:
    return np.where(y < 0, y, np.asarray(new_labels, np.int64)[y.clip(min=0)])


def with_positive(source: SourceRecords, positive: Sequence[object]) -> SourceRecords:
    """Two labels keep their names. Where classes are merged, they are called 0 and 1."""
    is_positive, classes = _are_positive(source.classes, positive), source.classes
    spellings = Spellings(classes)
    for label in map(as_written, positive):
        # A grade that this data lacks is no mistake, but a word probably is.
        if not spellings.matches(label) and (number_in(label) is None or not is_positive.any()):
            hint = did_you_mean(label, classes) or f" It has {classes!r:.200}."
            raise InputError(f"data.positive: the target has no value {label!r}.{hint}")
    if is_positive.all():
        raise InputError("data.positive lists every value of the target, which leaves no class 0.")
    names = [classes[each] for each in np.argsort(is_positive)] if len(classes) == 2 else indices(2)
    return replace(source, y=relabelled(source.y, is_positive), classes=names)


def _are_positive(classes: list[str], positive: Sequence[object]) -> Mask:
    spellings, found = Spellings(classes), np.zeros(len(classes), bool)
    for label in positive:
        found[spellings.matches(as_written(label))] = True
    return found


def labelled_like(own: SourceRecords, classes: list[str], where: str) -> Array:
    """Returns the labels of a held-out set, as positions among the training data's classes."""
    if not (classes and own.classes):
        return own.y
    positions = list(map(Spellings(classes).find, own.classes))
    for label in np.unique(own.y[own.y >= 0]):
        if positions[label] is None:
            raise InputError(
                f"{where} has the label {own.classes[label]!r}, and the training data has only {classes!r:.200}."
            )
    return relabelled(own.y, [position or 0 for position in positions])


def positive_labels(own: SourceRecords, positive: Sequence[object]) -> Array:
    return relabelled(own.y, _are_positive(own.classes, positive))


def weights_by_class(weights: Mapping[str, float], classes: list[str], positive: Sequence[object]) -> list[float]:
    """Under `positive`, a class also goes by 0 or 1, and class 1 by its only value."""
    aliases = {"0": 0, "1": 1} if positive else {}
    aliases |= {as_written(positive[0]): 1} if len(positive) == 1 else {}
    spellings, found = Spellings(classes), [1.0] * len(classes)
    for label, weight in weights.items():
        if (position := next(iter(spellings.matches(label)), aliases.get(label))) is None:
            raise InputError(f"data.class_weights: {label!r} is not one of the classes, {classes!r:.200}.")
        found[position] = weight
    return found


def as_labels(classes: list[str]) -> Array:
    """Returns the classes as the target held them, with whole numbers as numbers."""
    are_whole = all(re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?", name) for name in classes)
    return np.array([int(name.removesuffix(".0")) for name in classes] if are_whole else classes)


def names_for(classes: list[str], count: int) -> list[str]:
    """Returns a name for each of a model's outputs. Any that the labels do not name goes by its index."""
    return classes[:count] + indices(count)[len(classes) :]
