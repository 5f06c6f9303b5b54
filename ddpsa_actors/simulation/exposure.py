"""What a coalition can work out from traced messages, and whether that is more than the protocol declares.

Eliminating the masks leaves all that the messages say about the updates. Updates that enter every such relation alike
form a group. The coalition knows no more than each group's sum, so all the noise of a group hides each of its updates.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import combinations, islice
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Update
from ddpsa_actors.invariants.invariant import Invariant
from ddpsa_actors.privacy.guarantee import Guarantee, Insiders
from ddpsa_actors.runtime.messages import Envelope, arrays_in
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name, index_of, role_of
from ddpsa_actors.sharing.rings import PrimeField
from ddpsa_actors.simulation.tracing import Recording, Row, Trace, Unknown, has_model, trace_of

_LARGEST_COEFFICIENT = 2**20
_ROUNDS_JUDGED, _MOST_SETS = 10, 6
Relation = dict[Unknown, int]


@dataclass(frozen=True)
class Exposed:
    """This is what some relations among the outsiders' updates give away."""

    updates: set[Unknown]
    in_differences: set[Unknown]
    """These are known but for one other update, or are mixed only with the same client's."""
    groups: list[tuple[list[Unknown], bool]]
    """Each group, and whether its sum is known by itself."""

    @property
    def smallest_sum(self) -> float:
        return min((len(group) for group, _ in self.groups), default=math.inf)


class Coalition:
    def __init__(self, trace: Trace, members: Collection[str], first_round: int) -> None:
        self._trace, self.members, self._first_round = trace, members, first_round
        scheme = trace.setup.scheme
        self._has_zero_divisors = scheme is not None and scheme.ring.modulus.bit_count() == 1
        self._prime = scheme.ring.modulus if scheme and not self._has_zero_divisors else PrimeField.modulus
        mail = [
            each for each in trace.real.deliveries if each.recipient in members and each.message.round >= first_round
        ]
        self.has_models = PARAMETER_SERVER in members or any(has_model(each.message) for each in mail)
        self.unread: set[str] = set()
        """The kinds of message of which it may learn more."""
        rows = [row for each in mail if each.sender not in members for row in self._rows_in(each)]
        self._of_mail = self._without_masks(
            rows, {type(each.message).__name__ for each in mail if trace.rows.get((each.recipient, id(each.message)))}
        )
        sums = [round for round, each in trace.real.outcomes.items() if each.total is not None and round >= first_round]
        if not all(map(trace.totals.__contains__, sums)):
            self.unread.add("the sum")
        self._of_sums = [self._relation(self._of_others(trace.totals.get(round, {}))) for round in sums]

    def exposed(self, with_sums: bool) -> Exposed:
        """`with_sums` adds each round's total, as someone who sees the models has it."""
        basis = self._reduced([*self._of_mail, *(self._of_sums if with_sums else ())])
        columns = defaultdict[Unknown, list[tuple[Unknown, int]]](list)
        by_rest = defaultdict[object, list[Unknown]](list)
        in_differences = set[Unknown]()
        for lead, relation in basis.items():
            for unknown, weight in relation.items():
                columns[unknown].append((lead, weight))
            by_rest[rest := frozenset(each for each in relation.items() if each[0] != lead)].append(lead)
            is_difference = [weight for _, weight in rest] == [self._prime - 1]
            if rest and (is_difference or len({each.owner for each in relation}) == 1):
                in_differences |= relation.keys()
        in_differences.update(*(leads for rest, leads in by_rest.items() if rest and len(leads) > 1))
        groups = defaultdict[object, list[Unknown]](list)
        for unknown, column in columns.items():
            groups[unknown.round, tuple(column)].append(unknown)
        alone = {frozenset(relation) for relation in basis.values()}
        found = [(sorted(each, key=_order), frozenset(each) in alone) for each in groups.values()]
        return Exposed(set(by_rest[frozenset()]), in_differences, sorted(found, key=lambda each: _order(each[0][0])))

    def _rows_in(self, envelope: Envelope) -> Iterator[Row]:
        rows = self._trace.rows.get((envelope.recipient, id(envelope.message)))
        weights = (each for row in rows or () for each in row.values() if isinstance(each, int))
        if rows is None or (self._has_zero_divisors and any(abs(each) > _LARGEST_COEFFICIENT for each in weights)):
            self.unread.add(type(envelope.message).__name__)
        else:
            yield from filter(None, map(self._of_others, rows))

    def _of_others(self, row: Row) -> Row:
        return {each: weight for each, weight in row.items() if each.owner not in self.members}

    def _relation(self, row: Row) -> Relation:
        fractions = ((each, Fraction(weight)) for each, weight in row.items())
        return {each: one.numerator * pow(one.denominator, -1, self._prime) % self._prime for each, one in fractions}

    def _without_masks(self, rows: list[Row], kinds: set[str]) -> list[Relation]:
        """Modulo a power of two, an even multiple of a mask leaves low bits bare, which no relation here shows."""
        pivots = self._echelon(map(self._relation, rows))
        if self._has_zero_divisors and _rank_modulo_two(rows) < sum(each.mask is not None for each in pivots):
            self.unread |= kinds
        return [relation for lead, relation in pivots.items() if lead.mask is None]

    def _echelon(self, relations: Iterable[Relation]) -> dict[Unknown, Relation]:
        """Masks lead, so a relation that an update leads holds none."""
        pivots, turns = dict[Unknown, Relation](), dict[Unknown, tuple[bool, int]]()
        for relation in map(dict, relations):
            for each in relation:
                turns.setdefault(each, (each.mask is None, -len(turns)))
            while relation and (lead := min(relation, key=turns.__getitem__)) in pivots:
                self._take_out(lead, relation, pivots[lead])
            if relation:
                inverse = pow(relation[lead], -1, self._prime)
                pivots[lead] = {each: weight * inverse % self._prime for each, weight in relation.items()}
        return dict(sorted(pivots.items(), key=lambda each: turns[each[0]], reverse=True))

    def _reduced(self, relations: Iterable[Relation]) -> dict[Unknown, Relation]:
        basis = self._echelon(relations)
        for lead, relation in basis.items():
            for other in [each for each in relation if each != lead and each in basis]:
                self._take_out(other, relation, basis[other])
        return basis

    def _take_out(self, unknown: Unknown, relation: Relation, pivot: Relation) -> None:
        times = relation[unknown]
        for each, weight in pivot.items():
            if value := (relation.get(each, 0) - times * weight) % self._prime:
                relation[each] = value
            else:
                del relation[each]


def _order(update: Unknown) -> tuple[int, int]:
    return update.round, index_of(update.owner)


def _rank_modulo_two(rows: list[Row]) -> int:
    """Returns that of the masks' part, once each row is free of any common factor."""
    bits, pivots = dict[Unknown, int](), dict[int, int]()
    for row in (each for each in rows if any(unknown.mask is not None for unknown in each)):
        factor = math.gcd(*map(int, row.values()))
        odd = [each for each, weight in row.items() if each.mask is not None and weight // factor % 2]
        number = sum(1 << bits.setdefault(each, len(bits)) for each in odd)
        while number and number.bit_length() in pivots:
            number ^= pivots[number.bit_length()]
        if number:
            pivots[number.bit_length()] = number
    return len(pivots)


def insiders_among(members: Collection[str], has_opened_updates: bool = False) -> Insiders:
    clients, has_parameter_server = list(map(role_of, members)).count("client"), PARAMETER_SERVER in members
    return Insiders(len(members) - clients - has_parameter_server, has_parameter_server, clients, has_opened_updates)


def beyond_trust(exposed: Exposed, members: Collection[str], guarantee: Guarantee) -> str | None:
    """Returns what these members learn although the protocol declares that they cannot."""
    insiders = insiders_among(members)
    declared = guarantee.placement.clients_in_sum(guarantee.exposure_to(insiders))
    if guarantee.trust.is_broken_by(insiders) or exposed.smallest_sum >= declared:
        return None
    for updates, what in ((exposed.updates, "the update"), (exposed.in_differences, "a difference with the update")):
        if updates:
            first = min(updates, key=_order)
            return f"{what} of {first.owner} in round {first.round}"
    group = min((each for each, _ in exposed.groups), key=len)
    clients = ", ".join(each.owner for each in group)
    return f"a sum in which only {clients} count alike in round {group[0].round}, where {declared} clients are declared"


class KeepsTrust(Invariant):
    """No coalition that a user's protocol declares harmless learns an update, or a smaller sum than it declares."""

    name = "keeps-trust"

    def __init__(self) -> None:
        self.unread: set[str] = set()
        """The kinds of message that it could not judge."""

    def started(self, simulation: Any) -> None:
        super().started(simulation)
        self._real, guarantee = Recording(), self.setup.plan.guarantee
        self._before_noise: dict[tuple[str, int], Floats] = {}
        self._is_judging = guarantee.trust.threshold > 0 and simulation.round < self.setup.schedule.first

    def sent(self, envelope: Envelope) -> None:
        if self._is_judging:
            self._real.sent(envelope)

    def delivered(self, envelope: Envelope) -> None:
        if self._is_judging:
            self._real.delivered(envelope)
            sender, recipient, message, _, _ = envelope
            if (exact := self._before_noise.get((sender, message.round))) is not None and exact.any():
                is_bare = any(
                    each.shape == exact.shape and np.allclose(each, exact, 1e-6, 0) for each in arrays_in(message)
                )
                self.require(not is_bare, f"{sender} sends {recipient} its update without the noise")

    def measured(self, actor: str, event: object) -> None:
        if self._is_judging:
            self._real.measured(actor, event)
        if self._is_judging and isinstance(event, Update) and event.noise.any():
            self._before_noise[actor, event.round] = event.exact.copy()

    def round_ended(self, record: dict[str, Any]) -> None:
        if not self._is_judging:
            return
        setup, self._is_judging = self.setup, len(self._real.outcomes) < _ROUNDS_JUDGED
        trace = trace_of(setup, self.simulation.cast, self._real)
        for members in self._strongest_coalitions():
            coalition = Coalition(trace, members, setup.schedule.first)
            learned = beyond_trust(coalition.exposed(with_sums=True), members, setup.plan.guarantee)
            self.unread |= coalition.unread
            self.require(not learned, f"{', '.join(members)} can work out {learned}")

    def _strongest_coalitions(self) -> Iterator[tuple[str, ...]]:
        """Yields a few sets of as many parties as may collude: alone, with the first clients, and with the last."""
        setup, guarantee = self.setup, self.setup.plan.guarantee
        count = min(max(1, guarantee.privacy.colluding_clients), setup.clients)
        sides = dict.fromkeys([range(0), range(count), range(setup.clients - count, setup.clients)])
        sets = combinations(setup.servers, guarantee.insiders_of("parameter_server").servers)
        for servers in islice(sets, _MOST_SETS):
            yield from ((PARAMETER_SERVER, *servers, *map(client_name, clients)) for clients in sides)
