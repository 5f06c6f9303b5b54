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
            f"{_some(each['actors'])}, {each['does']}: acted in {each['rounds']:,} of the rounds; {_outcome_of(each)}",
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


def _outcome_of(*seeds: Json) -> str:
    """Takes one adversary's record from each seed of a setting."""
    caught = [each["caught_rounds"] for each in seeds]
    parts = [f"caught in {_rounds(*caught)}" if any(caught) else "never caught"]
    if isolating := [each for each in seeds if "isolated" in each]:
        names = list(dict.fromkeys(name for each in isolating for name in each["isolated"]))
        rounds = _rounds(*(each["isolated_rounds"] for each in isolating))
        parts.append(f"isolated {_some(names)} in {rounds}" if names else "isolated nobody")
    if rates := [rate for each in seeds if (rate := each.get("success_rate")) is not None]:
        usual = [rate for each in seeds if (rate := each.get("honest_success_rate")) is not None]
        spread = f" ({_range(rates, '.0%')})" if len(set(rates)) > 1 else ""
        before = f", up from {statistics.median(usual):.0%}" if usual else ""
        parts.append(f"the trigger works on {statistics.median(rates):.0%}{spread}{before}")
    return "; ".join(parts)


def matrix_rows(sweep: Json, score: str | None) -> list[tuple[str, ...]]:
    """Returns a table of attack by defence for a sweep. Costs are relative to the same attack without a defence."""
    runs = [run for run in sweep["runs"] if "rounds" in run]
    if not any("adversaries" in run for run in runs):
        return []
    cells = _cells(runs)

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
            _outcome_in(cell),
            _score(cell, score),
            _who_sees_updates(cell[0]),
            cost(cell, attack, "traffic", "bytes", "kB", 1e-3),
            cost(cell, attack, "timing", "seconds_per_round", "ms", 1e3),
        )
        for (attack, defence), cell in cells.items()
    ]


def _cells(runs: list[Json]) -> dict[tuple[str, str], list[Json]]:
    """Groups runs by attack and defence. The runs of one cell differ only in their seeds."""
    # A variant's name stands for its attack, unless the variants set defences too.
    variants_defend = any(
        "defences" in run and not any(key.startswith("defences") for key in run["values"]) for run in runs
    )
    kinds: dict[tuple[str, str], list[Json]] = defaultdict(list)
    for run in runs:
        others = {
            key: value
            for key, value in run["values"].items()
            if not key.startswith(("seed", "defences", "adversaries"))
        }
        does = " and ".join(each["does"] for each in run.get("adversaries", ())) or "none"
        defences = [each.get("rule", name) for name, each in run.get("defences", {}).items()]
        attack = label(does if variants_defend else run["variant"] or does, others)
        kinds[attack, " and ".join(defences) or "none"].append(run)
    cells: dict[tuple[str, str], list[Json]] = defaultdict(list)
    for (attack, defence), alike in kinds.items():
        settings = [{"variant": run["variant"], **run["values"], "seed": None} for run in alike]
        varied = {key for each in settings for key in each | settings[0] if each.get(key) != settings[0].get(key)}
        for run, setting in zip(alike, settings, strict=True):
            own = {key: value for key, value in setting.items() if key in varied}
            defending = {key: own.pop(key) for key in list(own) if key.startswith("defences")}
            name = None if f"defences.{defence}" in defending else defence
            cells[label(attack, own), label(name, defending)].append(run)
    return cells


def _who_sees_updates(run: Json) -> str:
    if run.get("secagg"):
        return "the server with enough clients"
    return "enough servers together" if "client>server" in run["traffic"]["bytes_by_link"] else "the parameter server"


def _outcome_in(runs: list[Json]) -> str:
    parts = [_outcome_of(*seeds) for seeds in zip(*(run.get("adversaries", ()) for run in runs), strict=True)]
    if any(aborted := [run["rounds"]["aborted"] for run in runs]):
        parts.append(f"{_range(aborted)} aborted")
    if any(run["privacy"]["noise"] is not None and run["privacy"]["epsilon"] is None for run in runs):
        parts.append("no epsilon holds")
    return "; ".join(parts) or "-"


def _score(runs: list[Json], score: str | None) -> str:
    name = (score or "").partition("_")[2]
    known = [value for run in runs if (value := (run["test"] or {}).get(name)) is not None]
    return f"{name} {_number(statistics.median(known))}" if len(known) == len(runs) else "-"


def _number(value: float | None) -> str:
    return "undefined" if value is None else f"{value:.3g}"


def _rounds(first: list[int], *others: list[int]) -> str:
    if len(first) > _SHOWN or any(each != first for each in others):
        counts = list(map(len, (first, *others)))
        return f"{_range(counts)} round{'s' * (max(counts) > 1)}"
    return f"round{'s' * (len(first) > 1)} {_some(first)}"


def _range(values: Sequence[float], style: str = ",") -> str:
    return " to ".join(dict.fromkeys(format(each, style) for each in (min(values), max(values))))


def _some(names: Sequence[object]) -> str:
    return ", ".join(map(str, names[:_SHOWN])) + f" and {len(names) - _SHOWN:,} more" * (len(names) > _SHOWN)
