"""Adversaries and defences in words."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from ddpsa_actors.scenario.grid import label

Json = dict[str, Any]
MATRIX_HEADER = "Attack", "Defence", "Outcome", "Test", "Who sees single updates", "Bytes", "Time a round"
POISON_NOTE = (
    "An update may be poisoned, and secret sharing hides it from everyone. A norm bound stops neither a poison that is "
    "within it nor a client that adds no noise."
)
_SHOWN = 6


def cheat_rows(summary: Json) -> list[tuple[str, str]]:
    rows = [
        (
            "Cheat",
            f"{_some(each['actors'])}, {each['does']}: acted in {each['rounds']:,} of the rounds; {outcome_of(each)}",
        )
        for each in summary.get("adversaries", ())
    ]
    if honest := summary.get("honest_test"):
        pairs = (f"{name} {_number(honest[name])} to {_number(summary['test'][name])}" for name in list(honest)[:2])
        rows.append(("Damage", f"test {', '.join(pairs)}, from the same run without adversaries"))
    if summary.get("sat_out"):
        rows.append(("Damage", f"{summary['sat_out']:,} honest updates did not fit the ring, and were not sent"))
    for name, found in summary.get("defences", {}).items():
        rows.append(("Defence", f"{name} {_finding(found)}"))
    return rows


def _finding(defence: Json) -> str:
    if "rule" in defence:
        return f"took the {defence['rule']} of the updates, which names nobody"
    finding = f"objected in {_rounds(defence['caught_rounds'])}" if defence["caught_rounds"] else "found nothing wrong"
    finding += f", and named {_some(defence['accused'])}" if defence["accused"] else ""
    return finding + (f"; it admits norms up to {defence['proved_norm']:.4g}" if "proved_norm" in defence else "")


def outcome_of(adversary: Json) -> str:
    parts = [f"caught in {_rounds(adversary['caught_rounds'])}" if adversary["caught_rounds"] else "never caught"]
    if "isolated" in adversary:
        names, rounds = adversary["isolated"], adversary["isolated_rounds"]
        parts.append(f"isolated {_some(names)} in {_rounds(rounds)}" if names else "isolated nobody")
    if (rate := adversary.get("success_rate")) is not None:
        usual = adversary["honest_success_rate"]
        parts.append(f"the trigger works on {rate:.0%}" + ("" if usual is None else f", up from {usual:.0%}"))
    return "; ".join(parts)


def matrix_rows(sweep: Json, score: str | None) -> list[tuple[str, ...]]:
    """Returns a table of attack by defence for a sweep. Costs are relative to the same attack without a defence."""
    runs = [run for run in sweep["runs"] if "rounds" in run]
    if not any("adversaries" in run for run in runs):
        return []
    cells: dict[tuple[str, str], list[Json]] = defaultdict(list)
    # A variant's name stands for its attack, unless the variants set defences too.
    variants_defend = any(
        "defences" in run and not any(key.startswith("defences") for key in run["values"]) for run in runs
    )
    for run in runs:
        others = {
            key: value
            for key, value in run["values"].items()
            if not key.startswith(("seed", "defences", "adversaries"))
        }
        does = " and ".join(each["does"] for each in run.get("adversaries", ())) or "none"
        defences = [each.get("rule", name) for name, each in run.get("defences", {}).items()]
        cells[
            label(does if variants_defend else run["variant"] or does, others), " and ".join(defences) or "none"
        ].append(run)

    def cost(cell: list[Json], attack: str, table: str, key: str, unit: str, scale: float) -> str:
        own, *plain = (
            statistics.median(run[table][key] for run in each) for each in (cell, cells.get((attack, "none"))) if each
        )
        return f"{own * scale:,.1f} {unit}" + (
            f" ({own / plain[0] - 1:+.0%})" if plain and plain[0] not in (0, own) else ""
        )

    return [
        (
            attack,
            defence,
            _outcome_in(cell[0]),
            _score(cell, score),
            _who_sees_updates(cell[0]),
            cost(cell, attack, "traffic", "bytes", "kB", 1e-3),
            cost(cell, attack, "timing", "seconds_per_round", "ms", 1e3),
        )
        for (attack, defence), cell in cells.items()
    ]


def _who_sees_updates(run: Json) -> str:
    if run.get("secagg"):
        return "the server with enough clients"
    return "enough servers together" if "client>server" in run["traffic"]["bytes_by_link"] else "the parameter server"


def _outcome_in(run: Json) -> str:
    aborted = [f"{run['rounds']['aborted']:,} aborted"] * bool(run["rounds"]["aborted"])
    lost = ["no epsilon holds"] * (run["privacy"]["noise"] is not None and run["privacy"]["epsilon"] is None)
    return "; ".join([*map(outcome_of, run.get("adversaries", ())), *aborted, *lost]) or "-"


def _score(runs: list[Json], score: str | None) -> str:
    name = (score or "").partition("_")[2]
    known = [value for run in runs if (value := (run["test"] or {}).get(name)) is not None]
    return f"{name} {_number(statistics.median(known))}" if len(known) == len(runs) else "-"


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3g}"


def _rounds(rounds: list[int]) -> str:
    return f"{len(rounds):,} rounds" if len(rounds) > _SHOWN else f"round{'s' * (len(rounds) > 1)} {_some(rounds)}"


def _some(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:_SHOWN])) + f" and {len(names) - _SHOWN:,} more" * (len(names) > _SHOWN)
