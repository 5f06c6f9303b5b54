"""Who was charged for which rounds, and the statement of privacy that follows from it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_CEILING, Context
from functools import partial
from typing import Any

from ddpsa_actors.privacy.accounting import accountants
from ddpsa_actors.privacy.cohorts import CohortSecrecy
from ddpsa_actors.privacy.guarantee import Guarantee, Insiders
from ddpsa_actors.scenario.modes import SECRET

_CURVE_POINTS = 12
SEED_NOTE = (
    "Epsilon holds only against those who do not know the seed, and cannot guess it, since the noise follows from it. "
    'To publish a model, set privacy.randomness = "secret".'
)


@dataclass(frozen=True)
class PrivacyStatement:
    """This is the `privacy` object of a summary."""

    guaranteed: bool
    epsilon: float | None
    """The total for the worst client against the observer in `against`; None where none holds."""
    delta: float
    nominal_epsilon: float | None
    """The plain sum of the pure budgets per round. It holds only if `guaranteed`."""
    unit: str
    against: str | None
    observers: dict[str, float | None]
    mechanism: str
    noise: str | None
    epsilon_per_round: float | None
    noise_multiplier: float | None
    sampling_rate: float | None
    """The rate that amplifies the headline epsilon."""
    rounds_charged: int
    accountants: dict[str, float]
    curve: list[list[Any]]
    """Pairs of [round, epsilon so far]."""
    notes: list[str]
    unverified: list[str] = field(default_factory=list)
    """The user's classes on which each epsilon rests. With any, epsilon is a claim and `guaranteed` is false."""
    warnings: list[str] = field(default_factory=list)
    """What public numbers already say against these settings."""
    randomness: str = "seeded"
    """With "seeded", each epsilon holds only against those who do not know the seed."""
    unprotected_records: int | None = None
    """How many rows of the training source are also validation or test rows, or None if the data was not at hand."""


@dataclass(frozen=True)
class MaskedStatement(PrivacyStatement):
    """This is the statement under SecAgg+, where every epsilon that counts on the masks has these two conditions."""

    colluding_clients: int = 0
    secrecy: str = "computational"


class Ledger:
    """Every round is the same release, so a client's account is a count of rounds."""

    def __init__(self, guarantee: Guarantee) -> None:
        self.guarantee = guarantee
        self.accounts: dict[str, int] = {}
        self.last_charged: dict[str, int] = {}
        self.rounds = 0
        self.worst = 0
        self.curve: dict[int, int] = {}
        self._marks = _evenly_spaced(guarantee.rounds)

    @classmethod
    def planned(cls, guarantee: Guarantee) -> "Ledger":
        """Returns the most that a run can spend: some client sends in every round that it can be invited to."""
        ledger = cls(guarantee)
        ledger.rounds, ledger.worst = guarantee.rounds, guarantee.most_rounds
        ledger.curve = {mark: guarantee.most_rounds_of(mark) for mark in ledger._marks}
        return ledger

    def charge(self, client: str, round: int) -> None:
        """Called whenever a client is handed its update, whatever becomes of that or of the round."""
        if round != self.last_charged.get(client):
            self.last_charged[client] = round
            count = self.accounts[client] = self.accounts.get(client, 0) + 1
            if count > self.worst:
                self.worst = count

    def close_round(self, round: int) -> None:
        self.rounds = round
        if round in self._marks:
            self.curve[round] = round if self.guarantee.client_sampling_amplifies else self.worst

    def rounds_charged(self, client: str | None = None) -> int:
        """Returns the rounds that one client pays for, or that the worst one does."""
        if self.guarantee.stops_early:
            return max(self.worst, self.guarantee.most_rounds)  # The stopping round depends on the data.
        if self.guarantee.client_sampling_amplifies:
            return self.rounds
        return self.worst if client is None else self.accounts.get(client, 0)

    def by_client(self, unverified: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
        """Returns the account of each client that was charged.

        Equal ones are one object, and among many counts some are rounded up.
        """
        counts = {
            own: self.rounds_charged(client)
            for own, client in {own: client for client, own in self.accounts.items()}.items()
        }
        priced = sorted(set(counts.values()))
        if len(priced) > _CURVE_POINTS and self.guarantee.privacy.delta:
            priced = _evenly_spaced(priced[-1])
        prices = {count: self._epsilon(next(p for p in priced if p >= count)) for count in set(counts.values())}
        doubt = {"unverified": True} if unverified else {}
        entries = {own: {"rounds": count, "epsilon": prices[count], **doubt} for own, count in counts.items()}
        found = {client: entries[own] for client, own in self.accounts.items()}
        cheats = self.guarantee.cheating.clients if self.guarantee.cheating else frozenset()
        return found | {client: found[client] | {"epsilon": None} for client in cheats & found.keys()}

    def statement(
        self,
        unverified: Sequence[str] = (),
        warnings: Sequence[str] = (),
        unprotected_records: int | None = None,
        has_custom_model: bool = False,
    ) -> PrivacyStatement:
        guarantee, rounds = self.guarantee, self.rounds_charged()
        privacy, release, unverified = guarantee.privacy, guarantee.release, [*unverified, *guarantee.unverified]
        per_round = release.pure_epsilon if release else None
        curve = self.curve | {self.rounds: rounds}
        holding = release if guarantee.holds else None
        if guarantee.cheating:
            holding = guarantee.release_against(guarantee.insiders_of(guarantee.against))
        masking = guarantee.masking
        kind = partial(MaskedStatement, colluding_clients=masking.colluding_clients) if masking else PrivacyStatement
        return kind(
            guaranteed=holding is not None and not unverified,
            epsilon=self._epsilon(rounds),
            delta=privacy.delta,
            nominal_epsilon=per_round and per_round * guarantee.releases_in(rounds),
            unit=privacy.unit,
            against=guarantee.against if holding else None,
            observers={observer: self._epsilon(rounds, observer) for observer in guarantee.observers},
            mechanism=guarantee.mechanism.name if guarantee.mechanism else privacy.mechanism,
            noise=privacy.noise if release else None,
            epsilon_per_round=per_round,
            noise_multiplier=release.noise_per_sensitivity if release else None,
            sampling_rate=(holding or release).sampling_rate if release else None,
            rounds_charged=rounds,
            accountants=dict(accountants(holding, guarantee.releases_in(rounds), guarantee.delta)) if holding else {},
            curve=[[mark, self._epsilon(count)] for mark, count in curve.items()] if holding else [],
            notes=[
                self._verdict(),
                *self._caveats(rounds, unverified),
                *self._left_out(unprotected_records, has_custom_model),
            ],
            unverified=list(unverified),
            warnings=list(warnings),
            randomness=privacy.randomness,
            unprotected_records=unprotected_records,
        )

    def _epsilon(self, rounds: int, observer: str | None = None) -> float | None:
        insiders = self.guarantee.insiders_of(observer or self.guarantee.against)
        return self.guarantee.epsilon_against(insiders, rounds)

    def _caveats(self, rounds: int, unverified: Sequence[str]) -> Iterator[str]:
        guarantee = self.guarantee
        if guarantee.holds and guarantee.cheating:
            yield from guarantee.cheating.notes()
        if guarantee.masking:
            yield from guarantee.masking.notes()
        if guarantee.holds and guarantee.has_nonlinear_step:
            yield "A defence scales or compares the noisy updates, so only a client's own noise counts for anyone."
        if guarantee.can_reject_honest_clients:
            yield "A thousandth of delta is set aside for the chance that an honest client's proof is rejected."
        if guarantee.holds and unverified:
            yield unverified_note(unverified)
        if guarantee.mechanism and (steps := guarantee.unit.releases_per_round) > 1:
            yield f"Each of a round's {steps:,} local steps takes this noise in full, and is charged."
        if (bands := guarantee.correlation.bands) > 1:
            yield (
                f"The noise is correlated over {bands:,} rounds, so the run is one Gaussian release of sensitivity "
                f"{math.sqrt(guarantee.releases_in(rounds)):.4g}, which no sampling amplifies."
            )
        if guarantee.cohort_secrecy == CohortSecrecy.FROM_MODELS and (
            against_client := guarantee.epsilon_against(Insiders(clients=1), rounds)
        ):
            yield (
                "The timing of rounds can show who was sampled. Against anyone who sees it, as each client does, "
                f"sampling does not amplify and epsilon is {rounded_up(against_client)}."
            )

    def _left_out(self, unprotected_records: int | None, has_custom_model: bool) -> Iterator[str]:
        is_secret = self.guarantee.privacy.randomness == SECRET
        if self.guarantee.holds and not is_secret:
            yield SEED_NOTE
        if self.guarantee.holds:
            yield (
                "The partition, each client's number of records, and which categories and labels occur count as "
                "public. A swap that changes any of those is not covered."
            )
        if self.guarantee.holds and has_custom_model:
            yield (
                "It assumes that your model, loss, penalty and extractor keep nothing in globals or closures, and that "
                "none of them was made from the training records."
            )
        if self.guarantee.holds and unprotected_records:
            yield (
                f"{unprotected_records:,} rows of the training source are validation or test rows, and no epsilon "
                "covers them. The metrics, and any scaling and fill values, are read from them without noise."
            )
        secret = "it holds the key until the run ends" if is_secret else "it holds the seed"
        yield f"Validation and test rows, diagnostics and the run folder ({secret}) are not private."

    def _verdict(self) -> str:
        if self.guarantee.mechanism is None:
            return "No noise is added, so there is no formal guarantee."
        if not self.guarantee.holds:
            name = self.guarantee.rule.name
            return (
                f"{name[:1].upper()}{name[1:]} clipping carries no formal guarantee: the bound is read from private "
                "records and sets the noise. A nominal or per-round epsilon does not hold."
            )
        if self.guarantee.cheating and self._epsilon(1) is None:
            return "With these adversaries, too little noise is sure to hide a client, so no guarantee holds."
        return (
            f"The guarantee covers replacing one {self.guarantee.unit.covers} with nothing; "
            "swapping it for another doubles the sensitivity."
        )


def unverified_note(classes: Sequence[str]) -> str:
    return (
        f"Epsilon is an unverified claim: it holds only if {', '.join(classes)} keep{'s' * (len(classes) == 1)} to the "
        "protocol. Test it with `ddpsa audit SCENARIO` and `ddpsa audit SCENARIO --whole-run`."
    )


def _evenly_spaced(last: int) -> list[int]:
    return sorted({-(-last * point // _CURVE_POINTS) for point in range(1, _CURVE_POINTS + 1)})


def rounded_up(epsilon: float) -> str:
    """Returns four digits, never rounded down to a value that does not hold."""
    return f"{float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(f'{epsilon:.12g}')):g}"
