"""This project beside itself: larger, longer, and on more processes."""

import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks import report
from benchmarks.contender import Job, Measurement, race

Keys = dict[str, Any]
_TURNS = 3
_MEASURABLE_BYTES = 5e6
"""A smaller run fits in memory that the process already holds."""


def _federation(clients: int, rounds: int, cohort: int | None = None) -> Keys:
    keys = {"federation.clients": clients, "data.samples": 10 * clients, "training.rounds": rounds}
    return keys | ({"federation.clients_per_round": cohort} if cohort else {})


def _mlp(width: int) -> Keys:
    """With about width ** 2 parameters."""
    return {"model.kind": "mlp", "model.hidden": [width, width]}


def _wide(parameters: int) -> Keys:
    return _mlp(round(parameters**0.5)) | _federation(20, 1) | {"data.samples": 1000, "sharing.scheme": "seeded"}


_GROWING: dict[str, tuple[int, Callable[[int], Keys]]] = {
    "clients": (5000, lambda clients: _federation(clients, 4)),
    "rounds": (500, lambda rounds: {"training.rounds": rounds}),
    "records": (100_000, lambda records: _mlp(64) | {"data.samples": records, "training.rounds": 3}),
    "parameters": (1_000_000, _wide),
}


def _whole(keys: Keys) -> Job:
    return Job("whole_runs.from_start_to_end", (keys,))


def _per_round(keys: Keys, workers: int | None = None) -> Job:
    """Without a validation split, which would grow with the data."""
    return Job("whole_runs.per_round", (keys | {"data.split": [1, 0, 0]}, workers))


def _alone(job: Job) -> Measurement:
    return race({"only": job}, 1)["only"]


def tenfold() -> None:
    for what, (size, keys_at) in _GROWING.items():
        small, large = race({"small": _whole(keys_at(size)), "large": _whole(keys_at(10 * size))}, _TURNS).values()
        print(f"\nFrom {size:,} {what} to {10 * size:,}: {small.seconds:.2f} s to {large.seconds:.2f} s, ", end="")
        print(f"{small.added_bytes / 1e6:.0f} MB to {large.added_bytes / 1e6:.0f} MB above the libraries")
        report.figure("time", large.time_over(small), "x", 12)
        # What the kernel takes to hand out fresh memory varies twentyfold on a virtual machine.
        report.figure("time outside the kernel", large.user_seconds / small.user_seconds, "x", 12)
        report.figure("peak memory", large.peak_bytes / small.peak_bytes, "x", 12)
        if small.added_bytes > _MEASURABLE_BYTES:
            report.figure("peak memory above the libraries", large.added_bytes / small.added_bytes, "x", 12)
        if what == "parameters":
            report.figure("peak memory of 20 clients with seeded shares", large.peak_bytes / 1e9, " GB", 4)


def populations() -> None:
    large = _alone(_whole(_federation(100_000, 200, cohort=1000)))
    print(f"\n100,000 clients, a cohort of 1,000, 200 rounds: {large.seconds:.0f} s")
    report.figure("peak memory", large.peak_bytes / 1e9, " GB", 0.6)

    sizes = {"few": _federation(100, 500, cohort=10), "many": _federation(10_000, 500, cohort=10)}
    few, many = race({name: _per_round(keys) for name, keys in sizes.items()}, 3 * _TURNS).values()
    print(f"\nA cohort of 10 from 100 clients, then 10,000: {1000 * few.seconds:.2f} and {1000 * many.seconds:.2f} ms")
    report.figure("time per round", many.time_over(few), "x", 1.5)

    peaks = _alone(Job("whole_runs.peaks_by_round", (_federation(100, 2000),))).answer
    print(f"\n2,000 rounds of 100 clients: {peaks[199] / 1e6:.1f} MB after 200, {peaks[-1] / 1e6:.1f} MB at the end")
    report.figure("peak memory", peaks[-1] / peaks[199], "x", 1.02)


def workers() -> None:
    keys = _mlp(256) | {"federation.clients": 8, "data.samples": 200_000, "training.rounds": 5}
    here, *spread = race({f"{count}": _per_round(keys, count) for count in (None, 1, 2)}, _TURNS).values()
    print(f"\nA round of an MLP on 200,000 records, 8 clients: {here.seconds:.2f} s in one process")
    for count, each in enumerate(spread, 1):
        if (each.answer != here.answer).any():
            raise SystemExit(f"--workers {count} gives another digest")
        print(f"  --workers {count}: {each.seconds:.2f} s, {here.time_over(each):.2f}x as fast, the same digest")


def million_clients() -> None:
    def one_round(clients: int) -> Job:
        return _whole(_federation(clients, 1) | {"data.samples": 3 * clients, "sharing.digits": 6})

    few, many = race({"few": one_round(1000)}, 9 * _TURNS)["few"], _alone(one_round(1_000_000))
    print(f"\nOne round of 1,000 clients, then of a million: {few.seconds:.3f} and {many.seconds:.0f} s")
    report.figure("time per client", many.seconds / few.seconds / 1000, "x", 1.5)
    report.figure("peak memory", many.peak_bytes / 1e9, " GB", 3)


def many_servers() -> None:
    keys = {"federation.servers": 100, "sharing.scheme": "shamir", "sharing.threshold": 50, "training.rounds": 20}
    probes = {name: Job("whole_runs.probed", (keys, name == "by size")) for name in ("by size", "all")}
    rounds, probe, every = race({"rounds": _whole(keys), **probes}, 1).values()
    print(f"\n20 rounds of 50-of-100 Shamir, and a probe by size: {rounds.seconds:.1f} and {probe.seconds:.1f} s")
    report.figure(f"time over that of --all ({every.seconds:.1f} s)", probe.time_over(every), "x", 0.5)
    report.figure("time", probe.time_over(rounds), "x", 10)


def long_reports() -> None:
    peaks = []
    for rounds in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as folder:
            _alone(Job("whole_runs.saved", ({"training.rounds": rounds, "data.samples": 100}, folder)))
            peaks.append(_alone(Job("whole_runs.reported", (folder,))).peak_bytes)
    print(f"\nA report on 10,000 rounds, then on 100,000: {peaks[0] / 1e6:.0f} and {peaks[1] / 1e6:.0f} MB")
    report.figure("peak memory", peaks[1] / peaks[0], "x", 1.05)
