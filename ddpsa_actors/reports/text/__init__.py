"""Results as rows of text, for the terminal and the page. They need no matplotlib."""

from collections.abc import Sequence
from typing import NamedTuple


class TextTable(NamedTuple):
    rows: Sequence[Sequence[str]]
    header: Sequence[str] = ()
    name: str = ""
    """The name of its files, without a suffix."""
