"""What a sweep returns."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ddpsa_actors.presenting import Presentable
from ddpsa_actors.storage.history import Curves, curves_in
from ddpsa_actors.studies.analysis import grouped, run_records

Json = dict[str, Any]


class SweepResult(Presentable, dict[str, Any]):
    """This is the dict that `ddpsa sweep --json` prints: its "runs", and their "groups" over seeds."""

    _view_name = "SweepView"

    def __init__(
        self, summary: Any = (), scenarios: Mapping[str, str] | None = None, folder: Path | None = None
    ) -> None:
        super().__init__(summary)
        self.folder = folder
        self._scenarios, self._curves = scenarios or {}, dict[str, Curves]()

    def __repr__(self) -> str:
        try:
            return super().__repr__()
        except (LookupError, TypeError, ValueError):  # Its owner has changed it, as a dict may be.
            return dict.__repr__(self)

    def _without_folder(self) -> "SweepResult":
        """Reads all that the plots need from the folder, which is about to go."""
        runs = {run["folder"]: run for run in self["runs"]}
        for group in (each for each in self["groups"] if each["folders"]):
            self._curves_of([runs[name] for name in group["folders"]])
        self.folder = None
        return self

    def _curves_of(self, runs: Sequence[Json]) -> Curves:
        key = " ".join(run["folder"] for run in runs)
        if key not in self._curves and self.folder:
            self._curves[key] = curves_in(self.folder, runs)
        return self._curves[key]

    def _records(self) -> list[Json]:
        """A sweep that chooses also says which runs won, and what that cost."""
        records = {id(run): record for run, record in zip(self["runs"], run_records(self["runs"]), strict=True)}
        for group, runs in zip(self["groups"], grouped(self["runs"], without=["seed"]), strict=True):
            for run in runs if group["best"] is not None else ():
                records[id(run)] |= {"best": group["best"], "epsilon_with_tuning": group.get("epsilon_with_tuning")}
        return list(records.values())
