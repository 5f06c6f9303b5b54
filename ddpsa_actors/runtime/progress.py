"""Progress bars. They show on a terminal only, and one console lets a bar stand inside another's work."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

bar_console: "ContextVar[Console | None]" = ContextVar("bar_console", default=None)


def with_progress(steps: Sequence[int], label: str) -> Iterable[int]:
    from rich.console import Console
    from rich.progress import track

    console = bar_console.get() or Console(stderr=True)
    return track(steps, label, console=console, transient=True, refresh_per_second=4, disable=not console.is_terminal)
