"""This project beside pfl-research and Opacus."""

from benchmarks import report
from benchmarks.contender import Job, race


def rounds(peers: str, turns: int) -> None:
    for clients, count, speedup in ((3, 100, 3), (100, 10, 10), (1000, 3, 10)):
        jobs = {
            "ours": Job("rounds_ours.secret_shared", (clients, 3 * count, "closed form")),
            "ours, by autograd": Job("rounds_ours.secret_shared", (clients, count, "autograd")),
            "pfl, torch.func": Job("rounds_pfl.in_the_clear", (clients, count, "torch.func"), peers),
            "pfl, gradient by hand": Job("rounds_pfl.in_the_clear", (clients, count, "hand"), peers),
        }
        title = f"A round of the paper's task, {clients:,} clients"
        report.compare(title, race(jobs, turns), {"pfl, torch.func": speedup, "pfl, gradient by hand": 1})


def clipping(peers: str, turns: int) -> None:
    for kind in ("mlp", "cnn"):
        jobs = {
            "ours": Job("clipping_ours.median_per_layer", (kind,)),
            "plain backward": Job("clipping_ours.plain_backward", (kind,)),
            "Opacus hooks": Job("clipping_opacus.median_per_layer", (kind,), peers),
        }
        results = race(jobs, 2 * turns)
        report.compare(f"Clipped sum, {kind}, median L1 per layer", results, {"Opacus hooks": 1.7})
        if kind == "mlp":
            report.figure("ours over plain backward", results["ours"].time_over(results["plain backward"]), "x", 1.3)
        jobs = {
            "ours": Job("clipping_ours.flat_l2", (kind,)),
            "Opacus ghost clipping": Job("clipping_opacus.ghost", (kind,), peers),
        }
        report.compare(f"Clipped sum, {kind}, one L2 bound", race(jobs, turns), {"Opacus ghost clipping": 1})
