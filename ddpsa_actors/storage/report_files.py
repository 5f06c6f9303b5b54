"""A report's page and figures. Each ends with a seal, by which it is known to be ours and unedited."""

import base64
import re
from collections.abc import Mapping
from pathlib import Path

from ddpsa_actors.storage.files import (
    content_as_written,
    content_hash,
    refuse_to_replace,
    remove,
    remove_if_empty,
    write_atomically,
    writing,
)
from ddpsa_actors.storage.formats import FIGURES, REPORT

_SEAL_START = b"\n<!-- ddpsa "
# Release 75e2cd4 sealed nothing. Its page is known by this sentence, and holds each of these figures whole.
_OLD_SENTENCE = b'<p class="note">This page is not private. It shows instrument readings and validation and test'
_OLD_FIGURES = re.compile(
    "epsilon|loss|accuracy|r2|bounds|norms|noise|participation|traffic|sequence|methods|accuracy-against-epsilon"
    "|convergence|clipping-bias|coalitions|membership-roc|audit-roc|recovered"
)


def write_report(folder: Path, page: bytes, figures: Mapping[str, bytes]) -> Path:
    """In place of the folder's earlier report. `figures` is by file name."""
    files = {folder / FIGURES / name: content for name, content in figures.items()} | {folder / REPORT: page}
    unchanged = [path for path, content in files.items() if _content(path) == content]
    refuse_to_replace(files, [*report_files(folder), *unchanged])
    remove_report(folder)
    for path, content in files.items():
        with writing(path.parent):
            path.parent.mkdir(exist_ok=True)
        write_atomically(path, content + _seal(path.name, content))
    return folder / REPORT


def remove_report(folder: Path) -> None:
    """For when the results that it shows are about to change."""
    if files := report_files(folder):
        remove(files)
        remove_if_empty(folder / FIGURES)


def report_files(folder: Path) -> list[Path]:
    page = _content(folder / REPORT)
    is_old = _OLD_SENTENCE in page and page.endswith(b"</html>")

    def is_in_old_page(figure: Path) -> bool:
        embedded = b";base64," + base64.b64encode(_content(figure)) + b'"'
        return bool(_OLD_FIGURES.fullmatch(figure.stem)) and embedded in page

    figures = sorted(each for each in (folder / FIGURES).glob("*") if each.suffix in (".svg", ".png"))
    own = [each for each in figures if _is_sealed(each) or (is_old and is_in_old_page(each))]
    return own + [folder / REPORT] * (is_old or _is_sealed(folder / REPORT))


def _seal(name: str, content: bytes) -> bytes:
    """A comment in HTML and SVG. A PNG's reader stops before it."""
    return _SEAL_START + content_hash(name, name.encode() + content)[:16].encode() + b" -->\n"


def _is_sealed(path: Path) -> bool:
    sealed = _content(path)
    content = sealed.rpartition(_SEAL_START)[0]
    return sealed == content + _seal(path.name, content)


def _content(path: Path) -> bytes:
    return content_as_written(path) or b""
