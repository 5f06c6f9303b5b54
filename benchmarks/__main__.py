"""Prints each comparison as a table of ratios, after checking that the contenders agree."""

import argparse
import sys

import numpy as np

from benchmarks.contender import Job, Measurement, race


def show(title: str, results: dict[str, Measurement], agreeing: list[str]) -> None:
    ours = results["ours"]
    for name in agreeing:
        error = np.abs(results[name].answer - ours.answer).max() / np.abs(ours.answer).max()
        if not error < 1e-3:
            raise SystemExit(f"{title}: {name} differs from ours by {error:.2g}")
    print(f"\n{title}")
    for name, each in results.items():
        time = f"{1000 * each.seconds:9.2f} ms {each.seconds / ours.seconds:7.2f}x ours"
        memory = f"{each.peak_bytes / 1e6:7.0f} MB {each.peak_bytes / ours.peak_bytes:5.2f}x ours"
        print(f"  {name:<28}{time} {memory}", flush=True)


def clipping(peers: str, turns: int) -> None:
    for kind in ("mlp", "cnn"):
        jobs = {
            "ours": Job(sys.executable, "clipping_ours.median_per_layer", (kind,)),
            "plain backward": Job(sys.executable, "clipping_ours.plain_backward", (kind,)),
            "Opacus hooks": Job(peers, "clipping_opacus.median_per_layer", (kind,)),
        }
        show(f"Clipped sum, {kind}, median L1 per layer", race(jobs, turns), ["Opacus hooks"])
        jobs = {
            "ours": Job(sys.executable, "clipping_ours.flat_l2", (kind,)),
            "Opacus ghost clipping": Job(peers, "clipping_opacus.ghost", (kind,)),
        }
        show(f"Clipped sum, {kind}, one L2 bound", race(jobs, turns), ["Opacus ghost clipping"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", required=True, help="the Python of an environment with benchmarks/peers.txt")
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    clipping(arguments.peers, arguments.turns)
