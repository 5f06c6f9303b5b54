"""Scores new records with a trained model, after preparing them as its training records were."""

import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ddpsa_actors.arrays import Ints, Mask
from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.arrays import arrays_in, as_array, as_records, rows_with_missing, with_missing
from ddpsa_actors.learning.data.features import Features
from ddpsa_actors.learning.data.labels import as_labels, names_for
from ddpsa_actors.learning.data.records import Array, Column, form_of, shapes_in
from ddpsa_actors.learning.data.sources import is_frame
from ddpsa_actors.learning.extractor import Extractor
from ddpsa_actors.learning.inputs import as_input, as_inputs
from ddpsa_actors.learning.models import Shape
from ddpsa_actors.learning.tasks.answers import Undefined
from ddpsa_actors.learning.tasks.task import Task
from ddpsa_actors.learning.torch_settings import TorchSettings
from ddpsa_actors.paths import usable_path
from ddpsa_actors.runtime.logs import log
from ddpsa_actors.scenario.tables import Data

_VALUES_PER_PASS = 1 << 18
_RECORDS_PER_PASS = 256


@dataclass(frozen=True)
class Predictions:
    rows: Ints
    """The rows' numbers in the file."""
    is_scored: Mask
    """False for a row with a missing value, under missing = "drop". Only the others are in `values` and
    `probabilities`.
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


class _Rows(NamedTuple):
    x: Array
    numbers: Ints
    unread: list[tuple[str, list[str]]]
    warnings: list[str]


@dataclass(frozen=True)
class Predictor:
    model: nn.Module
    task: Task[Any]
    torch_settings: TorchSettings
    record_shape: Shape | None
    description: dict[str, Any]
    """The content of data.json."""
    settings: Data
    memory_gb: float
    extractor: Extractor | None

    def predict(self, records: Any) -> Array:
        """Labels or values for a file, a DataFrame or an array."""
        found = self._logged(records)
        return found.for_every_row(found.values)

    def predict_proba(self, records: Any) -> Array:
        """Returns each class's probability for a file, a DataFrame or an array, as [records, classes]."""
        found = self._logged(records)
        if found.probabilities is None:
            raise InputError(
                "There are no probabilities: the task is a regression, or the loss takes the outputs for none."
            )
        return found.for_every_row(found.probabilities)

    def _logged(self, records: Any) -> Predictions:
        found = self.predictions(records)
        for warning in found.warnings:
            log(logging.WARNING, warning)
        return found

    def predictions(self, records: Any) -> Predictions:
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
        rows, width = np.flatnonzero(is_scored), max(x[:1].nbytes // 8, len(features.names), 1)
        step = max(1, _VALUES_PER_PASS // width)
        if self.extractor or not self.record_shape:
            step = min(step, _RECORDS_PER_PASS)
        with self.torch_settings.scoped(), torch.no_grad():
            passes = [self._answers(features.of(x, rows[start : start + step])) for start in range(0, len(rows), step)]
        values = np.concatenate([each for each, _ in passes])
        by_pass = [each for _, each in passes if each is not None]
        probabilities = np.concatenate(by_pass) if len(by_pass) == len(passes) else None
        classes = names_for(self.description["classes"], probabilities.shape[-1]) if probabilities is not None else []
        return Predictions(numbers, is_scored, values, probabilities, as_labels(classes).tolist(), unread, warnings)

    def _answers(self, x: Array) -> tuple[Array, Array | None]:
        device, target = self.torch_settings.device, self.description["y"]
        targets = as_input(np.zeros((len(x), *target["shape"]), target["dtype"]), self.model, device)
        x = self.extractor.of_some(x) if self.extractor else x
        try:
            outputs = self.model(as_inputs(x, self.model, device, self.record_shape))
            if any(each.isnan().any() for each in tree_leaves(outputs) if isinstance(each, Tensor)):
                raise Undefined("some outputs are not numbers, so the run diverged or a record is far out of range")
            return self.task.predictions(outputs, targets, self.description["classes"])
        except Undefined as reason:
            raise InputError(f"There are no predictions, because {reason}.") from None
        except Exception as error:
            raise InputError(f"The model failed on these records: {describe(error)}") from error

    def _read(self, records: Any, columns: list[Column]) -> _Rows:
        is_path = isinstance(records, str | os.PathLike)
        try:
            if is_path and Path(records).suffix.lower() == ".npz":
                records = arrays_in(usable_path(records), ("x",), self.memory_gb)["x"]
            elif is_path or (
                is_frame(records) and columns and (self.settings.target or not self.settings.fills_missing)
            ):
                return self._of_table(records, columns)
        except OSError as error:
            raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from None
        if any(column.categories is not None for column in columns):
            raise InputError("The model reads a table with categories. Give a file or a DataFrame.")
        form = self.description["x"]
        x = with_missing(
            as_records(records, None, "x") if "fields" in form else as_array(records, "x"), self.settings, "The records"
        )
        shape, found = [len(columns)] if columns else shapes_in(form), shapes_in(form_of(x))
        if shape is not None and not _fits(found, shape):
            raise InputError(f"The model takes records of shape {shape}, and these have {found}.")
        return _Rows(x, np.arange(len(x)), [], [])

    def _of_table(self, records: Any, columns: list[Column]) -> _Rows:
        from ddpsa_actors.learning.data.tables.files import read_frame, read_sheets
        from ddpsa_actors.learning.data.tables.records import rows_to_score
        from ddpsa_actors.learning.data.tables.request import Request

        if not columns:
            raise InputError("The model was trained on arrays, which have no column names. Give an NPZ file with x.")
        request = Request(self.settings, self.memory_gb, columns, has_target=False)
        sheet = (
            read_frame(records, "The DataFrame", request)
            if is_frame(records)
            else read_sheets([usable_path(records)], request)[0]
        )
        x, warnings = rows_to_score(sheet, request)
        return _Rows(x, sheet.rows, sheet.unread(), warnings)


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
