"""Reads the training data and the user's own held-out sets, from files or from Python."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpsa_actors.arrays import Words
from ddpsa_actors.errors import InputError, did_you_mean
from ddpsa_actors.learning.data.arrays import read_npz, records_of_arrays
from ddpsa_actors.learning.data.from_python import (
    Entry,
    about_entries,
    entry_of,
    is_client_list,
    is_frame,
    joined,
    named_entries,
    persons_of,
    repeats_in,
)
from ddpsa_actors.learning.data.labels import Positive, Quorum, indices, labelled_like, positive_labels
from ddpsa_actors.learning.data.records import Owners, SourceRecords, form_of, parts_of, shapes_in
from ddpsa_actors.learning.data.spelling import Spellings, number_in
from ddpsa_actors.paths import matching_files, usable_path
from ddpsa_actors.scenario.tables import Data

if TYPE_CHECKING:
    from ddpsa_actors.learning.data.tables.sheet import Request

ArrayReader = Callable[[Path, Data, float], SourceRecords]


def files_named(given: str | list[str], key: str) -> list[Path]:
    files: dict[Path, Path] = {}
    for pattern in given if isinstance(given, list) else [given]:
        if not (found := matching_files(usable_path(pattern, f"{key}:"))):
            raise InputError(f"{key}: {pattern} cannot be read: No such file or directory.")
        for path in found:
            if path.resolve() in files:
                raise InputError(f"{key} names {path} twice, so each of its records would count twice.")
            files[path.resolve()] = path
    return sorted(files.values())


@contextmanager
def _reading(key: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"data.{key}: {error.filename} cannot be read: {error.strerror}.") from None


@dataclass(frozen=True)
class Sources:
    settings: Data
    memory_gb: float
    array_reader: ArrayReader | None
    """None if the scenario's files are tables."""
    quorum: Quorum | None
    """It is None unless an epsilon is to cover all rows."""
    hashes_text: bool
    points_out_ids: bool

    def from_files(self, key: str, like: SourceRecords | None = None) -> SourceRecords:
        """`like` is the training data, if these are held out."""
        files = files_named(getattr(self.settings, key), f"data.{key}")
        if like and self.settings.path:
            training = {path.resolve() for path in files_named(self.settings.path, "data.path")}
            if shared := [path for path in files if path.resolve() in training]:
                raise InputError(f"data.{key}: {shared[0]} is also in data.path, and held-out rows are not private.")
        with _reading(key):
            if self.array_reader is None:
                from ddpsa_actors.learning.data.tables.files import read_sheets
                from ddpsa_actors.learning.data.tables.records import table_records

                request = self._request(like)
                return table_records(read_sheets(files, request), request)
            if len(files) > 1:
                raise InputError(f"data.{key} matches {len(files)} files, and only tables can be several.")
            return self._settled((read_npz if like else self.array_reader)(files[0], self.settings, self.memory_gb))

    def from_python(self, data: Any, name: str, like: SourceRecords | None = None, ids: Any = None) -> SourceRecords:
        """A list of clients is read end to end, and each entry's position names its client."""
        entries, are_clients = self._entries(data, name), is_client_list(data)
        tables = [each for each in entries if is_frame(each.x) and each.y is None]
        persons = persons_of(entries, ids, are_clients)
        if tables and len(tables) < len(entries):
            raise InputError(f"{name} holds both tables and arrays. Give every client's records in the same form.")
        if tables:
            from ddpsa_actors.learning.data.tables.files import read_frame
            from ddpsa_actors.learning.data.tables.records import table_records

            request = self._request(like, persons)
            found = table_records([read_frame(each.x, each.name, request) for each in tables], request)
        else:
            found = self._of_arrays(entries, name, are_clients, persons)
        if are_clients and found.owners and (tables or len(found.owners.names) == len(entries)):
            found = replace(found, owners=found.owners._replace(names=indices(len(entries))))
        exposures = found.exposures + [said for each in entries for said in each.exposures][:2]
        return replace(
            found, exposures=exposures, warnings=about_entries(entries) + found.warnings, repeats=repeats_in(entries)
        )

    def has_labels(self, data: Any, ids: Any) -> bool:
        """Says whether the target of the training table is text or has two values. Without `data`, it is in files."""
        from ddpsa_actors.learning.data.tables.files import read_frame, read_sheets
        from ddpsa_actors.learning.data.tables.records import has_labels

        if data is not None:
            entries = self._entries(data, "data")
            request = self._request(persons=persons_of(entries, ids, is_client_list(data)))
            return bool(has_labels([read_frame(each.x, each.name, request) for each in entries], request))
        request = self._request()
        first, *others = files_named(self.settings.path or "", "data.path")
        with _reading("path"):
            sheets = read_sheets([first], request)
            with suppress(InputError):  # One file can settle it, unless its target has under three values.
                if (found := has_labels(sheets, request, is_whole=not others)) is not None:
                    return found
            return bool(has_labels(read_sheets([first, *others], request), request))

    def _entries(self, data: Any, name: str) -> list[Entry]:
        return [entry_of(each, where, self.settings, self.memory_gb) for where, each in named_entries(data, name)]

    def _of_arrays(self, entries: list[Entry], name: str, are_clients: bool, persons: Words | None) -> SourceRecords:
        if lacking := next((each for each in entries if each.y is None), None):
            if target := self.settings.target:
                hint = did_you_mean(target, parts_of(lacking.x))
                raise InputError(f"data.target: {lacking.name} has no column {target!r}.{hint}")
            raise InputError(
                f'{lacking.name} has no targets. A record must be (x, y), or a dict with "labels". '
                "For another key, set data.target."
            )
        x, y, owners = (joined(entries, part) for part in ("x", "y", "client"))
        if are_clients:
            owners = np.repeat(np.arange(len(entries)), [len(each.x) for each in entries])
        assert x is not None
        assert y is not None
        found = self._settled(records_of_arrays(x, y, owners, self.settings, name, persons))
        return replace(found, is_scratch=len(entries) > 1 or entries[0].is_scratch)

    def _settled(self, found: SourceRecords) -> SourceRecords:
        """One row may turn whole numbers into fractions, or be all that is left of a site. Neither must then show."""
        if self.quorum:
            may_have_gaps = found.x.dtype.kind in "biu" and not self.settings.refuses_missing
            return replace(
                found,
                x=found.x.astype(np.float64) if may_have_gaps else found.x,
                classes=[each.removesuffix(".0") if number_in(each) is not None else each for each in found.classes],
            )
        if found.owners is None:
            return found
        kept, positions = np.unique(found.owners.of_records, return_inverse=True)
        return replace(found, owners=Owners([found.owners.names[each] for each in kept], positions))

    def _request(self, like: SourceRecords | None = None, persons: Words | None = None) -> "Request":
        from ddpsa_actors.learning.data.tables.sheet import Request

        if like and not (like.columns and self.settings.target):
            raise InputError("A held-out set can be a table only if the training data is one. Give it as (x, y).")
        return Request(
            self.settings,
            self.memory_gb,
            like.columns if like else None,
            quorum=self.quorum,
            hashes_text=self.hashes_text,
            persons=persons,
            points_out_ids=self.points_out_ids,
        )


def held_out_like(own: SourceRecords, source: SourceRecords, positive: Positive | None, where: str) -> SourceRecords:
    """Returns the held-out set with its labels and sites numbered as the training data's are."""
    if own.columns != source.columns and any(column.categories is not None for column in source.columns):
        raise InputError(f"{where} must be a table, since the training data has categories.")
    for name, mine, theirs in (("x", own.x, source.x), ("y", own.y, source.y)):
        if (shape := shapes_in(form_of(mine))) != (usual := shapes_in(form_of(theirs))):
            raise InputError(f"{where}: a record's {name} has shape {shape}, and in the training data {usual}.")
    if source.classes and not own.classes:
        raise InputError(f"{where}: y holds fractions, and the training data has classes.")
    if own.classes and not source.classes:  # Its labels only happen to be whole numbers.
        numbers = np.array(own.classes, source.y.dtype)
        own = replace(own, y=np.where(own.y < 0, own.y, numbers[own.y.clip(min=0)]), classes=[])
    y = positive_labels(own, source.classes, positive, where) if positive else labelled_like(own, source.classes, where)
    if source.persons is not None:
        if own.persons is None:
            advice = "Leave it out, so that data.split holds out whole people."
            own = replace(own, exposures=[*own.exposures, f"{where} does not say whose each record is. {advice}"])
        elif both := len(np.intersect1d(own.persons, source.persons)):
            raise InputError(
                f"{where} shares {both:,} of its people with the training data. They would spend the budget twice, and "
                "flatter the metrics. Give held-out sets of other people, or leave the split to data.split."
            )
    owners = None
    if own.owners and source.owners:
        found = map(Spellings(source.owners.names).find, own.owners.names)
        clients = np.array([-1 if each is None else each for each in found])
        owners = Owners(source.owners.names, clients[own.owners.of_records])
    return replace(own, y=y, owners=owners)
