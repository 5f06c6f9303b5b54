"""This project beside its releases, whose code comes from the git history."""

import io
import subprocess
import tempfile
import zipfile
from dataclasses import replace

from benchmarks import report
from benchmarks.contender import Job, race

# The clients, the rounds of one turn, and the release that was fastest at that size.
_SIZES = (3, 300, "75e2cd4"), (100, 60, "f4fdcfa"), (1000, 10, "f4fdcfa")


def rounds(turns: int) -> None:
    for clients, count, release in _SIZES:
        with tempfile.TemporaryDirectory() as released:
            archive = subprocess.check_output(["git", "archive", "--format=zip", release, "ddpsa_actors"])
            zipfile.ZipFile(io.BytesIO(archive)).extractall(released)
            job = Job("rounds_ours.secret_shared", (clients, count, "closed form"))
            results = race({"ours": job, release: replace(job, package_root=released)}, 2 * turns)
        report.compare(f"A round of the paper's task, {clients:,} clients", results, {})
        report.figure(f"ours over {release}", results["ours"].time_over(results[release]), "x", 1)
