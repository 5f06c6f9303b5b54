"""A broken invariant as rows of text: what broke, under which faults, and the messages of that round."""

import json
from collections.abc import Iterator
from itertools import groupby

from ddpsa_actors.reports.text import Json, TextTable, rows_under

_HEADER = "ms", "From", "To", "Message", "Fate"


def violation_tables(violation: Json) -> list[TextTable]:
    troubles = list(_troubles(violation["scenario"])) or ["none"]
    rows = rows_under("Invariant", [f"{violation['invariant']}, in {round_name(violation)}", violation["detail"]])
    rows += rows_under("Faults", troubles)
    if violation["actors_in_all"] > (shown := len(violation["actors"])):
        rows.append(("Shown", f"the messages among {shown} of {violation['actors_in_all']:,} actors"))
    tables = [TextTable(rows, name="violation")]
    if messages := list(_message_rows(violation)):
        tables.append(TextTable(messages, _HEADER, "failing-round"))
    return tables


def round_name(violation: Json) -> str:
    return f"round {round:,}" if (round := violation["round"]) >= 0 else f"sum {-round} of the statistics"


def _troubles(scenario: Json) -> Iterator[str]:
    for fault in scenario.get("faults", ()):
        sent, peers = fault.get("after_messages", 0), ", ".join(fault.get("peers", ()))
        what = {
            "crash": "crashes",
            "delay": f"is {fault.get('delay_ms', 0):g} ms late{f' to {peers}' * bool(peers)}",
            "partition": f"is cut off from {peers or 'everyone'}",
        }[fault["kind"]]
        yield f"{fault['actor']} {what}" + f" after {sent} message{'s' * (sent > 1)}" * bool(sent) + _when(fault)
    for cheat in scenario.get("adversaries", ()):
        moves = f" ({', '.join(cheat['moves'])})" if "moves" in cheat else ""
        yield f"{', '.join(cheat['actors'])} cheats by {cheat['does']}{moves}{_when(cheat)}"
    devices = [("device", each) for each in scenario.get("devices", ())]
    for table, keys in [("network", scenario.get("network")), *devices]:
        if keys:
            yield f"{table}: " + ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())


def _when(entry: Json) -> str:
    if rounds := entry.get("rounds"):
        return f", in round{'s' * (len(rounds) > 1)} {', '.join(map(str, rounds))}"
    return f", from round {entry.get('from_round', 1)}"


def _message_rows(violation: Json) -> Iterator[tuple[str, ...]]:
    """What one party sends to several at once shares a row."""
    start = min((each["sent_ms"] for each in violation["messages"]), default=0)

    def all_but_recipient(message: Json) -> tuple[str, ...]:
        what, fate = message["kind"], message["fate"]
        if "clients" in message:
            more = message["count"] - len(message["clients"])
            what += f" of {', '.join(message['clients']) or 'no client'}" + f" and {more:,} more" * bool(more)
        what += f" (round {message['round']})" * (message["round"] != violation["round"])
        fate = f"arrived at {message['arrives_ms'] - start:,.6g}" if fate == "delivered" else fate
        mark = f"  <-- {message['mark']}" if "mark" in message else ""
        return f"{message['sent_ms'] - start:,.6g}", message["sender"], what, fate + mark

    for (sent, sender, what, fate), alike in groupby(violation["messages"], all_but_recipient):
        yield sent, sender, ", ".join(each["recipient"] for each in alike), what, fate
