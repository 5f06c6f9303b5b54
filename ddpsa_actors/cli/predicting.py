"""`ddpsa predict`."""

import math
import os
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ddpsa_actors.cli import options, terminal
from ddpsa_actors.errors import InputError
from ddpsa_actors.paths import usable_path
from ddpsa_actors.storage.files import (
    AS_UMASK_ALLOWS,
    content_as_written,
    csv_bytes,
    csv_text,
    refuse_to_replace,
    write_atomically,
)

if TYPE_CHECKING:
    from ddpsa_actors.learning.prediction import Predictions


def predict(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The folder of a finished run, or a release.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The rows to score: a table, or an NPZ file with x.")],
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="The CSV file to write. Default: print it.")] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace the predictions in --out, even edited ones.")
    ] = False,
    overrides: Annotated[
        list[str] | None,
        typer.Option(
            "--set",
            metavar="KEY=VALUE",
            help="Say how FILE is written, as with data.decimal=, or name a release's code.",
        ),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Score new rows with a run's model, scaling, categories and fill values."""
    if out:
        _require_free(usable_path(out, "--out"), overwrite)
    terminal.configure_logs()
    from ddpsa_actors.storage.saved_model import load_predictor

    keys = options.parsed(overrides)
    code = {key: keys.pop(key) for key in list(keys) if key.startswith("model.")}
    with redirect_stdout(sys.stderr):  # A user's model may print.
        found = load_predictor(folder, overrides=code).predictions(file, keys)
    for warning in found.warnings:
        terminal.warn(f"Warning: {warning}")
    if out:
        write_atomically(out, csv_bytes(*_table(found)), AS_UMASK_ALLOWS)
    if as_json:
        probabilities = None if found.probabilities is None else _by_row(found, found.probabilities)
        answers = {"predictions": _by_row(found, found.values), "probabilities": probabilities}
        terminal.print_json(answers | {"classes": found.classes, "warnings": found.warnings})
    else:
        terminal.say(f"{out}\n" if out else csv_text(*_table(found)).replace("\r\n", "\n"), end="")


def _require_free(out: Path, overwrite: bool) -> None:
    if out.suffix.lower() in (".xlsx", ".xls", ".parquet", ".gz", ".json") or not out.parent.is_dir():
        raise InputError(f"--out must be a CSV file in an existing folder, and {out} is not.")
    if not os.path.lexists(out):
        return
    if not (content_as_written(out) or b"").startswith(b"row,prediction"):
        refuse_to_replace([out], own=())
    if not overwrite:
        raise InputError(f"{out} exists. Choose another --out, or replace it with --overwrite.")


def _by_row(found: "Predictions", scored: Any) -> list[Any]:
    if scored.dtype.kind == "f" and not (is_finite := abs(scored) < math.inf).all():
        scored = scored.astype(object)
        scored[~is_finite] = None
    answers = iter(scored.tolist())
    return [next(answers) if is_scored else None for is_scored in found.is_scored]


def _table(found: "Predictions") -> tuple[list[str], Iterable[Iterable[Any]]]:
    columns = [("row", found.rows.tolist()), ("prediction", _by_row(found, found.values))]
    if found.probabilities is not None:
        for position, label in enumerate(found.classes):
            columns.append((f"probability of {label}", _by_row(found, found.probabilities[..., position])))
    columns += found.unread
    return [name for name, _ in columns], zip(*(cells for _, cells in columns), strict=True)
