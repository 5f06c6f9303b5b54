"""Records that come as arrays, from the caller or from a file."""

from typing import Any

import numpy as np

from ddpsa_actors.arrays import Mask
from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.data.fields import as_structured, named_parts, parts_of
from ddpsa_actors.learning.data.labels import numbered
from ddpsa_actors.learning.data.source_records import Array, Column, Owners, SourceRecords, sorted_categories
from ddpsa_actors.learning.data.spelling import as_written, number_in
from ddpsa_actors.scenario.tables import Data

MISSING_ADVICE = 'Set data.missing = "fill" or "drop", or mend the data.'
_MISSING_TEXT = ["nan", ""]  # NumPy writes a NaN among words as "nan".


def as_array(values: Any, where: str) -> Array:
    """Of a tensor, a list or a pandas column."""
    is_tensor = hasattr(values, "is_nested")
    if hasattr(values, "toarray") or (is_tensor and str(values.layout) != "torch.strided"):
        raise InputError(f"{where} is sparse or ragged, and records must be dense. Use to_dense() or toarray().")
    try:
        if is_tensor:
            return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy(force=True)
        array = np.asarray(values)
        if array.dtype != object:
            return array
        cells = [np.nan if each is None or str(each) == "<NA>" else each for each in array.ravel()]
        plain = np.array(cells)
        return plain.reshape(*array.shape, *plain.shape[1:])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{where} cannot be read as one dense array of records: {describe(error)}") from None


def as_records(x: Any, records: int | None, where: str) -> Array:
    """One array, or a tuple or a dict of them."""
    if (parts := named_parts(x, records)) is None:
        return as_array(x, where)
    return as_structured({name: as_array(each, f"{where}[{name!r}]") for name, each in parts.items()}, where)


def rows_with_missing(x: Array) -> Mask:
    return np.any([rows_with(np.isnan(each)) for each in parts_of(x).values() or [x]], axis=0)


def records_of_arrays(x: Array, y: Array, owners: Array | None, settings: Data, where: str) -> SourceRecords:
    x = with_missing(x, settings, where)
    is_lost = np.zeros(len(x), bool) if settings.fills_missing or settings.refuses_missing else rows_with_missing(x)
    for name, array in {"y": y, "client": owners}.items():
        if array is None:
            continue
        if array.shape[:1] != x.shape[:1] or array.size == 0:
            raise InputError(f"{where}: x has {len(x)} records, but {name} has shape {list(array.shape)}.")
        is_lost |= rows_with(_missing_in(array, settings, f"{where}: {name}", name == "client" or settings.has_classes))
    if owners is not None and owners.size != len(x):
        raise InputError(f"{where}: client must hold one value per record, but has shape {list(owners.shape)}.")
    if is_lost.all():
        raise InputError(f"{where}: every record has a missing value, so none is left.")
    if is_lost.any():
        x, y, owners = x[~is_lost], y[~is_lost], None if owners is None else owners[~is_lost]
    classes, y = numbered(y) if settings.has_classes else ([], y)
    return SourceRecords(
        x,
        _in_native_order(y),
        None if owners is None else Owners(*sorted_categories(owners.ravel())),
        [Column(str(position)) for position in range(x.shape[1])] if settings.fills_missing else [],
        classes,
        dropped_rows=int(is_lost.sum()),
    )


def with_missing(x: Array, settings: Data, where: str) -> Array:
    """Checked, and with NaN for each missing value."""
    if x.ndim == 0 or x.size == 0:
        raise InputError(f"{where}: x holds no records.")
    if parts := parts_of(x):
        if settings.fills_missing or settings.is_scaled or settings.missing_values:
            raise InputError(
                f'{where}: records of several tensors are taken as they are. Set data.scale = "none", and remove '
                'data.missing_values and data.missing = "fill".'
            )
        for name, each in parts.items():
            _missing_in(each, settings, f"{where}: x[{name!r}]", may_be_text=False)
        return x
    if settings.fills_missing and x.ndim != 2:
        raise InputError(f'data.missing = "fill" needs records of [rows, columns], and x has shape {list(x.shape)}.')
    missing = _missing_in(x, settings, f"{where}: x", may_be_text=False)
    return _in_native_order(np.where(missing, np.nan, x) if missing.any() else x)


def rows_with(missing: Mask) -> Mask:
    return np.asarray(missing.reshape(len(missing), -1).any(axis=1))


def _missing_in(array: Array, settings: Data, where: str, may_be_text: bool) -> Mask:
    if array.dtype.kind not in "biuf" + "US" * may_be_text:
        raise InputError(f"{where} must hold real numbers, not {array.dtype}.")
    marks = [as_written(mark) for mark in settings.missing_values or ()]
    if array.dtype.kind in "US":
        missing = np.isin(array, np.array([*_MISSING_TEXT, *marks], array.dtype.kind))
    else:
        _refuse_any(np.isinf(array), array, where, "not a finite number.")
        missing = np.isnan(array)
        for number in map(number_in, marks):
            missing |= number is not None and array == number
    if settings.refuses_missing:
        _refuse_any(missing, array, where, f"a missing value. {MISSING_ADVICE}")
    return missing


def _refuse_any(is_bad: Mask, array: Array, where: str, problem: str) -> None:
    if is_bad.any():
        position = [int(each) for each in np.unravel_index(is_bad.argmax(), is_bad.shape)]
        raise InputError(f"{where}{position} is {array[tuple(position)].item()!r}, {problem}")


def _in_native_order(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), copy=False)
