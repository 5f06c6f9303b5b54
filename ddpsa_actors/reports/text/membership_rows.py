"""An attack on a trained model as rows of text."""

from collections.abc import Iterator

from ddpsa_actors.privacy.statement import rounded_up
from ddpsa_actors.reports.text import Json, TextTable

_RATES = {
    "tpr_at_0_1_percent": "TPR at 0.1% FPR",
    "tpr_at_1_percent": "TPR at 1% FPR",
    "tpr_at_10_percent": "TPR at 10% FPR",
}
_SITES_SHOWN, _ROWS_SHOWN = 40, 10


def attacks_in(attack: Json) -> dict[str, str]:
    """Returns the name of each attack that was made, by its key."""
    names = {"loss": "by loss"}
    if attack["references"]:
        names["reference"] = f"with {attack['references']} references"
    return names


def units_in(attack: Json) -> str:
    return "people" if "unit" in attack else "records"


def allowed_label(allowed: Json) -> str:
    doubt = "" if allowed["guaranteed"] else ", unverified"
    return f"most that epsilon {rounded_up(allowed['epsilon'])} allows{doubt}"


def tables_of(attack: Json) -> Iterator[TextTable]:
    names = attacks_in(attack)
    rows = [[name, *(with_interval(attack[key], rate) for rate in ("auc", *_RATES))] for key, name in names.items()]
    rows.append(["chance", "0.500", "0.001", "0.010", "0.100"])
    if allowed := attack["allowed"]:
        rows.append([allowed_label(allowed), "-", *(f"{allowed[rate]:.3f}" for rate in _RATES)])
    yield TextTable(rows, ["Attack", "AUC", *_RATES.values()], "membership")
    best = attack["ranked_by"]
    if sites := list((attack["by_client"] or {}).values())[:_SITES_SHOWN]:
        rows = [
            [
                each["site"],
                f"{each['members']:,}",
                f"{each['non_members']:,}" + ("" if each["non_members_are_its_own"] else ", of all sites"),
                *(with_interval(each[best], rate) for rate in ("auc", "tpr_at_10_percent", "tpr_at_1_percent")),
            ]
            for each in sites
        ]
        header = ["Site", "Members", "Non-members", f"AUC {names[best]}", "TPR at 10% FPR", "TPR at 1% FPR"]
        yield TextTable(rows, header, "membership-by-site")
    rows = [
        [
            str(each["record"]),
            each.get("site", each["client"]),
            f"{each['score']:.3g}",
            f"{each['non_members_as_high']:,}",
        ]
        for each in attack["most_exposed"][:_ROWS_SHOWN]
    ]
    header = ["Most exposed record (private)", "Held by", f"Score {names[best]}", "Non-members that score as high"]
    yield TextTable(rows, header, "most-exposed-private")


def notes_of(attack: Json) -> list[str]:
    method = (
        f"The attack tells {attack['members']:,} training {units_in(attack)} from {attack['non_members']:,} held-out "
        f"ones. TPR and FPR are the rates of true and false positives. Brackets hold {attack['confidence']:.0%} "
        "intervals. Records are numbered from 0, in the order in which they were read."
    )
    notes = [f"{method} A person goes by the first of theirs." if "unit" in attack else method]
    if not (allowed := attack["allowed"]):
        notes.append("No epsilon holds for this run, so nothing limits an attack.")
    elif allowed["swapped_client"]:
        notes.append(
            "The run protects whole clients. One more record swaps a client for another, which doubles epsilon."
        )
    return [*notes, *attack["notes"], *(f"Warning: {each}" for each in attack["warnings"])]


def with_interval(rates: Json | None, name: str) -> str:
    if rates is None or rates[name] is None:
        return "unknown"
    return "{:.3f} [{:.3f}, {:.3f}]".format(rates[name], *rates[f"{name}_interval"])
