"""This project beside pfl-research, Opacus and plain torch."""

from itertools import product

from benchmarks import report
from benchmarks.contender import Job, race


def rounds(peers: str, turns: int) -> None:
    for clients, count, speedup in ((3, 100, 3), (100, 10, 10), (1000, 3, 10)):
        jobs = {
            "ours": Job("rounds_ours.secret_shared", (clients, 3 * count, "closed form")),
            "ours, by autograd": Job("rounds_ours.secret_shared", (clients, count, "autograd")),
            "pfl, torch.func": Job("rounds_pfl.in_the_clear", (clients, count, "torch.func"), peers),
            "pfl, gradient by hand": Job("rounds_pfl.in_the_clear", (clients, count, "hand"), peers),
            "bare NumPy, no actors": Job("rounds_numpy.secret_shared", (clients, 3 * count)),
        }
        title = f"A round of the paper's task, {clients:,} clients"
        report.compare(title, race(jobs, turns), {"pfl, torch.func": speedup, "pfl, gradient by hand": 1})


def fedavg(peers: str, turns: int) -> None:
    for clients, images, steps in ((50, 20, 3), (200, 5, 2), (20, 100, 5), (100, 10, 1)):
        sizes = clients, images, steps, 2
        jobs = {
            "ours": Job("rounds_ours.fedavg", (*sizes, "training-rows")),
            "ours, covering all rows": Job("rounds_ours.fedavg", (*sizes, "all-rows")),
            "pfl": Job("fedavg_pfl.in_the_clear", sizes, peers),
        }
        title = f"A round of DP-FedAvg with a CNN: {clients} clients of {images} images, {steps} local steps"
        report.compare(title, race(jobs, turns), {"pfl": 2})


def clipping(peers: str, turns: int) -> None:
    for kind in ("mlp", "cnn"):
        jobs = {
            "ours": Job("clipping_ours.median_per_layer", (kind,)),
            "ours, as a user's class": Job("clipping_ours.median_per_layer", (f"own {kind}",)),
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


def lstm(peers: str, turns: int) -> None:
    for width in (32, 256):
        jobs = {
            "ours": Job("clipping_ours.flat_l2", (f"lstm-{width}",)),
            "plain backward": Job("clipping_ours.plain_backward", (f"lstm-{width}",)),
            "Opacus DPLSTM": Job("clipping_opacus.dp_lstm", (width,), peers),
        }
        report.compare(f"Clipped sum, two LSTMs of width {width}", race(jobs, turns), {"Opacus DPLSTM": 1})


def lora(peers: str, turns: int) -> None:
    for task in product(("all-MiniLM-L6-v2", "distilgpt2"), (False, True)):
        jobs = {
            "ours": Job("lora_ours.clipped_sum", task),
            "our start-up": Job("lora_ours.start_up", task),
            "plain backward": Job("lora_workloads.plain_backward", task),
            "Opacus hooks": Job("lora_opacus.hooks", task, peers),
            "Opacus ghost clipping": Job("lora_opacus.ghost", task, peers),
        }
        results = race(jobs, turns)
        report.compare(
            f"Clipped sum, LoRA on {_described(*task)}", results, {"Opacus hooks": 1, "Opacus ghost clipping": 1}
        )
        ours, start_up, plain, *modes = results.values()
        report.figure("ours over plain backward", ours.time_over(plain), "x", 1.25)
        report.figure(
            "peak memory over Opacus's least", ours.peak_bytes / min(each.peak_bytes for each in modes), "x", 1.3
        )
        report.figure("start-up in rounds", start_up.time_over(ours), "x", 3)


def lora_round(turns: int) -> None:
    for task in (("small", False), ("small", True)):
        jobs = {"ours": Job("lora_ours.whole_round", task), "plain": Job("lora_workloads.plain_backward", task)}
        results = race(jobs, turns)
        report.compare(f"A round of four clients of 20 records, LoRA on a BERT: {_described(*task)}", results, {})
        report.figure("ours over plain backward", results["ours"].time_over(results["plain"]), "x", 1.25)


def _described(name: str, has_dropout: bool) -> str:
    return f"{name}, {'with' if has_dropout else 'without'} dropout"


def local_steps(turns: int) -> None:
    for kind, speedup in (("mlp", 2), ("cnn", 1)):
        jobs = {
            "ours": Job("local_steps.ours", (kind,)),
            "ours, as a user's class": Job("local_steps.ours", (f"own {kind}",)),
            "plain loop": Job("local_steps.plain_loop", (kind,)),
        }
        report.compare(f"DP-FedAvg, {kind}: 5 local steps of 50 clients", race(jobs, turns), {"plain loop": speedup})
