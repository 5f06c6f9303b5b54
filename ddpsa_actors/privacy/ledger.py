"""Who was charged for which sums, and the epsilon of all of them together."""

from collections.abc import Mapping, Sequence
from typing import Any

from ddpsa_actors.privacy.accounting import Release, composed_epsilon, epsilon
from ddpsa_actors.privacy.guarantee import Guarantee, Insiders
from ddpsa_actors.runtime.state import Remembering, State, joint_state, transposed

STATISTICS, TRAINING, EVALUATION = "statistics", "training", "evaluation"
"""The phases of a run, in order."""
_CURVE_POINTS = 12


class Account(Remembering):
    """Every round of one query is the same release, so what a client owes for it is a count of rounds."""

    remembers = ("rounds", "rounds_by_client", "last_round_by_client", "worst", "worst_by_round")

    def __init__(self, guarantee: Guarantee) -> None:
        self.guarantee, self.rounds, self.worst = guarantee, 0, 0
        self.rounds_by_client: dict[str, int] = {}
        self.last_round_by_client: dict[str, int] = {}
        self.worst_by_round: dict[int, int] = {}
        self._marks = _evenly_spaced(guarantee.rounds)

    def charge(self, client: str, round: int) -> None:
        """Is called whenever a client is handed its update, whatever becomes of that or of the round."""
        if round != self.last_round_by_client.get(client):
            self.last_round_by_client[client] = round
            count = self.rounds_by_client[client] = self.rounds_by_client.get(client, 0) + 1
            if count > self.worst:
                self.worst = count

    def close_round(self) -> None:
        self.rounds += 1
        if self.rounds in self._marks:
            self.worst_by_round[self.rounds] = self.rounds if self.guarantee.charges_every_round else self.worst

    def spent(self, rounds: int | None = None) -> "Account":
        """Returns it as if some client had sent whenever it was invited, in this many rounds or else in all."""
        other = Account(self.guarantee)
        other.rounds = self.guarantee.rounds if rounds is None else rounds
        other.worst = self.guarantee.most_rounds_of(other.rounds)
        other.worst_by_round = {mark: self.guarantee.most_rounds_of(mark) for mark in self._marks}
        return other

    def rounds_charged(self, client: str | None = None) -> int:
        """Returns the rounds that one client pays for, or that the worst one does."""
        # Where a run stops early, its last round depends on the data.
        if self.guarantee.stops_early or (client is None and self.guarantee.cohorts.is_capped):
            return max(self.worst, self.guarantee.most_rounds)
        if self.guarantee.charges_every_round:
            return self.rounds
        return self.worst if client is None else self.rounds_by_client.get(client, 0)


class Ledger:
    """The ledger has one account for each phase of a run, and composes their releases. Training is the last."""

    def __init__(self, accounts: Mapping[str, Account], held_out: Account | None = None) -> None:
        """`held_out` is the account of units that are in none of the others, so that its epsilon does not add."""
        self.accounts, self.held_out = accounts, held_out
        *_, self.training = accounts.values()

    def planned(self) -> "Ledger":
        """Returns the most that the run can spend."""
        sums = {each.name: each.charged for each in self.training.guarantee.phases}
        accounts = {name: each.spent(sums.get(name)) for name, each in self.accounts.items()}
        return Ledger(accounts, self.held_out and self.held_out.spent())

    def rounds_charged(self, client: str | None = None) -> tuple[int, ...]:
        return tuple(account.rounds_charged(client) for account in self.accounts.values())

    def releases_against(self, insiders: Insiders, rounds: Sequence[int]) -> list[tuple[Release, float]] | None:
        """Returns each query's release as these parties meet it, and how often. It is None if one has no guarantee."""
        releases = []
        for account, count in zip(self.accounts.values(), rounds, strict=True):
            if (release := account.guarantee.release_against(insiders)) is None:
                return None
            releases.append((release, account.guarantee.releases_in(count)))
        return releases

    def epsilon_against(self, insiders: Insiders, rounds: Sequence[int] | None = None) -> float | None:
        """Returns the epsilon of a unit that is in this many rounds of each query. By default, of the worst client."""
        if (releases := self.releases_against(insiders, rounds or self.rounds_charged())) is None:
            return None
        delta = self.training.guarantee.delta
        found = epsilon(*releases[0], delta) if len(releases) == 1 else composed_epsilon(releases, delta)
        if self.held_out is None:
            return found
        own = self.held_out.guarantee.epsilon_against(insiders, self.held_out.rounds_charged())
        return None if own is None else max(found, own)

    def by_client(self, unverified: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
        """Returns the rounds of training and the epsilon of each client that was charged.

        Equal entries are one object, and among many counts some are rounded up.
        """
        guarantee, tables = self.training.guarantee, [each.rounds_by_client for each in self.accounts.values()]
        clients = dict.fromkeys(client for table in reversed(tables) for client in table)
        sent = dict(zip(clients, zip(*(map(table.get, clients) for table in tables), strict=True), strict=True))
        charged = {
            own: self.rounds_charged(client) for own, client in {own: each for each, own in sent.items()}.items()
        }
        priced = sorted({rounds[-1] for rounds in charged.values()})
        if len(priced) > _CURVE_POINTS and guarantee.privacy.delta:
            priced = _evenly_spaced(priced[-1])
        insiders, doubt = guarantee.insiders_of(guarantee.against), {"unverified": True} if unverified else {}
        entries = {}
        for own, (*before, rounds) in charged.items():
            price = self.epsilon_against(insiders, [*before, next(each for each in priced if each >= rounds)])
            entries[own] = {"rounds": rounds, "epsilon": price, **doubt}
        found = {client: entries[own] for client, own in sent.items()}
        cheats = guarantee.cheating.clients if guarantee.cheating else frozenset()
        return found | {client: found[client] | {"epsilon": None} for client in cheats & found.keys()}

    def checkpoint_state(self) -> State:
        """The other accounts are kept with their sums."""
        return joint_state({TRAINING: self.training})

    def restore_state(self, state: State) -> None:
        self.training.restore_state(transposed(state)[TRAINING])


def ledger_of(training: Account, others: Mapping[str, Account]) -> Ledger:
    """A phase that is not among training's has units of its own. Sums without noise are in no ledger."""
    shared = {each.name for each in training.guarantee.phases}
    charged = {name: each for name, each in others.items() if each.guarantee.holds}
    accounts = {name: each for name, each in charged.items() if name in shared}
    return Ledger(accounts | {TRAINING: training}, None if EVALUATION in shared else charged.get(EVALUATION))


def _evenly_spaced(last: int) -> list[int]:
    return sorted({-(-last * point // _CURVE_POINTS) for point in range(1, _CURVE_POINTS + 1)})
