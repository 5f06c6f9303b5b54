"""What every result can do at a prompt and in a notebook. The work is in `reports`, which is loaded on first use."""

from typing import Any, ClassVar

from ddpsa_actors.lazy import class_in


class Presentable:
    """A result prints as a few lines, shows its tables in a notebook, and gives its numbers and its plots."""

    _view_name: ClassVar[str]

    def __repr__(self) -> str:
        return self._view().headline()

    def _repr_html_(self) -> str:
        return self._view().html()

    def to_frame(self) -> Any:
        """Returns a pandas DataFrame with one row for each round, run, coalition, finding, attack or message."""
        return self._view().frame()

    @property
    def plots(self) -> list[str]:
        """Returns the names that `plot` takes, which are those of the figures in the report."""
        return list(self._view().plots)

    def plot(self, name: str, ax: Any = None) -> Any:
        """Draws one of `plots` on the matplotlib Axes `ax`, or on a new figure one column wide. Returns the Axes."""
        return self._view().plot(name, ax)

    def _view(self) -> Any:
        return class_in("reports", f"views:{self._view_name}")(self)
