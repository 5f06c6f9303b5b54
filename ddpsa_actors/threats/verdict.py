"""What a coalition learned, checked against the truth, and the epsilon that holds against it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ddpsa_actors.arrays import Floats
from ddpsa_actors.privacy.cheating import Cheating
from ddpsa_actors.privacy.guarantee import Insiders
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.scenario.names import PARAMETER_SERVER, index_of, role_of
from ddpsa_actors.threats.flaws import find_leaks, isolated_by_key, unequal_terms
from ddpsa_actors.threats.knowledge import Knowledge
from ddpsa_actors.threats.secrecy_game import GameResult
from ddpsa_actors.threats.view import ClientRound, Truth

# A reconstruction counts when its error is this small beside the truth.
_CLOSE = 0.5


@dataclass(frozen=True)
class Verdict:
    members: list[str]
    from_round: int
    learns: str
    """"nothing", "aggregate" or "updates"."""
    exposed_clients: list[str]
    how: list[str]
    """How they were exposed: "received", "shares", "elimination", "split models", "unequal keys", "narrow masks" or
    "reused masks".
    """
    updates_reconstructed: int
    largest_error: float | None
    """The largest difference between a reconstructed update and the one that was sent."""
    flaws: list[str]
    """Faults seen in the masks or in what the parameter server sent, whether or not this coalition gains from them."""
    epsilon: float | None
    """The epsilon of all planned rounds, even if the coalition also sees the models. It is None where none holds."""
    game: GameResult | None
    attacks: dict[str, Any] = field(default_factory=dict)
    adversary: dict[str, Any] | None = None


def judge_view(knowledge: Knowledge, truth: Truth, setup: Setup, game: GameResult | None) -> Verdict:
    view = knowledge.view
    errors = _errors_of_right_updates(knowledge, truth, setup)
    exposed, how = {client for client, _ in errors}, {knowledge.routes[key] for key in errors}
    leaks = find_leaks(knowledge)
    for leak in (each for each in leaks if each.updates.keys() <= truth.noisy.keys()):
        real = sum(sign * truth.noisy[key] for key, sign in leak.updates.items())
        if _is_close(leak.guess, real, setup):
            exposed |= {client for client, _ in leak.updates}
            how.add(leak.flaw)
    flaws = {leak.flaw for leak in leaks} | unequal_terms(knowledge)
    has_opened_updates = bool(flaws or how)  # Other weights alone leave everyone's noise in the sum.
    if isolated := {key: value for key, value in knowledge.isolated.items() if key not in errors}:
        errors |= {key: float(np.abs(value - truth.noisy[key]).max()) for key, value in isolated.items()}
        exposed |= {client for client, _ in isolated}
        how.add("split models")
    if by_key := isolated_by_key(knowledge):
        exposed |= by_key
        how.add("unequal keys")
    has_released = PARAMETER_SERVER in view.members and any(
        outcome.total is not None for round, outcome in truth.outcomes.items() if round >= view.from_round
    )
    has_aggregate = knowledge.sums or knowledge.has_models or has_released
    return Verdict(
        members=list(view.members),
        from_round=view.from_round,
        learns="updates" if exposed else "aggregate" if has_aggregate else "nothing",
        exposed_clients=sorted(exposed, key=index_of),
        how=sorted(how),
        updates_reconstructed=len(errors),
        largest_error=max(errors.values(), default=None),
        flaws=sorted(flaws | _open_doors(view.members, setup)),
        epsilon=_epsilon_against(view.members, has_opened_updates, exposed, setup),
        game=game,
    )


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
    guarantee, servers = setup.plan.guarantee, sum(role_of(name) == "server" for name in members)
    cheating = guarantee.cheating
    is_cheating = cheating is not None and PARAMETER_SERVER in cheating.colluders and PARAMETER_SERVER in members
    has_room = cheating and servers < guarantee.threshold and cheating.could_open_two_sums(guarantee.threshold, servers)
    return {"room for two sums"} if is_cheating and has_room else set()


def _epsilon_against(
    members: tuple[str, ...], has_opened_updates: bool, exposed: set[str], setup: Setup
) -> float | None:
    """A guarantee covers rounds that were not watched too, so what the members could open counts as well."""
    guarantee, cheating = setup.plan.guarantee, setup.plan.guarantee.cheating or Cheating()
    roles = [role_of(name) for name in {*members, *cheating.colluders}]
    insiders = Insiders(roles.count("server"), PARAMETER_SERVER in roles, roles.count("client"), has_opened_updates)
    return None if exposed & cheating.clients else guarantee.epsilon_against(insiders, guarantee.most_rounds)
