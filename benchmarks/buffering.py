"""Buffered rounds beside synchronous ones: the wall time of an update, and the tuning behind `wait-or-buffer`."""

import logging
import math
import multiprocessing
import random
import statistics
import threading

import ddpsa_actors
from benchmarks import report
from benchmarks.contender import Job, Work, race

CLIENTS, AT_WORK, TRIES, FINALISTS = 6000, 600, 100, 8
PART_IN_TIME = {2500: 0.45, 6500: 0.72, 20500: 0.84, 60500: 0.88}
"""Each deadline is just long enough for one more class of phone."""
GIVE_UP_SECONDS = 150


def drawn_keys(generator, is_buffered):
    """Both schedules get the same choices, and the same number of tries."""
    deadline, passes = generator.choice(list(PART_IN_TIME)[:3]), generator.choice([1, 2, 3, 4])
    keys = {
        "federation.deadline_ms": deadline,
        "privacy.bands": generator.choice([1, 4, 16]),
        "training.learning_rate": float(f"{math.exp(generator.uniform(math.log(0.1), math.log(3))):.2g}"),
        "training.momentum": generator.choice([0.0, 0.0, 0.5]),
    }
    if not is_buffered:
        cohort = generator.choice([100, 200, 300, 400, AT_WORK])
        return keys | {"federation.clients_per_round": cohort, "training.rounds": passes * CLIENTS // cohort}
    buffer = generator.choice([25, 50, 100, 150, 200])
    keys |= {"federation.buffer": buffer, "federation.concurrency": generator.choice([200, 400, AT_WORK])}
    keys |= {"federation.max_participations": passes, "federation.cohorts": "random"}
    return keys | {"training.rounds": int(passes * CLIENTS * PART_IN_TIME[deadline] / buffer)}


class GivesUp(ddpsa_actors.Observer):
    def __init__(self):
        self.event = threading.Event()

    def round_ended(self, record):
        if record["virtual_seconds"] > GIVE_UP_SECONDS:
            self.event.set()


def seconds_to_target(keys, seed):
    logging.disable(logging.WARNING)
    patience = GivesUp()
    try:
        result = ddpsa_actors.run(
            "wait-or-buffer", overrides=keys | {"sweep": {}}, seed=seed, observers=[patience], stop=patience.event
        )
    except ddpsa_actors.Interrupted:
        return math.inf
    return result.timing.virtual_seconds if result.rounds.stopped_by else math.inf


def tuning():
    """Tries random settings on one seed, and then the best of them on three more."""
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for is_buffered in (False, True):
            generator = random.Random(0)
            tried = [drawn_keys(generator, is_buffered) for _ in range(TRIES)]
            first = pool.starmap(seconds_to_target, [(keys, 100) for keys in tried], 1)
            best = [tried[place] for place in sorted(range(TRIES), key=first.__getitem__)[:FINALISTS]]
            again = [pool.starmap(seconds_to_target, [(keys, seed) for seed in (101, 102, 103)], 1) for keys in best]
            for seconds, keys in sorted(zip(map(statistics.median, again), map(str, best), strict=True)):
                print(f"{seconds:.1f} s", keys, flush=True)


def updates_of(kind, shape, is_buffered):
    """Returns the work of 1,000 clients in sums of 100. Its result is the wall time of one update."""
    scenario = {
        "data": {"samples": 20_000, "split": [1, 0, 0]},
        "model": {"kind": "mlp", "hidden": [2000]} if kind == "mlp" else {},
        "federation": {"clients": 1000} | ({"buffer": 100} if is_buffered else {"clients_per_round": 100}),
        "training": {"rounds": 100 if kind == "linear" else 30},
        "clipping": {"method": "static"},
        "privacy": {"mechanism": "gaussian", "noise_multiplier": 1.0, "delta": 1e-5, "noise": "servers"},
    }
    if shape == "phones":
        scenario["network"] = {"jitter_ms": 50}
        scenario["devices"] = [{"share": 0.5, "ms_per_record": 5}, {"share": 0.5, "ms_per_record": 30}]

    logging.disable(logging.WARNING)
    return Work(lambda: ddpsa_actors.run(scenario, seed=0).timing.seconds_per_round / 100)


def speed(turns):
    print("\nA buffered update over a synchronous one, among 1,000 clients")
    for shape in ("equal devices", "phones"):
        for kind in ("linear", "mlp"):
            jobs = {name: Job("buffering.updates_of", (kind, shape, name == "buffer")) for name in ("buffer", "wait")}
            buffer, wait = race(jobs, turns).values()
            report.figure(f"{kind}, {shape} ({1e6 * wait.seconds:.0f} µs)", buffer.time_over(wait), "x", 1.5)
