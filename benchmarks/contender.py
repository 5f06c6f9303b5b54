"""A contender lives in its own process, so that it has its own environment and its own peak memory.

Contenders take turns at their work, so a machine that speeds up or slows down does so for all of them.
"""

import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_SECONDS_PER_TURN = 0.25


class Work(NamedTuple):
    """What a job's function returns."""

    timed: Callable[[], float]
    """Does the work, and returns the seconds that count."""
    answer: np.ndarray | None = None
    """To check that contenders do the same work."""


@dataclass(frozen=True)
class Job:
    function: str
    arguments: tuple[Any, ...] = ()
    python: str = sys.executable


@dataclass(frozen=True)
class Measurement:
    turns: tuple[float, ...]
    peak_bytes: int
    added_bytes: int
    """How far the turns raised the peak."""
    user_seconds: float
    """Processor time outside the kernel, over all turns."""
    answer: np.ndarray | None

    @property
    def seconds(self) -> float:
        return statistics.median(self.turns)

    def time_over(self, other: "Measurement") -> float:
        """The median ratio, turn by turn."""
        return statistics.median(one / another for one, another in zip(self.turns, other.turns, strict=True))


def repeating(step: Callable[[], np.ndarray | None]) -> Work:
    """A short step is repeated, so that the cache that the last contender left cold does not decide."""

    def timed() -> float:
        times: list[float] = []
        while sum(times) < _SECONDS_PER_TURN:
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
        return statistics.median(times)

    return Work(timed, step())


def peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, that count starts from the size of the parent process.
    return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])


def race(jobs: dict[str, Job], turns: int) -> dict[str, Measurement]:
    processes = {name: _start(job) for name, job in jobs.items()}
    ready = {name: _ask(process) for name, process in processes.items()}
    readings = [{name: _ask(process) for name, process in processes.items()} for _ in range(turns)]
    for process in processes.values():
        process.communicate()
    results = {}
    for name, (answer, first_peak, first_user) in ready.items():
        seconds = tuple(turn[name][0] for turn in readings)
        _, peak, user = readings[-1][name]
        results[name] = Measurement(seconds, peak, peak - first_peak, user - first_user, answer and np.array(answer))
    return results


def _start(job: Job) -> subprocess.Popen[str]:
    command = [job.python, "-m", "benchmarks.contender", job.function, json.dumps(job.arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _ask(process: subprocess.Popen[str]) -> Any:
    assert process.stdin
    assert process.stdout
    print(file=process.stdin, flush=True)
    if not (reply := process.stdout.readline()):
        raise SystemExit(f"{process.args} failed")
    return json.loads(reply)


def _serve(function: str, arguments: str) -> None:
    """Answers the first line on stdin with the job's answer, and each later one with a turn."""
    replies, sys.stdout = sys.stdout, sys.stderr
    sys.stdin.readline()
    import torch

    torch.set_num_threads(1)
    module, name = function.rsplit(".", 1)
    work = getattr(importlib.import_module(f"benchmarks.{module}"), name)(*json.loads(arguments))

    def reply(value: object) -> None:
        print(json.dumps([value, peak_bytes(), os.times().user]), file=replies, flush=True)

    reply(None if work.answer is None else work.answer.tolist())
    for _ in sys.stdin:
        reply(work.timed())


if __name__ == "__main__":
    _serve(*sys.argv[1:])
