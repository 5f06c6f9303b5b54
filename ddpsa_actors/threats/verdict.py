"""What a coalition learned, checked against the truth, and the epsilon that holds against it."""

import math
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.messages import CarriesVector, GlobalModel
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.privacy.cheating import Cheating
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.runtime.messages import arrays_in
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of
from ddpsa_actors.sharing.encoding import Lattice
from ddpsa_actors.simulation.exposure import Coalition, beyond_trust, insiders_among
from ddpsa_actors.threats.flaws import (
    Leak,
    find_leaks,
    isolated_by_key,
    proof_leaks,
    selected_by_aggregate,
    unequal_terms,
)
from ddpsa_actors.threats.knowledge import Knowledge, KnownSum
from ddpsa_actors.threats.secrecy_game import GameResult
from ddpsa_actors.threats.view import ClientRound, Truth, View

# A reconstruction counts when its error is this small beside the truth.
_CLOSE = 0.5
_TELLING_BITS = 40
_FROM_LEAST_TO_MOST = "nothing", "aggregate", "updates", "unknown"


@dataclass(frozen=True)
class Verdict:
    members: list[str]
    from_round: int
    learns: str
    """"nothing", "aggregate" or "updates"; or "unknown" if what the probe could not read may expose more."""
    exposed_clients: list[str]
    how: list[str]
    """How they were exposed: "received", "shares", "elimination", "split models", "unequal keys", "narrow masks" or
    "reused masks". Under your own protocol it is "elimination", or "differences" of updates, as a reused mask gives.
    """
    updates_reconstructed: int
    largest_error: float | None
    """The largest difference between a reconstructed update and the one that was sent."""
    flaws: list[str]
    """Faults seen in the masks or in what the parameter server sent, whether or not this coalition gains from them."""
    epsilon: float | None
    """The epsilon of all planned rounds, even if the coalition also sees the models. It is None where none is known."""
    game: GameResult | None
    attacks: dict[str, Any] = field(default_factory=dict)
    adversary: dict[str, Any] | None = None
    unread: list[str] = field(default_factory=list)
    """The kinds of message in the view that the probe could not read."""
    has_enough_servers: bool = False
    """Whether its servers can open an update in a round without faults, whatever the watched rounds showed."""
    sums: list[list[str]] = field(default_factory=list)
    """Under your own protocol, each group of outsiders whose sum it learns in some round, the smallest first."""


@dataclass(frozen=True)
class VerdictWithProofs(Verdict):
    proofs_opened: int = 0
    """How many of the outsiders' norm proofs the coalition saw checked. One that leaks is among the `flaws`."""


def joined(verdicts: list[Verdict]) -> Verdict:
    """Returns the verdict on a whole run from those on each of its queries, of which training is the last."""
    if len(verdicts) == 1:
        return verdicts[0]
    lists: dict[str, Any] = {
        name: sorted({item for each in verdicts for item in getattr(each, name)}, key=key)
        for name, key in (("exposed_clients", index_of), ("how", None), ("flaws", None), ("unread", None))
    }
    epsilons: list[Any] = [each.epsilon for each in verdicts]
    return replace(
        verdicts[-1],
        learns=max((each.learns for each in verdicts), key=_FROM_LEAST_TO_MOST.index),
        updates_reconstructed=sum(each.updates_reconstructed for each in verdicts),
        largest_error=max((each.largest_error for each in verdicts if each.largest_error is not None), default=None),
        epsilon=None if None in epsilons else max(epsilons),
        game=max(filter(None, (each.game for each in verdicts)), key=lambda game: game.advantage, default=None),
        **lists,
    )


def with_proofs_read(verdict: Verdict, knowledge: Knowledge, truth: Truth, setup: Setup) -> Verdict:
    """Adds what the servers' checks of the norm proofs show. A proof without fresh masks shows sums of an update."""
    if not (setup.plan.norm_bound and setup.servers):
        return verdict
    opened, leaking = proof_leaks(knowledge, truth)
    if leaking:
        verdict = replace(
            verdict,
            learns="updates",
            exposed_clients=sorted({*verdict.exposed_clients, *leaking}, key=index_of),
            how=sorted({*verdict.how, "proofs"}),
            flaws=sorted({*verdict.flaws, "unmasked proofs"}),
            epsilon=None,
        )
    return VerdictWithProofs(**vars(verdict), proofs_opened=opened)


def judge_view(
    knowledge: Knowledge, truth: Truth, setup: Setup, planned: Ledger, game: GameResult | None, unread: set[str] | None
) -> Verdict:
    """`unread` has the kinds of message that are known to be unreadable, or is None if all parties are built-in."""
    view = knowledge.view
    errors = _errors_of_right_updates(knowledge, truth, setup)
    leaks = find_leaks(knowledge)
    flaws = {leak.flaw for leak in leaks} | unequal_terms(knowledge)
    ways: dict[str, set[str]] = defaultdict(set)  # The exposed clients, by how they were exposed.
    for client, round in errors:
        ways[knowledge.routes[client, round]].add(client)
    for leak in leaks:
        if _is_true_leak(leak, truth, setup):
            ways[leak.flaw].update(client for client, _ in leak.updates)
    if unread is not None:
        ways["narrow masks"] |= _under_no_mask(knowledge, truth)
    has_opened_updates = bool(flaws) or any(ways.values())  # Other weights alone leave everyone's noise in the sum.

    isolated = {key: value for key, value in knowledge.isolated.items() if key not in errors}
    errors |= {key: float(np.abs(value - truth.noisy[key]).max()) for key, value in isolated.items()}
    ways["split models"] = {client for client, _ in isolated}
    ways["unequal keys"] = isolated_by_key(knowledge)
    ways["robust aggregate"] = selected_by_aggregate(knowledge, truth)
    if unread is not None:
        unread = unread | _misread_kinds(knowledge, truth, errors)
        ways["received"] |= _found_in(view, unread, truth)
    exposed = set[str]().union(*ways.values())

    may_hide_more = _may_hide_more(unread, exposed, view, truth)
    may_hide_more |= bool(knowledge.robust_means and not exposed)  # A median holds single values.
    released = [round for round, outcome in truth.outcomes.items() if outcome.total is not None]
    has_released = PARAMETER_SERVER in view.members and any(round >= view.from_round for round in released)
    has_aggregate = knowledge.sums or (knowledge.has_models and released) or has_released
    return Verdict(
        members=list(view.members),
        from_round=view.from_round,
        learns="unknown" if may_hide_more else "updates" if exposed else "aggregate" if has_aggregate else "nothing",
        exposed_clients=sorted(exposed, key=index_of),
        how=sorted(way for way, clients in ways.items() if clients),
        updates_reconstructed=len(errors),
        largest_error=max(errors.values(), default=None),
        flaws=sorted(flaws | _open_doors(view.members, setup)),
        epsilon=None if unread else epsilon_against(planned, view.members, has_opened_updates, exposed),
        game=None if unread else game,  # It is played on the shares alone.
        unread=sorted(unread or ()),
        has_enough_servers=0 < setup.plan.guarantee.trust.threshold <= insiders_among(view.members).servers,
    )


def judge_traced(knowledge: Knowledge, coalition: Coalition, truth: Truth, setup: Setup, planned: Ledger) -> Verdict:
    """Judges a view under a user's protocol, and leaves in `knowledge` what the attacks start from.

    The trace has shown that the messages give these updates and sums, so their values are taken from the truth.
    """
    view, guarantee = knowledge.view, setup.plan.guarantee
    has_exact_sums = not setup.plan.has_central_noise
    found = coalition.exposed(with_sums=coalition.has_models and has_exact_sums)
    knowledge.updates = {each[:2]: truth.noisy[each[:2]] for each in found.updates}
    known = [group for group, is_known in found.groups if is_known and len(group) > 1]
    knowledge.sums = [each for each in knowledge.sums if not each.is_exact]
    for group in known:
        total = np.sum([truth.noisy[each[:2]] for each in group], axis=0)
        knowledge.sums.append(KnownSum(group[0].round, {each.owner: 1 for each in group}, total))
    ways = {
        "elimination": {each.owner for each in found.updates},
        "differences": {each.owner for each in found.in_differences},
        "received": _found_in(view, coalition.unread, truth),
    }
    exposed = set[str]().union(*ways.values())
    is_beyond = beyond_trust(coalition.exposed(has_exact_sums), view.members, guarantee) is not None
    has_opened_updates = is_beyond or bool(exposed)
    may_hide_more = _may_hide_more(coalition.unread, exposed, view, truth)
    has_aggregate = found.groups or (coalition.has_models and any(each.included for each in truth.outcomes.values()))
    sums = dict.fromkeys(tuple(each.owner for each in group) for group in known)
    return Verdict(
        members=list(view.members),
        from_round=view.from_round,
        learns="unknown" if may_hide_more else "updates" if exposed else "aggregate" if has_aggregate else "nothing",
        exposed_clients=sorted(exposed, key=index_of),
        how=sorted(way for way, clients in ways.items() if clients),
        updates_reconstructed=len(found.updates),
        largest_error=None,
        flaws=["more than the protocol declares"] * is_beyond,
        epsilon=None if coalition.unread else epsilon_against(planned, view.members, has_opened_updates, exposed),
        game=None,
        unread=sorted(coalition.unread),
        has_enough_servers=bool(found.updates and insiders_among(view.members).servers),
        sums=sorted(map(list, sums), key=len),
    )


def _may_hide_more(unread: set[str] | None, exposed: set[str], view: View, truth: Truth) -> bool:
    """Unread messages matter as long as some outsider is not known to be exposed."""
    return bool(unread) and any(client not in (*exposed, *view.members) for client, _ in truth.noisy)


def _is_true_leak(leak: Leak, truth: Truth, setup: Setup) -> bool:
    if not leak.updates.keys() <= truth.noisy.keys():
        return False
    return _is_close(leak.guess, sum(sign * truth.noisy[key] for key, sign in leak.updates.items()), setup)


def _under_no_mask(knowledge: Knowledge, truth: Truth) -> set[str]:
    """An update fills a narrow ring, so its size cannot show there that a mask is missing. Its equality can."""
    view, found = knowledge.view, set[str]()
    if not isinstance(view.encoding, Lattice):
        return found
    for key, (_, words) in knowledge.partial_openings().items():
        is_telling = len(words) * math.log2(view.encoding.ring.modulus) >= _TELLING_BITS
        if is_telling and key in truth.noisy and (words == view.encoding_in(key[1]).encode(truth.noisy[key])).all():
            found.add(key[0])
    return found


def _misread_kinds(knowledge: Knowledge, truth: Truth, right: Container[ClientRound]) -> set[str]:
    """Returns the kinds that carry vectors, if those do not give the updates and the sums that they should."""
    view = knowledge.view

    def is_right(known: KnownSum) -> bool:
        parts = {client: knowledge.term(known.round, client) for client in known.clients}
        if any((client, each.round) not in truth.noisy for client, each in parts.items()):
            return False
        terms = [known.clients[name] * each.weight * truth.noisy[name, each.round] for name, each in parts.items()]
        rounding = len(view.record_counts) * view.encoding_in(known.round).step * np.sqrt(len(known.value))
        return bool(np.linalg.norm(known.value - sum(terms)) <= rounding + 1e-5 * np.linalg.norm(terms))

    exact_sums = (each for each in knowledge.sums if each.is_exact)
    if all(key in right for key in knowledge.updates) and all(map(is_right, exact_sums)):
        return set()
    from_outside = {type(each.message) for each in view.received if each.sender not in view.members}
    return {kind.__name__ for kind in from_outside if issubclass(kind, CarriesVector | GlobalModel)}


def _found_in(view: View, kinds: set[str], truth: Truth) -> set[str]:
    """Returns the outsiders whose update, with its noise or without, is an array in a message of these kinds."""
    found = set()
    for sender, _, message, _, _ in view.received:
        key = sender, message.round
        if type(message).__name__ in kinds and key in truth.noisy and sender not in view.members:
            pairs = product(arrays_in(message), (truth.noisy[key], truth.exact[key]))
            if any(
                one.shape == real.shape and one.dtype.kind == "f" and np.allclose(one, real, 1e-3)
                for one, real in pairs
            ):
                found.add(sender)
    return found


def _errors_of_right_updates(knowledge: Knowledge, truth: Truth, setup: Setup) -> dict[ClientRound, float]:
    """A reconstruction counts only if it is right; with a broken actor it may not be."""
    pairs = {key: (value, truth.nearest_update(key, value)) for key, value in knowledge.updates.items()}

    def as_shared(real: Floats, round: int) -> Floats:
        encoding = knowledge.view.encoding_in(round)
        return encoding.decode(encoding.encode(real)) if setup.plan.lattice and setup.scheme else real

    return {
        key: float(np.abs(value - real).max())
        for key, (value, real) in pairs.items()
        if real is not None and _is_close(value, as_shared(real, key[1]), setup)
    }


def _is_close(guess: Any, real: Any, setup: Setup) -> bool:
    rounding = setup.clients * setup.encoding.step * np.sqrt(len(real))
    return bool(np.linalg.norm(guess - real) <= rounding + _CLOSE * np.linalg.norm(real))


def _open_doors(members: tuple[str, ...], setup: Setup) -> set[str]:
    """Returns what a parameter server that cheats at all could also do, and no defence would stop."""
    cheating, threshold = setup.plan.guarantee.cheating, setup.plan.guarantee.trust.threshold
    if cheating is None or PARAMETER_SERVER not in cheating.colluders or PARAMETER_SERVER not in members:
        return set()
    servers = insiders_among(members).servers
    return {"room for two sums"} if servers < threshold and cheating.could_open_two_sums(threshold, servers) else set()


def epsilon_against(
    planned: Ledger, members: tuple[str, ...], has_opened_updates: bool = False, exposed: Iterable[str] = ()
) -> float | None:
    """A guarantee covers rounds that were not watched too, so what the members could open counts as well."""
    cheating = planned.training.guarantee.cheating or Cheating()
    insiders = insiders_among({*members, *cheating.colluders}, has_opened_updates)
    return None if cheating.clients.intersection(exposed) else planned.epsilon_against(insiders)
