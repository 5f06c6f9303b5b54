"""What a report is made of."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from matplotlib.axes import Axes

from ddpsa_actors.reports.text import TextTable


@dataclass(frozen=True)
class Plot:
    name: str
    """Its file name, without a suffix."""
    caption: str
    draw: Callable[[Axes], None]
    """It draws on one Axes, which may be part of a user's figure, and touches nothing else."""
    is_wide: bool = False
    """Whether it takes the whole width of the page. Its file for a paper still fits one column."""
    height: float | None = 2.3
    """Its height in inches, without a legend below it. With None, it follows from the labels of the rows."""


@dataclass(frozen=True)
class Section:
    title: str
    tables: Sequence[TextTable] = ()
    plots: Sequence[Plot] = ()
    notes: Sequence[str] = ()
