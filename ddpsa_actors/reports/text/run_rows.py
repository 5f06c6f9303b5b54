"""A run in words, with its adversaries and defences. No epsilon appears without saying whether it holds."""

import json
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from ddpsa_actors.privacy.guarantee import observer_in_words
from ddpsa_actors.privacy.ledger import TRAINING
from ddpsa_actors.privacy.statement import rounded_up
from ddpsa_actors.reports.text import Json, Rows, figure, first_few, rows_under
from ddpsa_actors.scenario.grid import label
from ddpsa_actors.scenario.modes import ALL_ROWS, SECRET
from ddpsa_actors.storage.journals import share_left_out

SIMULATION = "This is a simulation and not for publication, because its randomness follows from the seed."
_IN_FULL = "The whole statement is in --json and in the report."
MATRIX_HEADER = "Attack", "Defence", "Outcome", "Test", "Who sees single updates", "Bytes", "Time a round"
POISON_NOTE = (
    "An update may be poisoned, and secret sharing hides it from everyone. A norm bound stops neither a poison that is "
    "within it nor a client that adds no noise."
)
_SHOWN = 6


def is_simulation(*summaries: Json) -> bool:
    """Says whether any of these runs drew from the seed."""
    return any(each["privacy"].get("randomness") != SECRET for each in summaries if "privacy" in each)


def run_rows(summary: Json) -> Rows:
    rounds, traffic, timing = summary["rounds"], summary["traffic"], summary["timing"]
    stopped = f"; stopped at the validation {rounds['stopped_by']}" if rounds["stopped_by"] else ""
    partial = f" ({rounds['with_clients_left_out']:,} without some clients)" if rounds["with_clients_left_out"] else ""
    rows = [("Rounds", f"{rounds['completed']:,} completed{partial}, {rounds['aborted']:,} aborted{stopped}")]
    split = "test" if summary["test"] else "validation"
    if summary[split]:
        metrics = (f"{name} {figure(summary[split][name])}" for name in _metrics_of(summary, split))
        rows.append((split.capitalize(), ", ".join(metrics)))
    if missing := summary.get("missing"):
        rows.append(("Missing", f"{missing['filled_cells']:,} cells filled, {missing['dropped_rows']:,} rows dropped"))
    if secagg := summary.get("secagg"):
        rows.append(("SecAgg+", f"{secagg['neighbours']:,} neighbours, threshold {secagg['threshold']:,}"))
    rows += _chosen_rows(summary["privacy"]) + _cheat_rows(summary)
    rows += [("Undefined", each) for each in undefined_notes(summary, split)]
    rows += [("Warning", warning) for warning in summary.get("warnings", ())]
    rows += _privacy_rows(summary["privacy"])
    values = f"{traffic['values_per_client_round']:,} values per client per round"
    rows.append(("Traffic", f"{values}, {traffic['bytes']:,} bytes in all"))
    wall = f"{timing['wall_seconds']:.1f} s ({1000 * timing['seconds_per_round']:,.2f} ms a round)"
    rows.append(("Time", f"{wall}; {timing['virtual_seconds']:,.1f} s of virtual time"))
    rows += _staleness_rows(summary.get("updates_by_staleness")) + _device_rows(summary)
    return [*rows, ("Digest", summary["digest"])]


def _metrics_of(summary: Json, split: str) -> list[str]:
    """One that has neither a value nor a reason does not apply to the task."""
    reasons = summary.get("undefined", {})
    return [name for name, value in summary[split].items() if value is not None or f"{split}.{name}" in reasons]


def _chosen_rows(privacy: Json) -> Rows:
    chosen = ", ".join(f"{key} = {json.dumps(value)}" for key, value in privacy.get("chosen", {}).items())
    return [("Chosen", chosen)] if chosen else []


def _device_rows(summary: Json) -> Rows:
    if "devices" not in summary:
        return []
    total = sum(summary["seconds_by_phase"].values())
    phases = ", ".join(f"{phase} {time / total:.0%}" for phase, time in summary["seconds_by_phase"].items() if time)
    rows = [("Phases", phases or "no virtual time"), ("Left out", left_out_by_device([summary]))]
    return rows + [("In the model", included_by_device([summary]))] * ("updates_by_staleness" in summary)


def _staleness_rows(counts: list[int] | None) -> Rows:
    if not counts:
        return []
    mean = sum(steps * count for steps, count in enumerate(counts)) / sum(counts)
    return [("Staleness", f"{mean:.3g} steps on average and {len(counts) - 1:,} at most, over {sum(counts):,} updates")]


def _by_device(runs: list[Json]) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for run in runs:
        for name, counts in run["devices"].items():
            totals[name].update(counts)
    return totals


def left_out_by_device(runs: list[Json]) -> str:
    return ", ".join(f"{name} {share_left_out(each):.0%}" for name, each in _by_device(runs).items()) or "-"


def included_by_device(runs: list[Json]) -> str:
    """Returns each class's part of the updates that were summed. A synchronous round has all that it left in."""
    counts = {name: each.get("included", each["invited"] - each["left_out"]) for name, each in _by_device(runs).items()}
    return ", ".join(f"{name} {count / (sum(counts.values()) or 1):.0%}" for name, count in counts.items()) or "-"


def undefined_notes(summary: Json, prefix: str) -> list[str]:
    """Says why metrics under this path of the summary are null, in one sentence for each place and reason."""
    names = defaultdict(list)
    for path, reason in summary.get("undefined", {}).items():
        if path.startswith(prefix):
            place, _, name = path.rpartition(".")
            site = (summary.get("by_client") or {}).get(place.removeprefix("by_client."), {}).get("site", place)
            names[site, reason].append(name)
    return [
        f"No {', '.join(each)}{f' for {place}' * bool(place)}: {reason}." for (place, reason), each in names.items()
    ]


def site_table(summary: Json) -> tuple[list[str], list[list[str]]]:
    """Returns the header, and each site's test metrics."""
    names = _metrics_of(summary, "test")
    rows = [
        [site["site"], client, f"{site['records']:,}", *(figure(site[name], 3) for name in names)]
        for client, site in summary["by_client"].items()
    ]
    return ["Site", "Client", "Test records", *names], rows


def privacy_headline(privacy: Json) -> str:
    if privacy["epsilon"] is not None:
        cost = f"epsilon {rounded_up(privacy['epsilon'])}, delta {privacy['delta']:g}"
        claim = f"{cost} per {privacy['unit']}, against {observer_in_words(privacy['against'], privacy)}"
        return claim if privacy["guaranteed"] else f"unverified claim: {claim}"
    if privacy["nominal_epsilon"] is not None:
        return f"none guaranteed; the nominal epsilon of {rounded_up(privacy['nominal_epsilon'])} does not hold"
    return "none guaranteed"


def _privacy_rows(privacy: Json, in_full: bool = False) -> Rows:
    notes = privacy["notes"] if in_full else privacy.get("in_short", ())
    rows = rows_under("Privacy", [privacy_headline(privacy), *notes])
    if privacy["epsilon"] is not None and not in_full:
        rows.append(("", _IN_FULL))
    if privacy.get("covers") == ALL_ROWS:  # A simulation on public data is not meant for publication anyway.
        reasons = privacy["not_publishable"]
        rows += rows_under("Publishable", ["no" if reasons else "yes", *reasons])
    return rows


def budget_rows(privacy: Json, in_full: bool = False) -> Rows:
    rows = _privacy_rows(privacy, in_full) + _chosen_rows(privacy)
    if privacy["noise"] is None:
        return rows
    spent, rate = privacy.get("spent", {}), privacy["sampling_rate"]
    doubt = " (unverified)" if privacy.get("unverified") else ""
    name, level = privacy["mechanism"], f"multiplier {privacy['noise_multiplier']:.4g}"
    if per_round := privacy["epsilon_per_round"]:
        caveat = " before sampling" if rate < 1 else ""
        has_steps = privacy["nominal_epsilon"] * spent.get(TRAINING, 1) > 1.5 * per_round * privacy["rounds_charged"]
        span = "local step" if has_steps else "round"
        level += f", epsilon {rounded_up(per_round)} a {span}{caveat}"
        level += " (nominal; it does not hold)" if privacy["epsilon"] is None else doubt
    rows.append(("Noise", f"{privacy['noise']} {name[:1].upper()}{name[1:]}, {level}"))
    rows.append(("Charged", f"{privacy['rounds_charged']:,} of the rounds to a client, at sampling rate {rate:.4g}"))
    if len(spent) > 1 and privacy["epsilon"] is not None:
        rows.append(("Shares", ", ".join(f"{phase} {share:.0%}" for phase, share in spent.items())))
    if privacy["epsilon"] is not None:
        epsilons = ", ".join(f"{name} {rounded_up(each)}" for name, each in privacy["accountants"].items())
        rows.append(("Accountants", epsilons + doubt))
        for number, (observer, epsilon) in enumerate(privacy["observers"].items()):
            holds = "no guarantee" if epsilon is None else f"epsilon {rounded_up(epsilon)}{doubt}"
            rows.append(("" if number else "Observers", f"{holds} against {observer_in_words(observer, privacy)}"))
    return rows


def _cheat_rows(summary: Json) -> Rows:
    rows = []
    for each in summary.get("adversaries", ()):
        who = f"{first_few(each['actors'], _SHOWN)}, {each['does']}"
        rows.append(("Cheat", f"{who}: acted in {each['rounds']:,} of the rounds; {_outcome_of(each)}"))
    if honest := summary.get("honest_test"):
        pairs = (f"{name} {figure(honest[name], 3)} to {figure(summary['test'][name], 3)}" for name in list(honest)[:2])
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
    finding += f", and named {first_few(defence['accused'], _SHOWN)}" if defence["accused"] else ""
    return finding + (f"; it admits norms up to {defence['proved_norm']:.4g}" if "proved_norm" in defence else "")


def _outcome_of(*seeds: Json) -> str:
    """Takes one adversary's record from each seed of a setting."""
    caught = [each["caught_rounds"] for each in seeds]
    parts = [f"caught in {_rounds(*caught)}" if any(caught) else "never caught"]
    if isolating := [each for each in seeds if "isolated" in each]:
        names = list(dict.fromkeys(name for each in isolating for name in each["isolated"]))
        rounds = _rounds(*(each["isolated_rounds"] for each in isolating))
        parts.append(f"isolated {first_few(names, _SHOWN)} in {rounds}" if names else "isolated nobody")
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
    rows: list[tuple[str, ...]] = []
    for (attack, defence), cell in cells.items():
        undefended = cells.get((attack, "none"), cell)
        size = _cost(cell, undefended, lambda run: run["traffic"]["bytes"], 1e-3, "kB")
        time = _cost(cell, undefended, lambda run: run["timing"]["seconds_per_round"], 1e3, "ms")
        rows.append((attack, defence, _outcome_in(cell), _score(cell, score), _who_sees_updates(cell[0]), size, time))
    return rows


def _cost(runs: list[Json], undefended: list[Json], of_run: Callable[[Json], float], scale: float, unit: str) -> str:
    own, plain = statistics.median(map(of_run, runs)), statistics.median(map(of_run, undefended))
    change = "" if plain in (0, own) else f" ({own / plain - 1:+.0%})"
    return f"{own * scale:,.1f} {unit}{change}"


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
    return f"{name} {figure(statistics.median(known), 3)}" if len(known) == len(runs) else "-"


def _rounds(first: list[int], *others: list[int]) -> str:
    if len(first) > _SHOWN or any(each != first for each in others):
        counts = list(map(len, (first, *others)))
        return f"{_range(counts)} round{'s' * (max(counts) > 1)}"
    return f"round{'s' * (len(first) > 1)} {first_few(first, _SHOWN)}"


def _range(values: Sequence[float], style: str = ",") -> str:
    return " to ".join(dict.fromkeys(format(each, style) for each in (min(values), max(values))))
