"""One message for all that is wrong with a scenario, with changes that have been tried and settle it."""

import heapq
import json
from collections.abc import Callable, Iterator, Sequence
from itertools import count, islice
from typing import Any, NamedTuple

from ddpsa_actors.scenario.ignored_keys import given, ignored_keys
from ddpsa_actors.scenario.modes import Edit

Settings = dict[str, Any]
_MOST_LISTED, _MOST_WAYS = 12, 3
_MOST_TRIES, _CHARACTERS_TRIED = 400, 2_000_000


class Problem(NamedTuple):
    message: str
    edits: Sequence[Edit] = ()
    """Each would settle this problem, though it may bring others. With none, the message has its own advice."""


ProblemsOf = Callable[[Settings], list[Problem]]


def message_for(problems: list[Problem], settings: Settings, problems_of: ProblemsOf) -> str:
    others = list(dict.fromkeys(each.message for each in problems if not each.edits))
    if not (conflicts := [each for each in problems if each.edits]):
        return _listed(others)
    text = _listed(list(dict.fromkeys(each.message for each in conflicts)))
    ways = list(islice(_ways_out(settings, problems_of, set(others)), _MOST_WAYS))
    if ways:
        subject = "this" if len(conflicts) == 1 else "all of these"
        text += f"\nTo settle {subject}{', do one of the following' * (len(ways) > 1)}:"
        text += "".join(f"\n  {_in_words(each)}" for each in ways)
    else:
        text += f"\nTo settle the first, try this: {_in_words(conflicts[0].edits[0])}"
    return f"{text}\nAlso:\n{_listed(others, '- ')}" if others else text


def _ways_out(settings: Settings, problems_of: ProblemsOf, known: set[str]) -> Iterator[Edit]:
    """Follows the advice on each problem that is left, the fewest steps first. No key is changed twice."""
    order, found = count(), list[Edit]()
    queue: list[tuple[int, int, Edit]] = [(0, next(order), {})]
    for _ in range(min(_MOST_TRIES, _CHARACTERS_TRIED // len(repr(settings)))):
        if not queue:
            return
        steps, _, edit = heapq.heappop(queue)
        idle = dict.fromkeys(ignored_keys(_edited(settings, edit)))
        edit = {key: value for key, value in edit.items() if key not in idle}  # A later step made those pointless.
        if any(all(key in edit and edit[key] == value for key, value in each.items()) for each in found):
            continue
        idle = {key: None for key in idle if given(settings, key) is not None}
        left = [each for each in problems_of(_edited(settings, {**edit, **idle})) if each.message not in known]
        if not left:
            found.append(edit)
            yield {**edit, **idle}
        elif all(each.edits for each in left):
            for further in left[0].edits:
                is_a_change = any(given(settings, key) != value for key, value in further.items())
                if is_a_change and further.keys().isdisjoint(edit):
                    heapq.heappush(queue, (steps + 1, next(order), {**edit, **further}))


def _edited(settings: Settings, edit: Edit) -> Settings:
    settings = dict(settings)
    for dotted, value in edit.items():
        table, _, key = dotted.partition(".")
        if key:
            value = {name: each for name, each in {**settings.get(table, {}), key: value}.items() if each is not None}
        settings[table] = value
    return settings


def _in_words(edit: Edit) -> str:
    values = ", ".join(f"{key} = {json.dumps(value)}" for key, value in edit.items() if value is not None)
    removed = [key for key, value in edit.items() if value is None]
    if not removed:
        return f"set {values}" if values else ""
    if not values:
        return f"remove {', '.join(removed)}"
    return f"set {values}, and remove {', '.join(removed)} if you wrote {'it' if len(removed) == 1 else 'them'}"


def _listed(messages: list[str], mark: str = "") -> str:
    if len(messages) == 1:
        return mark + messages[0]
    lines = [f"- {each}" for each in messages[:_MOST_LISTED]]
    lines += [f"- and {len(messages) - _MOST_LISTED:,} more"] * (len(messages) > _MOST_LISTED)
    return "\n".join(lines if mark else [f"The scenario has {len(messages):,} problems.", *lines])
