"""Loading a table, beside pandas alone."""

import tempfile

from benchmarks import report
from benchmarks.contender import Job, race

_ROWS = 1_000_000


def million_rows(turns: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/rows.csv"
        race({"table": Job("loading.written", (path, _ROWS))}, 1)  # Elsewhere, since a child inherits our peak memory.
        results = race({name: Job(f"loading.by_{name}", (path,)) for name in ("ours", "pandas")}, turns)
    report.compare(f"Loading {_ROWS:,} rows of ten numbers and two words", results, {})
    ours, pandas = results.values()
    report.figure("ours over pandas.read_csv", ours.time_over(pandas), "x", 3)
    report.figure("peak memory above the libraries", ours.added_bytes / pandas.added_bytes, "x", 3)
