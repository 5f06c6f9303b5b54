"""Classes: their numbers, names and weights, and the quorum of rows on which anything read without noise must rest.

One row more cannot take a count from none to ten, and an input with a count in between is refused.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ddpsa_actors.arrays import Mask
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.records import (
    BYTES_PER_PARAMETER,
    Array,
    SourceRecords,
    require_memory,
    sorted_categories,
)
from ddpsa_actors.learning.data.spelling import Spellings, as_written, loosely, number_in
from ddpsa_actors.scenario.tables import Data

FEWEST_ROWS = 10
IGNORED_LABEL = -100
"""Torch's cross-entropy passes over it."""
_MAX_CLASS_INDEX = 1_000_000
_FEW_CLASSES, _CHECKED_SITES = 20, 1000
_BYTES_PER_SCORE = 8
Naming = Callable[[SourceRecords, Mask, Sequence[object]], list[str]]


@dataclass(frozen=True)
class Quorum:
    group: str | None
    """If the unit is a "site" or a "person", the rows must also come from two of those."""

    def require(self, is_witness: Any, groups: Array | None, subject: str, advice: str) -> None:
        """Refuses unless no row speaks for something, or enough rows do. Without `groups`, all rows are of one."""
        rows = int(is_witness.sum())
        if not rows:
            return
        if rows < FEWEST_ROWS or (self.group and (groups is None or np.ptp(groups[is_witness]) == 0)):
            raise self.refusal(subject, rows, advice)

    def refusal(self, subject: str, rows: int, advice: str) -> InputError:
        few = f"{rows} row{'s' * (rows > 1)}" if rows < FEWEST_ROWS else f"the rows of one {self.group}"
        return InputError(f"{subject} rests on {few}, which a published model would give away. {advice}")

    def require_labels(self, source: SourceRecords, has_output_per_class: bool) -> None:
        """Of class indices only the highest decides anything, and for a user's model only whether there are two."""
        y, groups = source.y.reshape(len(source.y), -1), _groups_of(source)
        advice = "List all the labels in data.labels, or merge them with data.positive."
        if not source.classes:
            self.require((y % 1 != 0).any(axis=1), groups, "That labels can be fractions", "Mend those rows.")
        elif source.labels_are_indices:
            highest = len(source.classes) - 1 if has_output_per_class else min(2, len(source.classes) - 1)
            self.require((y >= highest).any(axis=1), groups, "The number of classes", advice)
        else:
            for position, label in enumerate(source.classes):
                self.require((y == position).any(axis=1), groups, f"The label {label!r:.60}", advice)

    def names_beside(self, source: SourceRecords, is_positive: Mask, positive: Sequence[object]) -> list[str]:
        """Returns the names of class 0 and class 1. They are labels if enough rows, and nearly all, have those two."""
        if len(positive) > 1 or source.y.size > len(source.y):
            return indices(2)
        counts = np.bincount(source.y[source.y >= 0], minlength=len(source.classes)) * ~is_positive
        lead = min(counts.max() - FEWEST_ROWS + 1, FEWEST_ROWS - (counts.sum() - counts.max()))
        commonest = source.classes[counts.argmax()]
        if self.group:  # One unit can have any number of rows, so no count is safe from it.
            y, subject = source.y.ravel(), "The name of class 0"
            is_other = (y >= 0) & ~is_positive[y.clip(min=0)] & (y != counts.argmax())
            for is_witness in (y == counts.argmax(), is_other):
                self.require(is_witness, _groups_of(source), subject, "List all the labels in data.labels.")
            lead = -1 if is_other.any() else 1
        if lead == 0:
            raise InputError(
                f"One row more or fewer would decide whether class 0 is called {commonest!r:.60}, "
                "which a published model would give away. List all the labels in data.labels."
            )
        return [commonest, as_written(positive[0])] if lead > 0 else indices(2)


def _groups_of(source: SourceRecords) -> Array | None:
    if source.persons is not None:
        return source.persons
    return source.owners.of_records if source.owners else None


class Positive(NamedTuple):
    """These are the labels of class 1."""

    labels: Sequence[object]
    is_loose: bool
    """Whether every spelling of one counts, so that no row decides what another's label means."""

    def among(self, classes: list[str]) -> Mask:
        if self.is_loose:
            spellings = Spellings(map(as_written, self.labels))
            return np.array([bool(spellings.matches(each)) for each in classes])
        spellings, found = Spellings(classes), np.zeros(len(classes), bool)
        for label in self.labels:
            found[spellings.matches(as_written(label))] = True
        return found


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


def with_declared(source: SourceRecords, labels: Sequence[object]) -> SourceRecords:
    classes = list(map(as_written, labels))
    if len(set(classes)) < len(classes):
        raise InputError("data.labels lists a label twice.")
    y = labelled_like(source, classes, "The target", "data.labels")
    return replace(source, y=y, classes=classes if source.classes else [], labels_are_indices=False)


def with_positive(source: SourceRecords, positive: Positive, naming: Naming | None = None) -> SourceRecords:
    """Two labels keep their names. Where classes are merged, they are called 0 and 1. `naming` decides otherwise."""
    is_positive, classes = positive.among(source.classes), source.classes
    spellings = Spellings(classes)
    for label in map(as_written, positive.labels):
        # A grade that this data lacks is no mistake, but a word probably is.
        if not spellings.matches(label) and (number_in(label) is None or not is_positive.any()):
            hint = did_you_mean(label, classes) or f" It has {classes!r:.200}."
            raise InputError(f"data.positive: the target has no value {label!r}.{hint}")
    if is_positive.all():
        raise InputError("data.positive lists every value of the target, which leaves no class 0.")
    names = [classes[each] for each in np.argsort(is_positive)] if len(classes) == 2 else indices(2)
    names = naming(source, is_positive, positive.labels) if naming else names
    warnings = source.warnings + _about_sites(source, is_positive)
    # One negative label makes a class of the ignored ones too.
    is_ignored = np.equal(classes, str(IGNORED_LABEL)) & ~is_positive & bool(naming and not source.columns)
    y = relabelled(source.y, np.where(is_ignored, IGNORED_LABEL, is_positive))
    return replace(source, y=y, classes=names, warnings=warnings)


def _about_sites(source: SourceRecords, is_positive: Mask) -> list[str]:
    """A site that writes its labels another way would have all its records in class 0."""
    if source.owners is None or len(source.owners.names) == 1:
        return []
    (names, owners), y, classes = source.owners, source.y.reshape(len(source.y), -1), source.classes
    sites, labels = np.divmod(np.unique((owners[:, None] * len(classes) + y)[y >= 0]), len(classes))
    has_positives = np.isin(sites, sites[is_positive[labels]])
    usual = [classes[each] for each in np.unique(labels[has_positives])]
    positives, warnings = [classes[each] for each in np.flatnonzero(is_positive)], []
    is_unusual = ~np.isin(labels, labels[has_positives])
    for site in np.unique(sites[is_unusual])[:_CHECKED_SITES]:
        own = [classes[each] for each in labels[sites == site]]
        _refuse_other_wording(f"Site {names[site]!r}", own, usual, positives)
        if len(own) > 1 and set(own).isdisjoint(usual):
            warnings.append(f"Site {names[site]!r} has only the labels {own!r:.200}, so all its records are class 0.")
    return warnings[:3]


def _refuse_other_wording(where: str, own: list[str], usual: list[str], positives: list[str]) -> None:
    """`own` are the labels of some records of which none is positive."""
    are_numerals = [all(number_in(label) is not None for label in labels) for labels in (own, usual)]
    is_other_kind = set(own).isdisjoint(usual) and are_numerals[0] != are_numerals[1]
    if is_other_kind or not set(map(_meaning, own)).isdisjoint(map(_meaning, positives)):
        raise InputError(
            f"{where} has the labels {own!r:.200}, where others have {usual!r:.200}, so data.positive would put all "
            "its records in class 0. Write the labels one way, or list its positive label in data.positive too."
        )


def _meaning(label: str) -> object:
    plain = loosely(label)
    return 1 if plain in ("yes", "y", "true", "t", "positive", "pos") else plain


def about_classes(source: SourceRecords, has_output_per_class: bool, memory_gb: float) -> list[str]:
    """Warns of labels that look like identifiers or codes, and refuses so many that their scores would not fit."""
    records, classes = len(source.y), len(source.classes)
    if classes <= _FEW_CLASSES or source.y.size > records:
        return []
    used = len(np.unique(source.y))
    if used > max(_FEW_CLASSES, records // 2):
        cause = (
            f"The target has {used:,} different labels in {records:,} records, so it looks like an identifier or a "
            'quantity. Check the target, or set data.task = "regression".'
        )
    elif has_output_per_class and classes > _FEW_CLASSES * used:
        cause = (
            f"The labels are taken as class indices up to {classes - 1:,}, and only {used:,} of those occur. Number "
            "them from 0, as numpy.unique(y, return_inverse=True) does."
        )
    else:
        return []
    if not has_output_per_class:
        return [cause]
    needed = classes * (_BYTES_PER_SCORE * records + BYTES_PER_PARAMETER * source.x[0].size)
    require_memory(f"{cause} A model with {classes:,} classes", needed, memory_gb)
    return [f"{cause} The model has an output for each of {classes:,} classes."]


def labelled_like(own: SourceRecords, classes: list[str], where: str, whose: str = "the training data") -> Array:
    """Returns the labels as positions among other classes, such as those of the training data."""
    if not (classes and own.classes):
        return own.y
    positions = list(map(Spellings(classes).find, own.classes))
    for label in np.unique(own.y[own.y >= 0]):
        if positions[label] is None:
            raise InputError(f"{where} has the label {own.classes[label]!r}, and {whose} has only {classes!r:.200}.")
    return relabelled(own.y, [position or 0 for position in positions])


def positive_labels(own: SourceRecords, classes: list[str], positive: Positive, where: str) -> Array:
    """`classes` are the training data's two, as `with_positive` named them."""
    y = relabelled(own.y, positive.among(own.classes))
    if not (y == 1).any():
        labels = [own.classes[each] for each in np.unique(own.y[own.y >= 0])]
        positives = list(map(as_written, positive.labels))
        _refuse_other_wording(where, labels, positives if classes == indices(2) else classes, positives)
    return y


def class_weights_in(settings: Data, classes: list[str]) -> list[float]:
    """The largest weight is 1, since clipping would undo a larger one.

    Under `positive`, a class also goes by 0 or 1, and class 1 by its only value.
    """
    weights, positive = settings.class_weights or {}, settings.positive or ()
    aliases = {"0": 0, "1": 1} if positive else {}
    aliases |= {as_written(positive[0]): 1} if len(positive) == 1 else {}
    spellings, found = Spellings(classes), [1.0] * len(classes)
    for label, weight in weights.items():
        if (position := next(iter(spellings.matches(label)), aliases.get(label))) is None:
            raise InputError(f"data.class_weights: {label!r} is not one of the classes, {classes!r:.200}.")
        found[position] = weight
    return found if settings.as_in_format_3 else [each / (max(found) or 1) for each in found]


def as_labels(classes: list[str]) -> Array:
    """Returns the classes as the target held them, with whole numbers as numbers."""
    are_whole = all(re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?", name) for name in classes)
    return np.array([int(name.removesuffix(".0")) for name in classes] if are_whole else classes)


def names_for(classes: list[str], count: int) -> list[str]:
    """Returns a name for each of a model's outputs. Any that the labels do not name goes by its index."""
    return classes[:count] + indices(count)[len(classes) :]
