"""Probes and audits as rows of text. No epsilon appears without saying whether it holds."""

import math
from collections.abc import Sequence
from typing import Any

from ddpsa_actors.privacy.guarantee import OBSERVERS
from ddpsa_actors.privacy.ledger import EVALUATION, STATISTICS
from ddpsa_actors.privacy.statement import SEED_NOTE, rounded_up, unverified_note
from ddpsa_actors.scenario.modes import SECRET

VERDICT_HEADER = ("Coalition", "Learns", "Exposed", "Epsilon", "Advantage")
ATTACK_HEADER = ("Coalition", "Attack", "Target", "Score", "Chance", "Detail")
_NAMES_SHOWN = 4


def verdict_rows(probe: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    doubt = " (unverified)" if probe.get("unverified") else ""
    for each in probe["coalitions"]:
        game = each["game"]
        advantage = f"{game['advantage']:z.2f} [{game['interval'][0]:.2f}, {game['interval'][1]:.2f}]" if game else "-"
        causes = each["how"] + [f"sees {flaw}" for flaw in each["flaws"] if flaw not in each["how"]]
        causes += [f"cannot read {', '.join(each['unread'])}"] if each.get("unread") else []
        if each.get("proofs_opened") and "proofs" not in each["how"]:
            causes.append(f"{each['proofs_opened']:,} proofs seen, all masked")
        learns = each["learns"] + (f" ({', '.join(causes)})" if causes else "")
        without = "unknown" if each.get("unread") else "none holds"
        epsilon = without if each["epsilon"] is None else rounded_up(each["epsilon"]) + doubt
        rows.append((coalition_name(each), learns, _some(each["exposed_clients"]), epsilon, advantage))
    return rows


def attack_rows(probe: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for each in probe["coalitions"]:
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


def probe_notes(probe: dict[str, Any]) -> list[str]:
    notes = [
        f"The verdicts come from the messages up to round {probe['rounds']}.",
        f"Epsilon covers the whole run, at delta {probe['delta']:g}, even if the coalition also sees the models.",
        "Advantage is how well it guesses which of two clients sent an amount: 0 is chance, and 1 is always right. "
        f"The intervals hold together at {probe['confidence']:.0%}.",
    ]
    if probe.get("unverified"):
        notes.append(unverified_note(probe["unverified"]))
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


def audit_rows(audit: dict[str, Any]) -> list[tuple[str, str]]:
    """It also reads the findings of release 75e2cd4, which have fewer keys."""
    rows = [("Observer", OBSERVERS[audit["observer"]]), ("Claim", _claim(audit, audit))]
    rows += _finding_rows("Canaries" if "canaries" in audit else "Worst case", audit, audit)
    if audit["own_data"]:
        rows += _finding_rows("Own data", audit["own_data"], audit)
    if first := audit.get("first_rounds"):
        rows += [("Early claim", _claim(first, audit)), *_finding_rows("Early rounds", first, audit)[:-1]]
    for sums in (audit[phase] for phase in (STATISTICS, EVALUATION) if phase in audit):
        name, claim = sums["phase"].capitalize(), _claim(sums, audit)
        rows += [(f"{name} claim", claim), *_finding_rows(name, sums, audit)[:-1]]
    return rows + [("" if number else "Set aside", each) for number, each in enumerate(audit.get("set_aside", ()))]


def _claim(claim: dict[str, Any], audit: dict[str, Any]) -> str:
    if claim["claimed_epsilon"] is None:
        return "none"
    rounds = "one round" if claim.get("rounds", 1) == 1 else f"{claim['rounds']:,} rounds"
    text = f"epsilon {rounded_up(claim['claimed_epsilon'])} for {rounds}, delta {audit['delta']:g}"
    text += f", from mu {rounded_up(claim['claimed_mu'])}" if claim.get("claimed_mu") else ""
    return text + doubt_about(audit)


def doubt_about(audit: dict[str, Any]) -> str:
    if audit["guaranteed"]:
        return ""
    return " (nominal; it does not hold)" if audit.get("nominal", True) else " (unverified)"


def _finding_rows(name: str, found: dict[str, Any], audit: dict[str, Any]) -> list[tuple[str, str]]:
    bounds = {"mu": found.get("mu_lower_bound"), "epsilon": found["lower_bound"]}
    least = " and ".join(
        f"{what} is at least {math.floor(bound * 1000) / 1000:g}" for what, bound in bounds.items() if bound is not None
    )
    reach = f"{found['smallest_detectable']:.3g}, and prove none above {found['largest_provable']:.3f}"
    if "canaries" in found:
        detail = [
            f"{found['right_guesses']:,} of {found['guesses']:,} guesses about {found['canaries']:,} canaries were "
            f"right. So many can prove no epsilon above {found['largest_provable']:.3g}",
            *(["a bound under the claim is no proof of privacy"] if found["verdict"] != "violated" else []),
        ]
        if found["mu_lower_bound"] is not None:
            least_of_any = math.floor(found["any_mechanism_bound"] * 1000) / 1000
            detail.insert(
                0, f"that takes the noise to be Gaussian. For any noise, epsilon is at least {least_of_any:g}"
            )
    else:
        detail = [f"{found['trials']:,} trials a side can detect no epsilon below {reach}"]
    return [
        (name, f"{found['verdict']}: {least}, with {audit['confidence']:.0%} confidence"),
        *([("", found["reason"])] if found.get("reason") else []),
        *(("", each) for each in detail),
    ]


def coalition_name(verdict: dict[str, Any]) -> str:
    since = f" from round {verdict['from_round']}" if verdict["from_round"] > 1 else ""
    return ", ".join(verdict["members"]) + since


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more or "-"


def _detail(result: dict[str, Any]) -> str:
    if result.get("has_evidence") is False:
        return "the view holds nothing of this client"
    if "tpr_at_low_fpr" in result:
        return f"AUC; TPR {result['tpr_at_low_fpr']:.2f} at FPR {result['low_fpr']:g}"
    if "isolated" in result:
        return "isolated" if result["isolated"] else "not isolated"
    if "exact" in result:
        return f"{result['exact']} of {result['guesses']} exact"
    return str(result.get("method") or result.get("attribute") or "")
