"""A person as the unit: accuracy on two public tables, and a round beside the record-level round on the same rows."""

import logging

import numpy as np
import pandas as pd

import ddpsa_actors
from benchmarks import report
from benchmarks.contender import Job, Work, race
from benchmarks.public_tables import WITH_PEOPLE
from benchmarks.untuned import runs_on

_SEEDS = 9
_ROWS, _COLUMNS = 20_000, 30
_LEAST_AUCS = 0.824, 0.673


def accuracy() -> None:
    print(f"\nTest AUC at epsilon 1 for each person, as the median of {_SEEDS} seeds")
    for table, least in zip(WITH_PEOPLE, _LEAST_AUCS, strict=True):
        ours = np.median([each.auc for each in runs_on(table, _SEEDS, {})])
        (plain,) = runs_on(table, 1, {"privacy.mechanism": "none"})
        print(f"  {table.name:<16}{ours:.3f}, and {plain.auc:.3f} without noise   {report.verdict(ours, least)}")


def rounds_of(kind: str, shape: str, is_by_person: bool) -> Work:
    """People have one to nine rows, or else one has 100,000 and the others one."""
    draw = np.random.default_rng(0)
    ids = (
        np.arange(_ROWS).repeat(draw.integers(1, 10, _ROWS))[:_ROWS]
        if shape == "even"
        else np.arange(-100_000, _ROWS).clip(0)
    )
    table = pd.DataFrame(draw.normal(size=(len(ids), _COLUMNS))).add_prefix("x")
    table = table.assign(y=draw.integers(2, size=len(ids)), id=ids, site=ids % 4)
    data = {"target": "y", "client_column": "site", "split": [1, 0, 0]}
    scenario = {
        "data": data | ({"person_column": "id"} if is_by_person else {"ignore": ["id"]}),
        "model": {"kind": kind},
        "training": {"rounds": 100 if (kind, shape) == ("linear", "even") else 10},
        "privacy": {"epsilon_total": 1, "delta": 1e-5},
    }
    logging.disable(logging.WARNING)
    return Work(lambda: ddpsa_actors.run(scenario, data=table, seed=0).timing.seconds_per_round)


def speed(turns: int) -> None:
    print("\nA round by person, over the round by record on the same rows")
    for shape in ("even", "one giant"):
        for kind in ("linear", "mlp"):
            jobs = {unit: Job("persons.rounds_of", (kind, shape, unit == "person")) for unit in ("person", "record")}
            person, record = race(jobs, turns).values()
            report.figure(f"{kind}, {shape} ({1000 * record.seconds:.1f} ms): time", person.time_over(record), "x", 1.3)
            report.figure("  peak memory", person.peak_bytes / record.peak_bytes, "x", 1.3)
