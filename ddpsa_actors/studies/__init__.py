"""Sweeps and their statistics."""

from typing import TYPE_CHECKING

from ddpsa_actors.lazy import lazy_names

if TYPE_CHECKING:
    from ddpsa_actors.reports.page import report
    from ddpsa_actors.studies.sweeping import SweepResult, resume_sweep, sweep

__all__ = ["SweepResult", "report", "resume_sweep", "sweep"]
__getattr__ = lazy_names(
    __name__,
    {"reports.page": ["report"], "studies.sweeping": ["SweepResult", "resume_sweep", "sweep"]},
)
