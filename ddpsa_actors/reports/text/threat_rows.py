"""Probes and audits as rows of text. No epsilon appears without saying whether it holds."""

import math
from collections.abc import Sequence
from typing import Any

from ddpsa_actors.privacy.guarantee import OBSERVERS
from ddpsa_actors.privacy.ledger import rounded_up

VERDICT_HEADER = ("Coalition", "Learns", "Exposed", "Epsilon", "Advantage")
ATTACK_HEADER = ("Coalition", "Attack", "Target", "Score", "Chance", "Detail")
_NAMES_SHOWN = 4


def verdict_rows(probe: dict[str, Any]) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for each in probe["coalitions"]:
        game = each["game"]
        advantage = f"{game['advantage']:z.2f} [{game['interval'][0]:.2f}, {game['interval'][1]:.2f}]" if game else "-"
        causes = each["how"] + [f"sees {flaw}" for flaw in each["flaws"] if flaw not in each["how"]]
        learns = each["learns"] + (f" ({', '.join(causes)})" if causes else "")
        epsilon = "none holds" if each["epsilon"] is None else rounded_up(each["epsilon"])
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
            spread = f" +/- {result['chance_spread']:.2f}" if "chance_spread" in result else ""
            scores = f"{result['score']:z.2f}", f"{result['chance']:z.2f}{spread}"
            rows.append((coalition_name(each), name, result.get("target", "-"), *scores, _detail(result)))
    return rows


def probe_note(probe: dict[str, Any]) -> str:
    return (
        f"From the messages up to round {probe['rounds']}. Epsilon covers the whole run, at delta {probe['delta']:g}. "
        f"The intervals of the secrecy game hold together at {probe['confidence']:.0%}."
    )


def audit_rows(audit: dict[str, Any]) -> list[tuple[str, str]]:
    claim = "none"
    if audit["claimed_epsilon"] is not None:
        claim = f"epsilon {rounded_up(audit['claimed_epsilon'])} for one round, delta {audit['delta']:g}"
        claim += "" if audit["guaranteed"] else " (nominal; it does not hold)"
    rows = [("Observer", OBSERVERS[audit["observer"]]), ("Claim", claim)]
    for name, found in (("Worst case", audit), ("Own data", audit["own_data"])):
        lower = math.floor(found["lower_bound"] * 1000) / 1000
        rows.append(
            (name, f"{found['verdict']}: epsilon is at least {lower:g}, with {audit['confidence']:.0%} confidence")
        )
        reach = f"{found['smallest_detectable']:.3g}, and prove none above {found['largest_provable']:.3f}"
        rows.append(("", f"{found['trials']:,} trials a side can detect no epsilon below {reach}"))
    return rows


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
