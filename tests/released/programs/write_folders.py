"""Writes runs and sweeps, finished and not, on the files in ./in."""

import contextlib
import json
import threading

import ddpsa_actors
from ddpsa_actors.studies import report, sweep

KEYS = {
    "data": {"source": "csv", "path": "in/t.csv", "target": "y"},
    "model": {"kind": "custom", "factory": "in/mine.py:build"},
    "training.rounds": 8,
    "stopping.patience": 50,
    "network": {"jitter_ms": 1500, "duplicate": 0.3, "client_dropout": 0.1},
    "sharing": {"scheme": "seeded"},
}


class Stopper(ddpsa_actors.Observer):
    def round_ended(self, record):
        if record["round"] == 4:
            stop.set()


scenario, stop = ddpsa_actors.load_scenario("paper-static", KEYS), threading.Event()
grid = scenario.settings() | {"sweep": {"seed": [0, 1]}}
summary = ddpsa_actors.run(scenario, out="run", trace=True).summary
digests = [each["digest"] for each in sweep(grid, "sweep")["runs"]]
report("run")
report("sweep")
with contextlib.suppress(ddpsa_actors.Interrupted):
    ddpsa_actors.run(scenario, out="stopped-run", trace=True, observers=[Stopper()], stop=stop)
stop.clear()
with contextlib.suppress(ddpsa_actors.Interrupted):
    sweep(grid, "stopped-sweep", stop=stop, on_progress=lambda ended, total: ended and stop.set())
print(json.dumps({"summary": summary, "digests": digests, "package": ddpsa_actors.__file__}))
