"""The judges of a run that hold under any protocol. They need no Hypothesis."""
