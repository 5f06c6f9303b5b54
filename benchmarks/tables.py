"""Loading a table beside pandas alone, and a torch Dataset beside a plain loop."""

import tempfile

from benchmarks import report
from benchmarks.contender import Job, race

_ROWS, _IMAGES = 1_000_000, 60_000


def million_rows(turns: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/rows.csv"
        race({"table": Job("loading.written", (path, _ROWS))}, 1)  # Elsewhere, since a child inherits our peak memory.
        results = race({name: Job(f"loading.by_{name}", (path,)) for name in ("ours", "pandas")}, turns)
        kinds = {"ours": "statistics", "reading": "reading", "pandas": "pandas"}
        private = race({name: Job(f"loading.by_{kind}", (path,)) for name, kind in kinds.items()}, turns)
    report.compare(f"Loading {_ROWS:,} rows of ten numbers and two words", results, {})
    ours, pandas = results.values()
    report.figure("ours over pandas.read_csv", ours.time_over(pandas), "x", 3)
    report.figure("peak memory above the libraries", ours.added_bytes / pandas.added_bytes, "x", 3)
    report.compare("The split and the private statistics of those rows", private, {})
    statistics, reading, pandas = private.values()
    report.figure("statistics over reading and checking the file", statistics.time_over(reading), "x", 2)
    report.figure("statistics over pandas.read_csv", statistics.time_over(pandas), "x", 2)


def images(turns: int) -> None:
    jobs = {name: Job(f"loading.images_by_{name}", (_IMAGES,)) for name in ("ours", "loop", "bare_loop")}
    results = race(jobs, turns)
    report.compare(f"Reading a Dataset of {_IMAGES:,} images", results, {})
    ours, loop, _ = results.values()
    report.figure("ours over a plain loop", ours.time_over(loop), "x", 1.5)
    report.figure("added memory over the tensors'", ours.added_bytes / (_IMAGES * 4 * 28 * 28), "x", 2)
