"""The long search: generated federations over all modes, each under many schedules. Takes their total number."""

import itertools
import multiprocessing
import sys

import hypothesis

from ddpsa_actors.testing import check, federations

SCHEDULES_EACH = 100


def drawn_federations(count):
    found = []

    @hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(federations(all_modes=True))
    def keep(scenario):
        found.append(scenario)

    keep()
    return found


def searched(numbered):
    number, scenario = numbered
    cheats, devices = list(itertools.product([True, False], repeat=2))[number % 4]
    report = check(scenario, examples=SCHEDULES_EACH, cheats=cheats, devices=devices, overrides={"seed": number})
    return report.examples, [f"{each.invariant}: {each.detail}\n{each.to_toml()}" for each in report.violations]


if __name__ == "__main__":
    tried, violations = 0, 0
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for examples, failures in pool.imap_unordered(
            searched, enumerate(drawn_federations(int(sys.argv[1]) // SCHEDULES_EACH))
        ):
            tried, violations = tried + examples, violations + len(failures)
            print(*failures, f"{tried:,} schedules, {violations} violations", sep="\n", flush=True)
    sys.exit(bool(violations))
