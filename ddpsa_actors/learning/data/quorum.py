"""What is read from the files without noise must rest on enough rows, so that any two accepted neighbours agree on it.

One row more cannot take a count from none to ten, and an input with a count in between is refused.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Mask
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.labels import indices
from ddpsa_actors.learning.data.records import Array, SourceRecords
from ddpsa_actors.learning.data.spelling import as_written

FEWEST_ROWS = 10


@dataclass(frozen=True)
class Quorum:
    group: str | None
    """If the unit is a "site" or a "person", the rows must also come from two of those."""

    def require(self, is_witness: Any, groups: Array | None, subject: str, advice: str) -> None:
        """Refuses unless no row speaks for something, or enough rows do. Without `groups`, all rows are of one."""
        rows = int(is_witness.sum())
        if rows and (rows < FEWEST_ROWS or (self.group and (groups is None or np.ptp(groups[is_witness]) == 0))):
            few = f"{rows} row{'s' * (rows > 1)}" if rows < FEWEST_ROWS else f"the rows of one {self.group}"
            raise InputError(f"{subject} rests on {few}, which a published model would give away. {advice}")

    def require_labels(self, source: SourceRecords, has_output_per_class: bool) -> None:
        """Of class indices only the highest decides anything, and for a user's model only whether there are two."""
        y, sites = source.y.reshape(len(source.y), -1), _groups_of(source)
        advice = "List all the labels in data.labels, or merge them with data.positive."
        if not source.classes:
            self.require((y % 1 != 0).any(axis=1), sites, "That labels can be fractions", "Mend those rows.")
        elif source.labels_are_indices:
            highest = len(source.classes) - 1 if has_output_per_class else min(2, len(source.classes) - 1)
            self.require((y >= highest).any(axis=1), sites, "The number of classes", advice)
        else:
            for position, label in enumerate(source.classes):
                self.require((y == position).any(axis=1), sites, f"The label {label!r:.60}", advice)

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
    return source.persons if source.persons is not None else source.owners.of_records if source.owners else None
