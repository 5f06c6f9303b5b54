"""Prints what each bundled scenario gives when it is cut short. Takes the IDX folder or "", and any names."""

import gzip
import json
import struct
import sys
from pathlib import Path

import ddpsa_actors
from ddpsa_actors.scenario.catalog import bundled


def few_images(idx_folder, count=300):
    """A folder with the first training images, since extracting the features of all takes minutes."""
    Path("few").mkdir(exist_ok=True)
    for name, header, size in (("images-idx3", 16, 28 * 28), ("labels-idx1", 8, 1)):
        path = next(Path(idx_folder).glob(f"train-{name}-ubyte*"))
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        start = content[:4] + struct.pack(">I", count) + content[8 : header + count * size]
        Path(f"few/train-{name}-ubyte").write_bytes(start)
    return "few"


def outcome(name, idx_folder):
    scenario = ddpsa_actors.load_scenario(name)
    keys = {"training.rounds": min(scenario.training.rounds, 12)}
    has_features = getattr(scenario.model, "features", None)
    if scenario.data.source == "idx":
        if not idx_folder:
            return None
        keys = {"training.rounds": min(scenario.training.rounds, 2), "data.path": idx_folder, "seed": 0}
        if has_features:
            keys["data.path"] = few_images(idx_folder)
    if getattr(scenario.training, "warmup_rounds", None):
        keys["training.warmup_rounds"] = 1
    result = ddpsa_actors.run(ddpsa_actors.load_scenario(scenario, keys))
    found = {key: result.summary[key] for key in ("digest", "rounds", "validation", "test", "traffic")}
    found |= {"epsilon": result.privacy.observers, "history": result.history}
    # The path of a bundled file is part of the hash, and differs between two copies of the package.
    return found | ({} if scenario.data.source == "csv" or has_features else {"hash": result.summary["scenario_hash"]})


idx_folder, *names = sys.argv[1:]
outcomes = {name: outcome(name, idx_folder) for name in names or bundled()}
print(json.dumps(outcomes | {"package": ddpsa_actors.__file__}))
