"""This project beside its last release, whose code comes from the git history."""

import io
import subprocess
import tempfile
import zipfile
from dataclasses import replace

from benchmarks import report
from benchmarks.contender import Job, race

RELEASE = "75e2cd4"


def rounds(turns: int) -> None:
    with tempfile.TemporaryDirectory() as released:
        archive = subprocess.check_output(["git", "archive", "--format=zip", RELEASE, "ddpsa_actors"])
        zipfile.ZipFile(io.BytesIO(archive)).extractall(released)
        for clients, count, most in ((3, 300, 1.1), (100, 60, 1.1), (1000, 10, 2 / 3)):
            job = Job("rounds_ours.secret_shared", (clients, count, "closed form"))
            results = race({"ours": job, RELEASE: replace(job, package_root=released)}, 2 * turns)
            report.compare(f"A round of the paper's task, {clients:,} clients", results, {})
            report.figure(f"ours over {RELEASE}", results["ours"].time_over(results[RELEASE]), "x", most)
