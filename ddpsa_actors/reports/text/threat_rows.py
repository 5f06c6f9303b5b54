"""Probes and audits as rows of text. No epsilon appears without saying whether it holds."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby

from ddpsa_actors.privacy.guarantee import OBSERVERS
from ddpsa_actors.privacy.ledger import EVALUATION, STATISTICS
from ddpsa_actors.privacy.statement import SEED_NOTE, rounded_up, unverified_note
from ddpsa_actors.reports.text import Json, Rows, TextTable, rows_under
from ddpsa_actors.scenario.modes import SECRET
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of

_VERDICT_HEADER = ("Coalition", "Learns", "Exposed", "Epsilon", "Advantage")
ATTACK_HEADER = ("Coalition", "Attack", "Target", "Score", "Chance", "Detail")
_SIZE_HEADER = "Servers", "Learn", "Epsilon", "With the parameter server", "Epsilon", "Sets tried"
_NAMES_SHOWN, _MOST_SIZES_APART = 4, 12


def _verdict_rows(probe: Json) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for each in _listed(probe):
        game = each["game"]
        advantage = f"{game['advantage']:z.2f} [{game['interval'][0]:.2f}, {game['interval'][1]:.2f}]" if game else "-"
        causes = each["how"] + [f"sees {flaw}" for flaw in each["flaws"] if flaw not in each["how"]]
        causes += [f"cannot read {', '.join(each['unread'])}"] if each.get("unread") else []
        if each["learns"] == "aggregate" and (sums := each.get("sums")):
            causes.append(
                f"the sum of {_some(sums[0])}" if len(sums) == 1 else f"sums of {len(sums[0])} or more clients"
            )
        if each.get("proofs_opened") and "proofs" not in each["how"]:
            causes.append(f"{each['proofs_opened']:,} proofs seen, all masked")
        causes += ["only because of the faults: they are enough to open updates"] * is_held_off_by_faults(each)
        learns = each["learns"] + (f" ({', '.join(causes)})" if causes else "")
        rows.append((coalition_name(each), learns, _some(each["exposed_clients"]), epsilon_of(each, probe), advantage))
    return rows


def is_held_off_by_faults(verdict: Json) -> bool:
    return verdict["learns"] == "nothing" and verdict.get("has_enough_servers", False)


def epsilon_of(verdict: Json, probe: Json) -> str:
    if verdict["epsilon"] is None:
        return "unknown" if verdict.get("unread") else "none holds"
    return rounded_up(verdict["epsilon"]) + " (unverified)" * bool(probe.get("unverified"))


def _size_rows(probe: Json) -> list[tuple[str, ...]]:
    """Returns a row for each number of servers. Among many, neighbouring numbers with one verdict share a row."""
    pairs = list(zip(probe["by_size"][::2], probe["by_size"][1::2], strict=True))

    def cells(pair: tuple[Json, Json]) -> tuple[str, ...]:
        return tuple(cell for each in pair for cell in (each["learns"], epsilon_of(each, probe)))

    rows, count = [], len(pairs) - 1
    for _, group in groupby(pairs, cells if count > _MOST_SIZES_APART else id):
        alike = list(group)
        sizes = " to ".join(dict.fromkeys(str(each["servers"]) for each, _ in (alike[0], alike[-1])))
        tried = sum(each["tried"] for each, _ in alike)
        is_all = all(each["all_tried"] for pair in alike for each in pair)
        rows.append((f"{sizes} of {count}", *cells(alike[0]), f"all {tried:,}" if is_all else "not all"))
    return rows


def _listed(probe: Json) -> list[Json]:
    """Returns the coalitions that get a row of their own, which are those that no size stands for."""
    if probe.get("lists_each", True):
        return probe["coalitions"]
    return [each for each in probe["coalitions"] if "client" in map(role_of, each["members"])]


def attacked(probe: Json) -> list[Json]:
    """Returns the coalitions whose attacks are shown."""
    shown = [each["worst"] for each in probe.get("by_size", ())] + [each["members"] for each in _listed(probe)]
    return [each for each in probe["coalitions"] if each["members"] in shown]


def probe_tables(probe: Json) -> list[TextTable]:
    """Returns the verdicts on single coalitions, and those by size, whichever there are."""
    sizes = TextTable(_size_rows(probe) if "by_size" in probe else [], _SIZE_HEADER, "by-size")
    return [each for each in (TextTable(_verdict_rows(probe), _VERDICT_HEADER, "coalitions"), sizes) if each.rows]


def attack_rows(probe: Json) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for each in attacked(probe):
        results = list(each["attacks"].items())
        if own := each["adversary"]:
            results += [("your updates", own["updates"])] if own["updates"] else []
            results += [("your records", scores | {"target": client}) for client, scores in own["records"].items()]
        for name, result in results:
            if result["score"] is None:
                rows.append((coalition_name(each), name, result["target"], "unknown", "-", result["reason"]))
                continue
            spread = f" +/- {result['chance_spread']:.2f}" if "chance_spread" in result else ""
            scores = f"{result['score']:z.2f}", f"{result['chance']:z.2f}{spread}"
            rows.append((coalition_name(each), name, result.get("target", "-"), *scores, _detail(result)))
    return rows


def probe_notes(probe: Json) -> list[str]:
    notes = []
    if sizes := probe.get("by_size", []):
        notes.append("For each number of servers, the table has the worst case among the sets that were tried.")
    if not all(each["all_tried"] for each in sizes):
        notes.append(
            "There are too many sets to try all. Those tried start from the servers that hold most of one update. A "
            "size between two that learn the same takes their verdict."
        )
    notes.append(f"The verdicts come from the messages up to round {probe['rounds']}.")
    notes.append(
        f"Epsilon covers the whole run, at delta {probe['delta']:g}, even if the coalition also sees the models."
    )
    if spared := [each for each in probe["coalitions"] if is_held_off_by_faults(each) and each not in _listed(probe)]:
        notes.append(
            f"Some sets, such as {coalition_name(spared[0])}, learn nothing only because of the faults. They are "
            "enough to open updates."
        )
    without_updates = (each for each in probe["coalitions"] if each["learns"] in ("nothing", "aggregate"))
    if probe.get("has_guarantee") and any(each["epsilon"] is None for each in without_updates):
        notes.append(
            "A coalition that learned no update still has no epsilon if it could open one, or knows too much of the "
            "noise. It does if it has the parameter server under central noise, or more parties than "
            "privacy.colluding_servers or privacy.colluding_clients allows for."
        )
    if any(each["game"] for each in _listed(probe)):
        notes.append(
            "Advantage is how well it guesses which of two clients sent an amount: 0 is chance, and 1 is always right. "
            f"The intervals hold together at {probe['confidence']:.0%}."
        )
    if probe.get("unverified"):
        notes.append(unverified_note(probe["unverified"]))
        notes.append("Your classes could act otherwise in later rounds. To watch more of them, set probe.rounds.")
    if probe.get("randomness") != SECRET and any(each["epsilon"] is not None for each in probe["coalitions"]):
        notes.append(SEED_NOTE)
    if probe.get("cheating_clients"):
        notes.append(f"No epsilon holds for the clients that cheat: {_some(probe['cheating_clients'])}.")
    if any("room for two sums" in each["flaws"] for each in probe["coalitions"]):
        notes.append(
            "With so low a threshold, a cheating parameter server could ask two groups of servers for different sets "
            "and subtract. No defence stops that."
        )
    return notes


def audit_rows(audit: Json) -> Rows:
    """The findings of earlier releases lack some of the keys."""
    rows = [("Observer", audit.get("observer_name") or OBSERVERS[audit["observer"]]), ("Claim", _claim(audit, audit))]
    rows += _finding_rows("Canaries" if "canaries" in audit else "Worst case", audit, audit)
    if audit["own_data"]:
        rows += _finding_rows("Own data", audit["own_data"], audit)
    if first := audit.get("first_rounds"):
        rows += [("Early claim", _claim(first, audit)), *_finding_rows("Early rounds", first, audit)[:-1]]
    for sums in (audit[phase] for phase in (STATISTICS, EVALUATION) if phase in audit):
        name, claim = sums["phase"].capitalize(), _claim(sums, audit)
        rows += [(f"{name} claim", claim), *_finding_rows(name, sums, audit)[:-1]]
    return rows + rows_under("Set aside", audit.get("set_aside", ()))


def _claim(claim: Json, audit: Json) -> str:
    if claim["claimed_epsilon"] is None:
        return "none"
    rounds = "one round" if claim.get("rounds", 1) == 1 else f"{claim['rounds']:,} rounds"
    text = f"epsilon {rounded_up(claim['claimed_epsilon'])} for {rounds}, delta {audit['delta']:g}"
    text += f", from mu {rounded_up(claim['claimed_mu'])}" if claim.get("claimed_mu") else ""
    return text + doubt_about(audit)


def doubt_about(audit: Json) -> str:
    if audit["guaranteed"]:
        return ""
    return " (nominal; it does not hold)" if audit.get("nominal", True) else " (unverified)"


def _finding_rows(name: str, found: Json, audit: Json) -> Rows:
    bounds = {"mu": found.get("mu_lower_bound"), "epsilon": found["lower_bound"]}
    least = " and ".join(
        f"{what} is at least {_rounded_down(each)}" for what, each in bounds.items() if each is not None
    )
    texts = [f"{found['verdict']}: {least}, with {audit['confidence']:.0%} confidence"]
    if found.get("reason"):
        texts.append(found["reason"])
    if "canaries" in found:
        texts += _about_canaries(found)
    elif bounds["mu"] is None:  # A Gaussian claim is judged by its mu.
        reach = f"{found['smallest_detectable']:.3g}, and prove none above {found['largest_provable']:.3f}"
        texts.append(f"{found['trials']:,} trials a side can detect no epsilon below {reach}")
    return rows_under(name, texts)


def _about_canaries(found: Json) -> Iterator[str]:
    if found["mu_lower_bound"] is not None:
        least = _rounded_down(found["any_mechanism_bound"])
        yield f"that takes the noise to be Gaussian. For any noise, epsilon is at least {least}"
    yield (
        f"{found['right_guesses']:,} of {found['guesses']:,} guesses about {found['canaries']:,} canaries were "
        f"right. So many can prove no epsilon above {found['largest_provable']:.3g}"
    )
    if found["verdict"] != "violated":
        yield "a bound under the claim is no proof of privacy"


def _rounded_down(bound: float) -> str:
    return f"{math.floor(bound * 1000) / 1000:g}"


def coalition_name(verdict: Json) -> str:
    since = f" from round {verdict['from_round']}" if verdict["from_round"] > 1 else ""
    members, names = verdict["members"], []
    if len(members) <= _MOST_SIZES_APART:
        return ", ".join(members) + since
    # Neighbours in a run such as server-3 to server-9 have one role, and numbers that rise with their places.
    for _, group in groupby(enumerate(members), lambda each: (role_of(each[1]), _number_of(each[1]) - each[0])):
        first, *rest = (name for _, name in group)
        names.append(f"{first} to {rest[-1]}" if rest else first)
    return ", ".join(names) + since


def _number_of(actor: str) -> int:
    return 0 if actor == PARAMETER_SERVER else index_of(actor)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "-"


def _detail(result: Json) -> str:
    if result.get("has_evidence") is False:
        return "the view holds nothing of this client"
    if "tpr_at_low_fpr" in result:
        return f"AUC; TPR {result['tpr_at_low_fpr']:.2f} at FPR {result['low_fpr']:g}"
    if "isolated" in result:
        return ": ".join(filter(None, ["isolated" if result["isolated"] else "not isolated", result.get("detail")]))
    if "exact" in result:
        return f"{result['exact']} of {result['guesses']} exact"
    return str(result.get("method") or result.get("attribute") or "")
