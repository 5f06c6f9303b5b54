"""Writes an interrupted run and sweep whose sampled Skellam noise is calibrated by the generic bound."""

import contextlib
import json
import threading

import ddpsa_actors
from ddpsa_actors.studies import sweep

STUDY = {
    "extends": "dp-sgd",
    "data": {"samples": 300},
    "training": {"rounds": 6},
    "privacy": {"mechanism": "skellam"},
    "sweep": {"seed": [0, 1]},
}


class Stopper(ddpsa_actors.Observer):
    def round_ended(self, record):
        if record["round"] == 2:
            stop.set()


stop = threading.Event()
digests = [run["digest"] for run in sweep(STUDY, "sweep")["runs"]]
with contextlib.suppress(ddpsa_actors.Interrupted):
    ddpsa_actors.run(STUDY, out="stopped-run", observers=[Stopper()], stop=stop)
with contextlib.suppress(ddpsa_actors.Interrupted):
    sweep(STUDY, "stopped-sweep", stop=stop)
print(json.dumps({"study": STUDY, "digests": digests, "package": ddpsa_actors.__file__}))
