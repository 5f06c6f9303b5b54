"""Prints what runs, probes and audits give for seeded combinations of the modes of f4fdcfa, or their refusal."""

import json
import random
import sys
from dataclasses import asdict

import ddpsa_actors
from ddpsa_actors.threats import audit, probe

GAUSSIAN = {"privacy.noise_multiplier": 2.0, "privacy.delta": 1e-5}
LAPLACE = {"privacy.epsilon_per_round": 1.0}
PS = "parameter-server"


def cheating(*cheats):
    return {"adversaries": [{"actors": [actor], "does": does, **keys} for actor, does, keys in cheats]}


def any_of(key, *values):
    return [{key: value} for value in values]


CHOICES = [
    [
        LAPLACE,
        {"privacy.epsilon_total": 5.0},
        LAPLACE | {"privacy.mechanism": "discrete-laplace"},
        GAUSSIAN | {"privacy.mechanism": "gaussian"},
        GAUSSIAN | {"privacy.mechanism": "gaussian", "privacy.bands": 2},
        GAUSSIAN | {"privacy.mechanism": "skellam"},
        {"privacy.mechanism": "none"},
    ],
    any_of("clipping.method", "static", "static", "median", "private-quantile", "normalize", "none"),
    [{}, {}, *any_of("privacy.noise", "distributed", "central", "servers")],
    [{}, {}, {"privacy.unit": "client"}],
    [{}, {}, {}, {"training.local_steps": 2}, {"training.sample_rate": 0.5}],
    [{}, {}, *any_of("sharing.scheme", "seeded", "none"), {"sharing.scheme": "shamir", "sharing.threshold": 2}],
    [{}, {}, {}, *any_of("sharing.bits", 16, 40)],
    [{}, {}, {}, *any_of("defences", {"verify_sums": True}, {"same_model": True})],
    [{}, {}, {"model.kind": "mlp", "model.hidden": [3]}],
    [
        *[{}] * 3,
        {"federation.clients_per_round": 3, "federation.min_clients": 2},
        {"federation.clients_per_round": 2, "federation.cohorts": "cyclic"},
        {"federation.client_rate": 0.7, "federation.min_clients": 0},
    ],
    [
        *[{}] * 2,
        {"network": {"loss": 0.03, "duplicate": 0.2, "jitter_ms": 500}},
        {"network": {"loss": 0.1, "retries": 2}, "devices": [{"share": 0.5, "uplink_mbps": 0.01, "ms_per_record": 1}]},
    ],
    [
        *[{}] * 8,
        cheating(("client-1", "scale", {"factor": 1e12})),
        cheating(("client-1", "flip-labels", {}), ("client-1", "scale", {"rounds": [2]})),
        cheating(("client-1", "skip-noise", {})),
        cheating(("server-1", "tamper", {"rounds": [2]})),
        cheating((PS, "split-models", {"target": "client-0", "factor": 0})),
        cheating((PS, "split-sets", {"target": "client-0"})),
        *(cheating((each, "disrupt", {})) for each in ("client-1", "server-1", PS)),
    ],
]
BASE = {"data.samples": 80, "training.rounds": 3, "federation.clients": 4, "probe.trials": 20}


def outcome(keys, number):
    scenario = ddpsa_actors.load_scenario({"clipping": {"method": "static"}}, keys)
    as_written = scenario.to_toml()
    if scenario.privacy.mechanism == "skellam" and hasattr(scenario.privacy, "amplification"):
        scenario = ddpsa_actors.load_scenario(scenario, {"privacy.amplification": "generic"})  # As in f4fdcfa.
    result = ddpsa_actors.run(scenario, overrides={"observe.invariants": True})
    compared_apart = "timing", "privacy", "warnings", "scenario_hash"
    found = {key: each for key, each in result.summary.items() if key not in compared_apart}
    found |= {"history": result.history, "toml": as_written, "warnings": len(result.warnings)}
    found["scenario_hash"] = ddpsa_actors.load_scenario({"clipping": {"method": "static"}}, keys).fingerprint()
    found["privacy"] = asdict(result.privacy) | {"notes": len(result.privacy.notes), "warnings": None}
    if number % 3 == 0:
        members = [[PS, "client-3"], *[[PS, "server-1", "server-2"], ["server-0", "server-1"]] * bool(scenario.servers)]
        found["probe"] = [asdict(each) for each in probe(scenario, members).coalitions]
    if number % 7 == 0:
        found["audit"] = asdict(audit(scenario, 60, whole_run=number % 2 == 0).worst_case)
    return found


def outcome_or_error(keys, number):
    try:
        return outcome(keys, number)
    except ddpsa_actors.DdpsaError as error:
        return type(error).__name__


dice, outcomes = random.Random(0), {}
for number in range(int(sys.argv[1])):
    keys = BASE | {"seed": number} | {key: each for choices in CHOICES for key, each in dice.choice(choices).items()}
    keys |= {} if keys.get("sharing.scheme") == "none" else {"federation.servers": 4}
    outcomes[json.dumps(keys)] = outcome_or_error(keys, number)
print(json.dumps(outcomes | {"package": ddpsa_actors.__file__}))
