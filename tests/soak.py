"""The long search: generated federations over all modes, each under many schedules.

It takes three numbers of schedules: for the schemes with servers or without sharing, for SecAgg+, and for buffers.
"""

import itertools
import multiprocessing
import sys

import hypothesis

from ddpsa_actors.testing import buffered_federations, check, federations

SCHEDULES_EACH = 100


def drawn_federations(count, strategy):
    found = []

    @hypothesis.settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def keep(scenario):
        found.append(scenario)

    keep()
    return found


def searched(numbered):
    number, scenario = numbered
    cheats, devices = list(itertools.product([True, False], repeat=2))[number % 4]
    cheats &= scenario.sharing.scheme != "secagg" and not scenario.federation.buffer
    report = check(scenario, examples=SCHEDULES_EACH, cheats=cheats, devices=devices, overrides={"seed": number})
    return report.examples, [f"{each.invariant}: {each.detail}\n{each.to_toml()}" for each in report.violations]


if __name__ == "__main__":
    tried, violations = 0, 0
    of_servers, of_secagg, of_buffers = (int(each) // SCHEDULES_EACH for each in sys.argv[1:])
    scenarios = drawn_federations(of_servers, federations(all_modes=True)) if of_servers else []
    scenarios += drawn_federations(of_secagg, federations(("secagg",), 12, all_modes=True)) if of_secagg else []
    scenarios += drawn_federations(of_buffers, buffered_federations()) if of_buffers else []
    with multiprocessing.get_context("spawn").Pool(2) as pool:
        for examples, failures in pool.imap_unordered(searched, enumerate(scenarios)):
            tried, violations = tried + examples, violations + len(failures)
            print(*failures, f"{tried:,} schedules, {violations} violations", sep="\n", flush=True)
    sys.exit(bool(violations))
