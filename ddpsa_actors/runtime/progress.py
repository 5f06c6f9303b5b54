"""Progress bars, on a terminal and in a notebook. Anywhere else, nothing is shown."""

import html
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from ddpsa_actors.runtime.observer import Observer

if TYPE_CHECKING:
    from rich.console import Console

Advance = Callable[..., None]
"""It takes any of the keywords `completed`, `total` and `note`."""
bar_console: "ContextVar[Console | None]" = ContextVar("bar_console", default=None)
_SECONDS_BETWEEN_UPDATES = 0.25


class RoundProgress(Observer):
    def __init__(self, advance: Advance) -> None:
        self._advance = advance

    def started(self, simulation: Any) -> None:
        self._simulation = simulation
        self._advance(completed=simulation.round, total=simulation.scenario.training.rounds)

    def round_ended(self, record: dict[str, Any]) -> None:
        loss = (record["validation"] or {}).get("loss")
        fields: dict[str, Any] = {} if loss is None else {"note": f"validation loss {loss:.3g}"}
        if self._simulation.is_finished:  # It may stop early.
            fields["total"] = record["round"]
        self._advance(completed=record["round"], **fields)


def with_progress(steps: Sequence[int], label: str) -> Iterator[int]:
    if advance := notebook_bar(label):
        for completed, step in enumerate(steps):
            advance(completed=completed, total=len(steps))
            yield step
        advance(completed=len(steps))
        return
    from rich.console import Console
    from rich.progress import track

    console = bar_console.get() or Console(stderr=True)
    yield from track(
        steps, label, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal
    )


def notebook_bar(label: str) -> Advance | None:
    """Returns a bar in the current cell, or None outside a notebook. Unlike rich's own, it needs no widgets."""
    ipython = sys.modules.get("IPython")
    return _NotebookBar(label).advance if hasattr(ipython and ipython.get_ipython(), "kernel") else None


class _NotebookBar:
    def __init__(self, label: str) -> None:
        self._label, self._shown_at = label, 0.0
        self._fields: dict[str, Any] = {"completed": 0, "total": 0, "note": ""}
        self._handle: Any = None

    def advance(self, **fields: Any) -> None:
        self._fields |= fields
        completed, total, note = self._fields.values()
        if completed < total and time.monotonic() < self._shown_at + _SECONDS_BETWEEN_UPDATES:
            return
        self._shown_at, text = time.monotonic(), f"{self._label} {completed:,}/{total:,} {note}".rstrip()
        bar = f'<progress value="{completed}" max="{total}"></progress> {html.escape(text)}'
        content = {"text/plain": text, "text/html": bar}
        if self._handle:
            self._handle.update(content, raw=True)
        else:
            self._handle = sys.modules["IPython"].display.display(content, raw=True, display_id=True)
