"""The judges of a run. They need no Hypothesis."""
