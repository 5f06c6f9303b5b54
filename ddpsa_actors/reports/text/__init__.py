"""Results as rows of text, for the terminal and the page. They need no matplotlib."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Json = dict[str, Any]
Rows = list[tuple[str, str]]
_TITLES = {
    "r2": "R²",
    "auc": "AUC",
    "f1": "F1",
    "mae": "MAE",
    "balanced_accuracy": "balanced accuracy",
    "brier": "Brier score",
    "predicted_to_observed": "predicted over observed",
}
_BYTE_UNITS = {"GB": 1e9, "MB": 1e6, "kB": 1e3}


class TextTable(NamedTuple):
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    name: str = ""
    """The name of its files, without a suffix."""


def rows_under(name: str, texts: Iterable[str]) -> Rows:
    """Returns a row for each text, of which only the first has the name."""
    return [("" if number else name, text) for number, text in enumerate(texts)]


def failure_notes(summary: Json) -> list[str]:
    return [f"Failed: {each}" for each in summary["failures"]]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' if count > 1 else ''}"


def first_few(names: Sequence[object], most: int, separator: str = ", ") -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return separator.join(map(str, names[:most])) + more


def shortened(text: str, most: int, ending: str = "…") -> str:
    return text if len(text) <= most else text[: most - len(ending)] + ending


def figure(value: float | None, digits: int = 6) -> str:
    return "undefined" if value is None else f"{value:.{digits}g}"


def metric_title(metric: str) -> str:
    return _TITLES.get(metric, metric)


def byte_unit(largest: float) -> tuple[str, float]:
    """Returns the name and the size of the unit in which that many bytes make a short number."""
    return next(((name, size) for name, size in _BYTE_UNITS.items() if largest >= 2 * size), ("bytes", 1.0))


def column_format(values: Iterable[float | None], digits: int = 3) -> Callable[[float | None], str]:
    """Returns one way to write all the numbers of a column, in which the smallest keeps this many digits."""
    known = [each for each in values if each is not None and math.isfinite(each)]
    sizes = [abs(each) for each in known if each] or [1.0]
    if all(each == round(each) for each in known) and max(sizes) < 1e15:
        form = ",.0f"
    elif all(each % 0.5 == 0 for each in known) and max(sizes) < 1e15:  # They are medians of counts.
        form = ",.1f"
    elif min(sizes) < 1e-4 or max(sizes) > 1e6 * min(sizes) or max(sizes) >= 1e15:
        form = f".{digits - 1}e"
    else:
        form = f",.{max(0, digits - 1 - math.floor(math.log10(min(sizes))))}f"
    return lambda value: "-" if value is None or not math.isfinite(value) else format(value, form)
