"""Scores new records with a trained model, after preparing them as its training records were."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from ddpsa_actors.arrays import Ints, Mask
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.data.arrays import (
    arrays_in,
    as_array,
    as_records,
    rows_with,
    rows_with_missing,
    with_missing,
)
from ddpsa_actors.learning.data.dataset_reader import is_dataset
from ddpsa_actors.learning.data.features import Features
from ddpsa_actors.learning.data.from_python import entry_of, is_client_list, is_frame, joined, named_entries
from ddpsa_actors.learning.data.labels import as_labels, names_for
from ddpsa_actors.learning.data.records import Array, Column, form_of, parts_of, shapes_in
from ddpsa_actors.learning.effects import coefficients_of
from ddpsa_actors.paths import usable_path
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.scenario.tables import Data

_VALUES_PER_PASS = 1 << 18
_RECORDS_PER_PASS = 256
DIVERGED = "some weights are not numbers: the run diverged"
_FILE_KEYS = [
    f"data.{key}"
    for key in ("source", "separator", "decimal", "encoding", "sheet", "header_row", "columns", "missing_values")
]


def without_personal(names: list[str]) -> str:
    return (
        f"This model lacks {', '.join(names):.200}, which each client trained for itself. Take one client's model from "
        'the result of run or resume, as result.predictor_of("client-0"), or pass '
        "your own values to load_predictor as personal=."
    )


@dataclass(frozen=True)
class Predictions:
    rows: Ints
    """The rows' numbers in the file."""
    is_scored: Mask
    """False for a row whose outputs are not finite, and under missing = "drop" for one with a missing value. Only the
    others are in `values` and `probabilities`.
    """
    values: Array
    probabilities: Array | None
    classes: list[Any]
    """The classes, in the order of the probabilities."""
    unread: list[tuple[str, list[str]]]
    """The file's other columns, such as an identifier."""
    warnings: list[str]

    def for_every_row(self, scored: Array) -> Array:
        """Returns the values for all rows, with NaN, or None among labels, where a row was not scored."""
        if self.is_scored.all():
            return scored
        filled = np.full((len(self.rows), *scored.shape[1:]), np.nan if scored.dtype.kind == "f" else None)
        filled[self.is_scored] = scored
        return filled


class Answers(NamedTuple):
    is_finite: Mask
    """Which rows have an answer. The values of the others mean nothing."""
    values: Array
    probabilities: Array | None

    @classmethod
    def of(cls, is_finite: Mask, values: Array, probabilities: Array | None) -> "Answers":
        for each in (values, probabilities):
            if each is not None and each.dtype.kind == "f":
                is_finite = is_finite & ~rows_with(~np.isfinite(each))
        return cls(is_finite, values, probabilities)


class _Rows(NamedTuple):
    x: Array
    numbers: Ints
    unread: list[tuple[str, list[str]]]
    warnings: list[str]


@dataclass(frozen=True)
class Predictor:
    """A predictor scores new records. A built-in linear model or MLP needs no torch for that, and starts sooner."""

    _in_torch: Callable[[], Any]
    _dense: Mapping[str, Array] | None
    description: dict[str, Any]
    """The content of data.json."""
    settings: Data
    memory_gb: float
    told: frozenset[str] = frozenset()
    """The keys of `settings` that were set for the file at hand."""

    @property
    def model(self) -> Any:
        """Returns the trained torch module."""
        return self._in_torch().model

    def predict(self, records: Any, overrides: Mapping[str, Any] | None = None) -> Array:
        """Returns labels or values for a file, a DataFrame, an array, a dataset or a list of clients.

        `overrides` has the keys that say how the file is written, such as `{"data.decimal": ","}`.
        """
        found = self._logged(records, overrides)
        return found.for_every_row(found.values)

    def predict_proba(self, records: Any, overrides: Mapping[str, Any] | None = None) -> Array:
        """Returns each class's probability as [records, classes]. It takes what `predict` takes."""
        found = self._logged(records, overrides)
        if found.probabilities is None:
            raise InputError(
                "There are no probabilities: the task is a regression, or the loss takes the outputs for none."
            )
        return found.for_every_row(found.probabilities)

    def coefficients(self) -> Any:
        """Returns a built-in linear model's coefficients as a DataFrame, for one unit of each column as it was written.

        With two classes, it has the odds ratios too.
        """
        self._require_whole()
        if self._dense is None or "weight" not in self._dense or self.description.get("has_steps"):
            raise InputError(
                'Only model.kind = "linear" with its own loss and no extractor has coefficients. The plot "effects" '
                "shows an additive model."
            )
        return coefficients_of(self.description, dict(self._dense))

    def _require_whole(self) -> None:
        if names := self.description.get("personal"):
            raise InputError(without_personal(names))

    def _logged(self, records: Any, overrides: Mapping[str, Any] | None) -> Predictions:
        found = self.predictions(records, overrides)
        for warning in found.warnings:
            log(logging.WARNING, warning)
        return found

    def _with_file_keys(self, overrides: Mapping[str, Any]) -> "Predictor":
        if refused := [key for key in overrides if key not in _FILE_KEYS]:
            raise InputError(
                f"{refused[0]} cannot be set for a trained model. The keys on how a file is written are "
                f"{', '.join(_FILE_KEYS)}."
            )
        changes = {key.removeprefix("data."): value for key, value in overrides.items()}
        try:
            settings = Data.model_validate(self.settings.model_dump() | changes)
        except ValidationError as error:
            first = error.errors()[0]
            raise InputError(f"data.{first['loc'][0]} cannot be {first['input']!r:.80}: {first['msg']}.") from None
        return replace(self, settings=settings, told=frozenset(changes))

    def predictions(self, records: Any, overrides: Mapping[str, Any] | None = None) -> Predictions:
        if overrides:
            return self._with_file_keys(overrides).predictions(records)
        self._require_whole()
        features = Features.described_by(self.description)
        x, numbers, unread, warnings = self._read(records, features.columns)
        is_scored = np.ones(len(x), bool) if self.settings.fills_missing else ~rows_with_missing(x)
        if not is_scored.any():
            raise InputError("Every row has a missing value, and the model was trained without any.")
        if not is_scored.all():
            warnings.append(
                f"{int((~is_scored).sum()):,} of {len(x):,} rows have a missing value, and get no prediction."
            )
        if self.settings.fills_missing:
            warnings += _about_filled(np.isnan(x), numbers)
        rows = np.flatnonzero(is_scored)
        is_finite, values, probabilities = self._answers(features, x, rows)
        probabilities = None if probabilities is None else probabilities[is_finite]
        if not is_finite.all():
            is_scored[rows[~is_finite]], values = False, values[is_finite]
            warnings.append(
                f"{int((~is_finite).sum()):,} of {len(x):,} rows get no prediction, first row "
                f"{numbers[rows[~is_finite][0]]}: the model's outputs are not finite there. A value is far out of "
                "range, or the run diverged."
            )
        classes = names_for(self.description["classes"], probabilities.shape[-1]) if probabilities is not None else []
        return Predictions(numbers, is_scored, values, probabilities, as_labels(classes).tolist(), unread, warnings)

    def _answers(self, features: Features, x: Array, rows: Ints) -> Answers:
        width = max(x[:1].nbytes // 8, len(features.names), 1)
        step = max(1, _VALUES_PER_PASS // width)
        step = step if self._dense else min(step, _RECORDS_PER_PASS)
        inputs = (features.of(x, rows[start : start + step]) for start in range(0, len(rows), step))
        if self._dense:
            passes = [self._dense_answers(self._dense, each) for each in inputs]
        else:
            passes = self._in_torch().answers(inputs, self.description)
        is_finite, values, probabilities = zip(*passes, strict=True)
        by_class = None if any(each is None for each in probabilities) else np.concatenate(probabilities)
        return Answers(np.concatenate(is_finite), np.concatenate(values), by_class)

    def _dense_answers(self, weights: Mapping[str, Array], x: Array) -> Answers:
        if not all(np.isfinite(each).all() for each in weights.values()):
            raise InputError(f"There are no predictions, because {DIVERGED}.")
        layers, classes, target = layers_in(weights), self.description["classes"], self.description.get("target")
        with np.errstate(all="ignore"):
            values = x.reshape(len(x), -1).astype(layers[0][0].dtype)
            is_finite = np.isfinite(values).all(axis=1)
            for depth, (weight, bias) in enumerate(layers):
                values = (np.maximum(values, 0) if depth else values) @ weight.T + bias
            if not self.settings.has_classes:
                centre, spread = target or (0, 1)
                shaped = values.astype(np.float64).reshape(len(x), *self.description["y"]["shape"])
                return Answers.of(is_finite, shaped * spread + centre, None)
            odds = np.exp(values.astype(np.float64) - values.max(axis=1, keepdims=True))
            labels = as_labels(names_for(classes, values.shape[1]))[values.argmax(axis=1)]
            return Answers.of(is_finite, labels, odds / odds.sum(axis=1, keepdims=True))

    def _read(self, records: Any, columns: list[Column]) -> _Rows:
        if is_dataset(records) or (is_client_list(records) and self._could_be_clients(records)):
            return self._of_entries(records, columns)
        is_path = isinstance(records, str | os.PathLike)
        goes_by_names = is_frame(records) and columns and (self.settings.target or not self.settings.fills_missing)
        try:
            if is_path and Path(records).suffix.lower() == ".npz":
                records = arrays_in(usable_path(records), ("x",), self.memory_gb)["x"]
            elif is_path or goes_by_names:
                return self._of_table(records, columns)
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if any(column.categories is not None for column in columns):
            raise InputError("The model reads a table with categories. Give a file or a DataFrame.")
        form = self.description["x"]
        x = as_records(records, None, "x") if "fields" in form else as_array(records, "x")
        x = with_missing(x, self.settings, "The records")
        shape, found = [len(columns)] if columns else shapes_in(form), shapes_in(form_of(x))
        if shape is not None and not _fits(found, shape):
            raise InputError(f"The model takes records of shape {shape}, and these have {found}.")
        return _Rows(x, np.arange(len(x)), [], [])

    def _could_be_clients(self, entries: Any) -> bool:
        """A list of pairs may also be records that each have two rows."""
        shape = self.description["x"].get("shape") or [0]
        return not (shape[0] == 2 and isinstance(entries[0], tuple | list) and [*np.shape(entries[0][0])] == shape[1:])

    def _of_entries(self, records: Any, columns: list[Column]) -> _Rows:
        entries = [entry_of(each, name, self.settings, self.memory_gb) for name, each in named_entries(records, "x")]
        if is_frame(entries[0].x):
            rows = [self._read(each.x, columns) for each in entries]
            x, warnings = np.concatenate([each.x for each in rows]), [said for each in rows for said in each.warnings]
            return _Rows(x, np.arange(len(x)), [], warnings)
        whole: Any = joined(entries, "x")
        return self._read(parts_of(whole) or whole, columns)

    def _of_table(self, records: Any, columns: list[Column]) -> _Rows:
        from ddpsa_actors.learning.data.tables.files import read_frame, read_sheets
        from ddpsa_actors.learning.data.tables.records import rows_to_score
        from ddpsa_actors.learning.data.tables.sheet import Request

        if not columns:
            raise InputError("The model was trained on arrays, which have no column names. Give an NPZ file with x.")
        request = Request(self.settings, self.memory_gb, columns, has_target=False, told=self.told)
        if is_frame(records):
            sheet = read_frame(records, "The DataFrame", request)
        else:
            sheet = read_sheets([usable_path(records)], request)[0]
        x, warnings = rows_to_score(sheet, request)
        return _Rows(x, sheet.rows, sheet.unread(), warnings)


def layers_in(weights: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Returns the weight and the bias of each layer of a built-in model, in order."""
    names = sorted((name for name in weights if name.endswith("weight")), key=lambda name: (len(name), name))
    return [(weights[name], weights[name.replace("weight", "bias")]) for name in names]


def _about_filled(gaps: Mask, numbers: Ints) -> Iterator[str]:
    if gaps.any():
        yield f"{int(gaps.any(axis=1).sum()):,} of {len(gaps):,} rows have a missing value, filled as in training."
    if len(empty := numbers[gaps.all(axis=1)]):
        yield (
            f"Every value that the model reads is missing in {len(empty):,} of them, first in row {empty[0]}. "
            "Such a prediction says nothing about its row. If the row holds units or a note, remove it."
        )


def _fits(found: Any, shape: Any) -> bool:
    """Named tensors, such as tokens, may be padded to another length."""
    return found.keys() == shape.keys() if isinstance(shape, dict) and isinstance(found, dict) else found == shape
