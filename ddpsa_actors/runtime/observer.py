"""Watching a run from outside, as the progress bars do."""

import html
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar

from ddpsa_actors.runtime.messages import Envelope, Message


class Observer:
    """An observer watches a run from outside. Override the hooks that you need, and pass an instance in `observers=`.

    It must not change what it is shown. It sees more than any party does, so nothing that it keeps is private.
    """

    _sees_every_sum: ClassVar[bool] = False
    """Whether it watches the sums outside training too. `started` is then called for each of those."""

    def started(self, simulation: Any) -> None:
        """Is called before a run begins or resumes. `simulation.scenario` and `simulation.setup` describe it."""

    def sent(self, envelope: Envelope) -> None:
        """Is called when a message leaves its sender."""

    def delivered(self, envelope: Envelope) -> None:
        """Is called when a message reaches a mailbox, which a duplicated message does twice."""

    def lost(self, envelope: Envelope, reason: str) -> None:
        """Is called when a message that was sent will never reach its mailbox, with the reason in words."""

    def ignored(self, actor: str, message: Message, reason: str) -> None:
        """Is called when a message is dropped as "late", "repeated", "unexpected" or "malformed"."""

    def crashed(self, actor: str, round: int) -> None:
        """Is called when an actor goes down for the rest of a round."""

    def measured(self, actor: str, event: object) -> None:
        """Is called with an event from inside an actor, such as an `Update`, a `ServerNoise` or an `Outcome`.

        An event is in no message, so no other party sees it.
        """

    def round_ended(self, record: dict[str, Any]) -> None:
        """Is called when a round is over, with its line of rounds.jsonl."""


class Collector(Observer):
    """A collector is an observer of every run. A call per message would cost more than a small client's whole round."""

    def sent_together(self, envelopes: Sequence[Envelope]) -> None:
        """Is called in place of `sent`, with one or more messages of one instant and each sender's side by side."""


class Hooks:
    """This lists, for each hook, the observers that override it, so that an unused hook costs nothing."""

    def __init__(self, observers: Iterable[Observer]) -> None:
        self.attach(observers)

    def attach(self, observers: Iterable[Observer]) -> None:
        """Puts these observers in place of the earlier ones."""
        self._observers = list(observers)
        self.started = self._overriding("started")
        self.sent = self._overriding("sent")
        self.sent_together = self._overriding("sent_together")
        self.delivered = self._overriding("delivered")
        self.lost = self._overriding("lost")
        self.ignored = self._overriding("ignored")
        self.crashed = self._overriding("crashed")
        self.measured = self._overriding("measured")
        self.round_ended = self._overriding("round_ended")

    def _overriding(self, hook: str) -> list[Callable[..., None]]:
        unused = getattr(Collector, hook)
        return [getattr(each, hook) for each in self._observers if getattr(type(each), hook, unused) is not unused]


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
