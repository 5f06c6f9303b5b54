"""The names of the files that commands write, and writing them so that a crash or a full disk destroys nothing."""

import codecs
import csv
import errno
import hashlib
import io
import json
import os
import re
import shlex
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Self

from ddpsa_actors.errors import InputError, RunError, visible

FORMAT = 1
"""The format of summaries, manifests, releases, a sweep's plan, and the findings of a probe or an audit."""
CHECKPOINT_FORMAT = 6

# Any folder's
MANIFEST = ".ddpsa-manifest.json"
LOCK = ".lock"
SUCCESSOR = ".ddpsa-next"
"""A run or a sweep that is to replace an earlier one grows in this subfolder."""

# A run's
SCENARIO = "scenario.toml"
CHECKPOINT = "checkpoint.safetensors"
ROUNDS = "rounds.jsonl"
TRACE = "trace.jsonl"
MODEL = "model.safetensors"
DATA = "data.json"
LEDGER = "ledger.json"
EXCHANGE = "exchange.json"
SUMMARY = "summary.json"
TEST_CURVES = "test-curves.json"
RESULTS = SUMMARY, EXCHANGE, LEDGER, DATA, MODEL, TEST_CURVES
"""Written once the run has ended."""
VIOLATION = "violation.json"

# A release's, in the folder of its run
RELEASE = "release"
FEATURES_FILE = "features.json"
SUMS = "sums.safetensors"
CARD = "card.html"
RELEASE_FILES = tuple(f"{RELEASE}/{name}" for name in (MODEL, FEATURES_FILE, SUMS, CARD))

# A run's or a sweep's
FEATURES = "features"

# A sweep's, beside its summary
SWEEP_PLAN = "sweep.json"
RUNS_TABLE = "runs.csv"
GROUPS_TABLE = "groups.csv"
SWEEP_TABLES = RUNS_TABLE, GROUPS_TABLE, SUMMARY

# A probe's and an audit's
PROBE = "probe.json"
RECOVERED = "recovered.png"
AUDIT = "audit.json"
WHOLE_RUN_AUDIT = "audit-whole-run.json"
CANARY_AUDIT = "audit-canaries.json"
AUDITS = AUDIT, WHOLE_RUN_AUDIT, CANARY_AUDIT

# An attack's, in the folder of its run
ATTACK = "attack.json"
REFERENCES = "references"


# A report's
REPORT = "report.html"
FIGURES = "figures"
TABLES = "tables"


PARTIAL_SUFFIX, _SET_ASIDE = ".partial", ".ddpsa-old"
OWNER_ONLY, AS_UMASK_ALLOWS = 0o600, 0o666
"""Results hold losses, features and records without noise, so only their owner may read them."""
_BINARY = ".safetensors", ".png", ".pdf"


class WriteError(RunError):
    """The disk refused a write."""


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = InputError if error.errno == errno.ENAMETOOLONG else WriteError
        raise kind(f"Cannot write {path}: {error.strerror or error}.") from error


def write_atomically(path: Path, content: bytes | Iterable[bytes], mode: int = OWNER_ONLY) -> None:
    """A reader finds the old file or the new one, never a part."""
    with writing(path):
        try:
            _write_beside(path, content, mode).replace(path)
        finally:
            _beside(path).unlink(missing_ok=True)


def _beside(path: Path, suffix: str = PARTIAL_SUFFIX) -> Path:
    return path.with_name(path.name + suffix)


def _write_beside(path: Path, content: bytes | Iterable[bytes], mode: int = OWNER_ONLY) -> Path:
    (partial := _beside(path)).unlink(missing_ok=True)  # One that a crash left would keep its mode.
    partial.touch(mode)
    with partial.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())
    return partial


class Changes:
    """As a `with` block ends, these files are all written or removed, or else none is.

    Nothing gives way until every new file is whole on the disk. After that there are only renames, which can be undone.
    """

    def __init__(self) -> None:
        self._written: list[Path] = []
        self._removed: list[Path] = []

    def write(self, path: Path, content: bytes | Iterable[bytes]) -> None:
        self._written.append(path)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            _write_beside(path, content)

    def remove(self, paths: Iterable[Path]) -> None:
        self._removed += paths

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        old = [path for path in dict.fromkeys([*self._removed, *reversed(self._written)]) if os.path.lexists(path)]
        renames = [(path, _beside(path, _SET_ASIDE)) for path in old]
        renames += [(_beside(path), path) for path in self._written]
        try:
            if not failure:
                _rename_all(renames)
                remove(_beside(path, _SET_ASIDE) for path in old)
        finally:
            for path in self._written:
                with suppress(OSError):
                    _beside(path).unlink()


def _rename_all(renames: Iterable[tuple[Path, Path]]) -> None:
    with ExitStack() as undoing:
        for source, target in renames:
            with writing(target):
                source.replace(target)
            undoing.callback(target.replace, source)
        undoing.pop_all()


def chunks_of(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        yield from iter(lambda: file.read(1 << 20), b"")


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json_bytes(value))


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2, allow_nan=False) + "\n").encode()


def unused_path(wanted: Path) -> Path:
    """Returns `wanted`, or the first of name-2, name-3, ... that does not exist."""
    numbered = (wanted.with_stem(f"{wanted.stem}-{number}") for number in count(2))
    return wanted if not wanted.exists() else next(path for path in numbered if not path.exists())


def resume_command(folder: Path) -> str:
    return f"ddpsa resume {shlex.quote(str(folder))}"


def later_release_error(path: Path) -> InputError:
    return InputError(f"{path} comes from a later release. Upgrade ddpsa-actors.")


def refuse_to_replace(paths: Iterable[Path], own: Container[Path]) -> None:
    """Raises if writing `paths` would replace a file that is not known to be one that we wrote."""
    for path in paths:
        if path not in own and os.path.lexists(path):
            raise InputError(
                f"{path} is in the way: it has been edited since ddpsa wrote it, or it is someone else's. Nothing was "
                "changed. Move it, or use another folder."
            )


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with writing(path):
            path.unlink(missing_ok=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def read_json(path: Path) -> Any:
    with _reading(path):
        return json.loads(path.read_text(encoding="utf-8-sig"))


def json_lines(path: Path) -> Iterator[Any]:
    with _reading(path), path.open(encoding="utf-8-sig") as file:
        yield from (json.loads(line) for line in file if line.strip())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read: {error}") from None


def file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def content_as_written(path: Path) -> bytes | None:
    """Returns a file's content, or None if it cannot be read. A text loses any CRLF and byte order mark of a copy."""
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content if path.suffix in _BINARY else _as_plain_text(content)


def content_hash(name: str, content: bytes) -> str:
    """Returns the hash by which a file that we write is known again."""
    return hashlib.sha256(content if Path(name).suffix in _BINARY else _as_plain_text(content)).hexdigest()


def hash_as_written(path: Path) -> str | None:
    """Returns the `content_hash` of a file, or None if it cannot be read."""
    content = content_as_written(path)
    return None if content is None else content_hash(path.name, content)


def _as_plain_text(content: bytes) -> bytes:
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def csv_text(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_as_text, row) for row in (header, *rows))
    return text.getvalue()


def csv_bytes(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    return csv_text(header, rows).encode("utf-8-sig")  # Spreadsheets need the mark to read UTF-8.


def _as_text(cell: Any) -> Any:
    """A spreadsheet must not take a user's text for a formula, nor a terminal for a command."""
    if isinstance(cell, list | dict):
        cell = json.dumps(cell, ensure_ascii=False)
    if not isinstance(cell, str):
        return cell
    is_formula, cell = cell.lstrip().startswith(("=", "+", "-", "@")), visible(cell)
    return f"'{cell}" if is_formula and not re.fullmatch(r"-[0-9]+(\.[0-9]+)?(e[-+][0-9]+)?", cell) else cell


@cache
def html_templates(package: str) -> Any:
    """Returns the package's Jinja templates, in which a user's text stays text."""
    import jinja2  # Most runs write no page.

    return jinja2.Environment(
        loader=jinja2.PackageLoader(package, "."),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
