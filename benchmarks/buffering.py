"""Buffered rounds beside synchronous ones: the wall time of an update, and the tuning behind `wait-or-buffer`."""

import logging
import math
import multiprocessing
import random
import statistics
import threading
from operator import itemgetter

import ddpsa_actors
from benchmarks import report
from benchmarks.contender import Job, Work, race

CLIENTS, AT_WORK, TRIES, FINALISTS, SWEEPS = 6000, 600, 100, 8, 2
PART_IN_TIME = {2500: 0.45, 3000: 0.45, 6500: 0.72, 7500: 0.72, 20500: 0.84}
"""The part of the invitations that are answered within each deadline."""
STEPS = {
    "deadline": list(PART_IN_TIME),
    "passes": [1, 2, 3, 4],
    "bands": [1, 4, 16],
    "momentum": [0.0, 0.3, 0.5, 0.7],
    "size": [25, 50, 100, 150, 200, 300, 400, AT_WORK],
}


def drawn_setting(generator, is_buffered):
    setting = {"deadline": generator.choice([2500, 6500, 20500]), "passes": generator.choice(STEPS["passes"])}
    setting["bands"] = generator.choice(STEPS["bands"])
    setting["rate"] = float(f"{math.exp(generator.uniform(math.log(0.1), math.log(3))):.2g}")
    setting["momentum"] = generator.choice([0.0, 0.0, 0.5])
    if not is_buffered:
        return setting | {"size": generator.choice([100, 200, 300, 400, AT_WORK])}
    return setting | {
        "size": generator.choice([25, 50, 100, 150, 200]),
        "at_work": generator.choice([200, 400, AT_WORK]),
    }


def keys_of(setting):
    deadline, passes, size = setting["deadline"], setting["passes"], setting["size"]
    keys = {"federation.deadline_ms": deadline, "privacy.bands": setting["bands"]}
    keys |= {"training.learning_rate": setting["rate"], "training.momentum": setting["momentum"]}
    if "at_work" not in setting:
        return keys | {"federation.clients_per_round": size, "training.rounds": passes * CLIENTS // size}
    keys |= {"federation.buffer": size, "federation.concurrency": max(size, setting["at_work"])}
    keys |= {"federation.max_participations": passes, "federation.cohorts": "random"}
    return keys | {"training.rounds": int(passes * CLIENTS * PART_IN_TIME[deadline] / size)}


class GivesUp(ddpsa_actors.Observer):
    def __init__(self, seconds):
        self.seconds, self.event = seconds, threading.Event()

    def round_ended(self, record):
        if record["virtual_seconds"] > self.seconds:
            self.event.set()


def seconds_to_target(setting, seed, most=150):
    logging.disable(logging.WARNING)
    keys, patience = keys_of(setting) | {"sweep": {}}, GivesUp(most)
    try:
        result = ddpsa_actors.run(
            "wait-or-buffer", overrides=keys, seed=seed, observers=[patience], stop=patience.event
        )
    except ddpsa_actors.Interrupted:
        return math.inf
    return result.timing.virtual_seconds if result.rounds.stopped_by else math.inf


def medians(pool, settings, most=150):
    seconds = pool.starmap(seconds_to_target, [(each, seed, most) for each in settings for seed in (101, 102, 103)], 1)
    return [statistics.median(seconds[start : start + 3]) for start in range(0, len(seconds), 3)]


def refined(pool, best):
    """Tries the other values of one key at a time, and keeps each gain."""
    (least,) = medians(pool, [best])
    for key in [*STEPS, "rate"] * SWEEPS:
        values = STEPS.get(key) or [float(f"{best['rate'] * each:.2g}") for each in (0.6, 0.8, 1.25, 1.6)]
        others = [best | {key: each} for each in values if each != best[key]]
        least, best = min([(least, best), *zip(medians(pool, others, least), others, strict=True)], key=itemgetter(0))
    return least, best


def tuning():
    """Gives both schedules one search: random settings on one seed, the best on three more, and then `refined`."""
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for is_buffered in (False, True):
            generator = random.Random(0)
            tried = [drawn_setting(generator, is_buffered) for _ in range(TRIES)]
            first = pool.starmap(seconds_to_target, [(each, 100) for each in tried], 1)
            finalists = [tried[place] for place in sorted(range(TRIES), key=first.__getitem__)[:FINALISTS]]
            seconds, best = refined(
                pool, min(zip(medians(pool, finalists), finalists, strict=True), key=itemgetter(0))[1]
            )
            print(f"{seconds:.1f} s", keys_of(best), flush=True)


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


if __name__ == "__main__":
    tuning()
