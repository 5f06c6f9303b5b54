"""Measures every figure of docs/evidence.md. Time and peak memory are ratios between contenders that agree."""

import argparse

from benchmarks import (
    against_peers,
    attacks,
    audits,
    buffering,
    commands,
    defences,
    experiments,
    large_round,
    persons,
    poisoning,
    protocols,
    scaling,
    tables,
    untuned,
)

TIMED = {
    "commands": lambda options: commands.cold_starts(-(-options.turns // 2)),
    "rounds": lambda options: against_peers.rounds(options.peers, options.turns),
    "fedavg": lambda options: against_peers.fedavg(options.peers, -(-options.turns // 2)),
    "clipping": lambda options: against_peers.clipping(options.peers, options.turns),
    "lstm": lambda options: against_peers.lstm(options.peers, -(-options.turns // 2)),
    "lora": lambda options: against_peers.lora(options.peers, -(-options.turns // 2)),
    "lora-round": lambda options: against_peers.lora_round(2 * options.turns),
    "local-steps": lambda options: against_peers.local_steps(options.turns),
    "paper-round": lambda options: experiments.paper_round(options.turns),
    "large-round": lambda options: large_round.against_its_parts(options.turns),
    "defences": lambda options: defences.large_round(-(-options.turns // 2)),
    "secagg": lambda options: protocols.secagg_round(options.turns),
    "shamir": lambda options: protocols.shamir_splitting(-(-options.turns // 3)),
    "proof": lambda options: protocols.norm_proof(options.turns),
    "canaries": lambda options: audits.canaries(-(-options.turns // 3)),
    "tables": lambda options: tables.million_rows(options.turns),
    "dataset": lambda options: tables.images(options.turns),
    "untuned-speed": lambda options: untuned.speed(options.turns),
    "persons-speed": lambda options: persons.speed(-(-options.turns // 2)),
    "buffer-speed": lambda options: buffering.speed(-(-options.turns // 2)),
    "tenfold": lambda options: scaling.tenfold(),
    "populations": lambda options: scaling.populations(),
    "million": lambda options: scaling.million_clients(),
    "probe": lambda options: scaling.many_servers(),
    "report": lambda options: scaling.long_reports(),
    "workers": lambda options: scaling.workers(),
}
"""These need an idle machine."""
SEEDED = {
    "paper": lambda options: experiments.paper(),
    "small-budgets": lambda options: experiments.small_budgets(),
    "fashion-mnist": lambda options: experiments.fashion_mnist(),
    "correlated": lambda options: experiments.sweeps("dp-ftrl-tuned-rivals"),
    "bits": lambda options: experiments.narrow_rings(),
    "protocols": lambda options: experiments.sweeps("one-server-or-many", "deployment"),
    "buffering": lambda options: experiments.sweeps("wait-or-buffer"),
    "cheats": lambda options: experiments.sweeps("cheats-by-defence", "poisoning"),
    "poisoning": lambda options: poisoning.accuracies(),
    "inversion": lambda options: attacks.inversion(),
    "membership": lambda options: attacks.membership(),
    "audits": lambda options: audits.lower_bounds(),
    "canary-bounds": lambda options: audits.canary_bounds(),
    "untuned": lambda options: untuned.accuracy(),
    "untuned-seeds": lambda options: untuned.worst_seeds(),
    "untuned-budgets": lambda options: untuned.other_budgets(),
    "persons": lambda options: persons.accuracy(),
}
PARTS = TIMED | SEEDED

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peers", default=".venv-peers/bin/python", help="a Python with benchmarks/peers.txt")
    parser.add_argument("--turns", type=int, default=5, help="how often each peer takes its turn")
    options = parser.parse_args()
    for part in options.only:
        PARTS[part](options)
