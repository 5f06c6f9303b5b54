"""Writes what only f4fdcfa and later can: runs with defences, devices, a cheat and features, and saved findings."""

import contextlib
import json
import subprocess
import sys
import threading
from pathlib import Path

import ddpsa_actors
from ddpsa_actors.studies import report

Path("frozen.py").write_text("from torch import nn\ndef build(): return nn.Sequential(nn.Linear(2, 3), nn.Tanh())")
KEYS = {
    "data.samples": 120,
    "model.features": "frozen.py:build",
    "training.rounds": 8,
    "network": {"jitter_ms": 700, "duplicate": 0.3, "loss": 0.05, "retries": 2},
    "devices": [{"share": 0.5, "uplink_mbps": 0.05, "downlink_mbps": 0.05}],
    "defences": {"verify_sums": True, "same_model": True},
    "adversaries": [{"actors": ["server-1"], "does": "disrupt"}],
    "faults": [{"kind": "delay", "actor": "client-0", "delay_ms": 9000, "rounds": [3, 4]}],
}


class Stopper(ddpsa_actors.Observer):
    def round_ended(self, record):
        if record["round"] == 4:
            stop.set()


scenario, stop = ddpsa_actors.load_scenario("paper-static", KEYS), threading.Event()
summary = ddpsa_actors.run(scenario, out="run", trace=True).summary
with contextlib.suppress(ddpsa_actors.Interrupted):
    ddpsa_actors.run(scenario, out="stopped-run", trace=True, observers=[Stopper()], stop=stop)
probe = ["probe", "paper-static", "--set=training.rounds=2", "--set=probe.trials=20", "--out=found"]
subprocess.run([sys.executable, "-m", "ddpsa_actors", *probe], check=True, capture_output=True)
report("run")
report("found")
print(json.dumps({"summary": summary, "probe": probe, "package": ddpsa_actors.__file__}))
