"""A contender lives in its own process, so that it has its own environment and its own peak memory.

A job is a function that sets up its work and returns a step. Contenders take turns at their steps,
so a machine that speeds up or slows down does so for all of them.
"""

import importlib
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

Step = Callable[[], Any]


@dataclass(frozen=True)
class Job:
    python: str
    function: str
    arguments: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    answer: np.ndarray
    """What the first step returned, to check that contenders do the same work."""


def race(jobs: dict[str, Job], turns: int) -> dict[str, Measurement]:
    with tempfile.TemporaryDirectory() as folder:
        answers = {name: Path(folder, f"{number}.npy") for number, name in enumerate(jobs)}
        workers = {name: _start(job, answers[name]) for name, job in jobs.items()}
        readings = [{name: _take_turn(worker) for name, worker in workers.items()} for _ in range(turns + 1)]
        for worker in workers.values():
            worker.communicate()
        return {
            name: Measurement(
                statistics.median(turn[name][0] for turn in readings[1:]), readings[-1][name][1], np.load(answers[name])
            )
            for name in jobs
        }


def _start(job: Job, answer: Path) -> subprocess.Popen[str]:
    command = [job.python, "-m", "benchmarks.contender", job.function, json.dumps(job.arguments), str(answer)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def _take_turn(worker: subprocess.Popen[str]) -> tuple[float, int]:
    assert worker.stdin
    assert worker.stdout
    print(file=worker.stdin, flush=True)
    if not (reply := worker.stdout.readline()):
        raise SystemExit(f"{worker.args} failed")
    return tuple(json.loads(reply))


def _serve(function: str, arguments: str, answer_file: str) -> None:
    import torch

    torch.set_num_threads(1)
    replies, sys.stdout = sys.stdout, sys.stderr
    module, name = function.rsplit(".", 1)
    step = None
    for _ in sys.stdin:
        if step is None:
            step = getattr(importlib.import_module(f"benchmarks.{module}"), name)(*json.loads(arguments))
            np.save(answer_file, step())
        # A short step is repeated, so that the cache that the last contender left cold does not decide.
        times: list[float] = []
        while sum(times) < 0.25:
            began = time.perf_counter()
            step()
            times.append(time.perf_counter() - began)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        print(json.dumps([statistics.median(times), peak]), file=replies, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
