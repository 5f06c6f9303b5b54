"""What the defences add to a large round."""

from benchmarks import report
from benchmarks.contender import Job, race

_LARGE = {
    "model.kind": "mlp",
    "model.hidden": [1000, 1000],
    "federation.clients": 100,
    "data.samples": 1000,
    "data.split": [1, 0, 0],
    "training.rounds": 2,
}
_SCHEMES = {
    "additive": {},
    "seeded": {"sharing.scheme": "seeded"},
    "2-of-3 Shamir": {"sharing.scheme": "shamir", "sharing.threshold": 2},
}


def large_round(turns: int) -> None:
    for scheme, keys in _SCHEMES.items():
        variants = {"ours": {}, **{name: {f"defences.{name}": True} for name in ("verify_sums", "same_model")}}
        results = race(
            {name: Job("whole_runs.per_round", (_LARGE | keys | more,)) for name, more in variants.items()}, turns
        )
        # On a virtual machine, the kernel's time to hand out these gigabytes varies by more than a defence costs.
        plain = results.pop("ours")
        print(f"\nTwo rounds of 100 clients and a million parameters, {scheme}: time outside the kernel")
        for name, result in results.items():
            report.figure(f"with {name}", result.user_seconds / plain.user_seconds, "x", 1.3)
