"""Prints what each bundled scenario gives when it is cut short. Takes the IDX folder or "", and any names."""

import json
import sys

import ddpsa_actors
from ddpsa_actors.scenario.catalog import bundled


def outcome(name, idx_folder):
    scenario = ddpsa_actors.load_scenario(name)
    keys = {"training.rounds": min(scenario.training.rounds, 12)}
    if scenario.data.source == "idx":
        if not idx_folder:
            return None
        keys = {"training.rounds": min(scenario.training.rounds, 2), "data.path": idx_folder}
    result = ddpsa_actors.run(ddpsa_actors.load_scenario(scenario, keys))
    found = {key: result.summary[key] for key in ("digest", "rounds", "validation", "test", "traffic")}
    found |= {"epsilon": result.privacy.observers, "history": result.history}
    # The path of a bundled table is part of the hash, and differs between two copies of the package.
    return found | ({} if scenario.data.source == "csv" else {"hash": result.summary["scenario_hash"]})


idx_folder, *names = sys.argv[1:]
outcomes = {name: outcome(name, idx_folder) for name in names or bundled()}
print(json.dumps(outcomes | {"package": ddpsa_actors.__file__}))
