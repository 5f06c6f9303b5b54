"""Sweeps, the Dask back end, and reports."""

from ddpsa_actors.studies.report.page import report
from ddpsa_actors.studies.sweeping import resume_sweep, sweep

__all__ = ["report", "resume_sweep", "sweep"]
