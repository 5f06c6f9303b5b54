"""The statement of privacy that follows from a ledger, in numbers and in sentences."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import ROUND_CEILING, Context
from functools import partial
from typing import Any

from ddpsa_actors.privacy.accounting import accountants
from ddpsa_actors.privacy.cohorts import CohortSecrecy
from ddpsa_actors.privacy.guarantee import Guarantee, Insiders
from ddpsa_actors.privacy.ledger import TRAINING, Ledger
from ddpsa_actors.scenario.modes import ALL_ROWS, SECRET, TRAINING_ROWS

SEED_NOTE = (
    "Epsilon holds only against those who do not know the seed, and cannot guess it, since the noise follows from it. "
    f'Publishing a model needs privacy.randomness = "{SECRET}" and privacy.covers = "{ALL_ROWS}".'
)
_BUT_FOR_THE_REASONS = "Epsilon takes as public whatever the reasons against publishing name."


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
    covers: str = TRAINING_ROWS
    spent: dict[str, float] = field(default_factory=dict)
    """Each phase's share of the budget."""
    publishable: bool = False
    """Whether the run is guaranteed, has secret noise and covers all rows, and so writes a release."""
    not_publishable: list[str] = field(default_factory=list)
    """Why it is not, each reason with the key to change."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """The keys that the scenario left to the run, with their values."""
    observer_names: dict[str, str] = field(default_factory=dict)
    """Each of `observers` in words, with the numbers of its clients and servers."""
    in_short: list[str] = field(default_factory=list)
    """The few lines that the commands print in place of `notes`."""

    def with_notes(self, further: Sequence[str]) -> "PrivacyStatement":
        """Returns it with further notes, which the short form has too."""
        return replace(self, notes=[*self.notes, *further], in_short=[*self.in_short, *further])


@dataclass(frozen=True)
class MaskedStatement(PrivacyStatement):
    """This is the statement under SecAgg+, where every epsilon that counts on the masks has these two conditions."""

    colluding_clients: int = 0
    secrecy: str = "computational"


def statement_of(
    ledger: Ledger,
    unverified: Sequence[str] = (),
    warnings: Sequence[str] = (),
    unprotected_records: int | None = None,
    has_custom_model: bool = False,
    obstacles: Sequence[str] = (),
) -> PrivacyStatement:
    """Each epsilon covers all phases. The figures of a single round are those of training.

    `obstacles` are the reasons against publishing that the ledger does not show.
    """
    training, guarantee, charged = ledger.training, ledger.training.guarantee, ledger.rounds_charged()
    privacy, release, unverified = guarantee.privacy, guarantee.release, [*unverified, *guarantee.unverified]
    insiders, rounds = guarantee.insiders_of(guarantee.against), training.rounds_charged()
    epsilon, curve = ledger.epsilon_against(insiders), training.worst_by_round | {training.rounds: rounds}
    releases = ledger.releases_against(insiders, charged) or []
    holding = None if epsilon is None else releases[-1][0] if guarantee.cheating else release
    by_accountant = {} if epsilon is None else {"composed": epsilon}
    if holding and len(releases) == 1:
        by_accountant = dict(accountants(holding, guarantee.releases_in(rounds), guarantee.delta))
    masking = guarantee.trust.masking
    kind = partial(MaskedStatement, colluding_clients=masking.colluding_clients) if masking else PrivacyStatement
    reasons = [*against_publishing(guarantee, unverified), *obstacles]
    spent = {each.name: each.charged * each.share_of_each for each in guarantee.phases}
    return kind(
        guaranteed=holding is not None and not unverified,
        epsilon=epsilon,
        delta=privacy.delta,
        nominal_epsilon=_nominal_epsilon(ledger),
        unit=privacy.unit,
        against=guarantee.against if holding else None,
        observers={each: ledger.epsilon_against(guarantee.insiders_of(each)) for each in guarantee.observers},
        mechanism=guarantee.mechanism.name if guarantee.mechanism else privacy.mechanism,
        noise=privacy.noise if release else None,
        epsilon_per_round=release.pure_epsilon if release else None,
        noise_multiplier=release.noise_per_sensitivity if release else None,
        sampling_rate=(holding or release).sampling_rate if release else None,
        rounds_charged=rounds,
        accountants=by_accountant,
        curve=[
            [mark, Ledger(ledger.accounts).epsilon_against(insiders, [*charged[:-1], count])]
            for mark, count in curve.items()
            if holding
        ],
        notes=[
            _verdict(guarantee, epsilon),
            *_exceptions(ledger, unverified),
            *_details(ledger),
            *_left_out(guarantee, unprotected_records, has_custom_model, not reasons),
            *[_BUT_FOR_THE_REASONS] * bool(holding and obstacles and privacy.covers_all_rows),
        ],
        unverified=list(unverified),
        warnings=list(warnings),
        randomness=privacy.randomness,
        unprotected_records=unprotected_records,
        covers=privacy.covers,
        spent=spent | {TRAINING: 1 - sum(spent.values())} if release else {},
        publishable=not reasons,
        not_publishable=reasons,
        observer_names={each: guarantee.name_of(each) for each in guarantee.observers},
        in_short=[
            _verdict(guarantee, epsilon),
            *_exceptions(ledger, unverified),
            *(_left_out_in_short(guarantee, unprotected_records, not reasons) if holding else ()),
        ],
    )


def against_publishing(guarantee: Guarantee, unverified: Sequence[str]) -> Iterator[str]:
    if guarantee.mechanism is None:
        yield "No noise is added. Set privacy.mechanism, and a budget."
    elif not guarantee.holds:
        yield 'The clipping bound is read from the records. Set clipping.method = "static" or "private-quantile".'
    if unverified:
        yield (
            f"Epsilon rests on {', '.join(unverified)}. Use the built-in actors, sharing.scheme, privacy.mechanism and "
            "clipping.method."
        )
    if guarantee.privacy.randomness != SECRET:
        yield f'The noise follows from the seed. Set privacy.randomness = "{SECRET}".'
    if not guarantee.privacy.covers_all_rows:
        yield f'Counts, categories and held-out rows have no protection. Set privacy.covers = "{ALL_ROWS}".'
    if guarantee.stops_early:
        yield "The stopping rule reads validation rows without noise. Remove stopping.target and stopping.patience."


def _nominal_epsilon(ledger: Ledger) -> float | None:
    total = 0.0
    for account in ledger.accounts.values():
        if not ((release := account.guarantee.release) and release.pure_epsilon):
            return None
        total += release.pure_epsilon * account.guarantee.releases_in(account.rounds_charged())
    return total


def _exceptions(ledger: Ledger, unverified: Sequence[str]) -> Iterator[str]:
    """Yields where the headline epsilon may not hold."""
    guarantee = ledger.training.guarantee
    if guarantee.holds and guarantee.cheating:
        yield from guarantee.cheating.notes()
    if guarantee.holds and unverified:
        yield unverified_note(unverified)
    if guarantee.cohort_secrecy == CohortSecrecy.FROM_MODELS and (
        against_client := ledger.epsilon_against(Insiders(clients=1))
    ):
        yield (
            "The timing of rounds can show who was sampled. Against anyone who sees it, as each client does, "
            f"sampling does not amplify and epsilon is {rounded_up(against_client)}."
        )


def _details(ledger: Ledger) -> Iterator[str]:
    guarantee, rounds = ledger.training.guarantee, ledger.training.rounds_charged()
    if guarantee.trust.masking:
        yield from guarantee.trust.masking.notes()
    if guarantee.holds and guarantee.has_nonlinear_step:
        yield "A defence scales or compares the noisy updates, so only a client's own noise counts for anyone."
    if guarantee.holds and guarantee.cohorts.is_capped:
        yield f"Each client stops after {guarantee.most_rounds:,} updates. The order of arrival amplifies nothing."
    if guarantee.holds and guarantee.cohorts.has_weights and guarantee.placement.is_added_by_clients:
        yield "Other updates in a buffer may have small weights, so only a client's own noise counts for anyone."
    if guarantee.can_reject_honest_clients:
        yield "A thousandth of delta is set aside for the chance that an honest client's proof is rejected."
    if guarantee.mechanism and (steps := guarantee.unit.releases_per_round) > 1:
        yield f"Each of a round's {steps:,} local steps takes this noise in full, and is charged."
    if (bands := guarantee.correlation.bands) > 1:
        yield (
            f"The noise is correlated over {bands:,} rounds, so the run is one Gaussian release of sensitivity "
            f"{math.sqrt(guarantee.releases_in(rounds)):.4g}, which no sampling amplifies."
        )


def _left_out_in_short(guarantee: Guarantee, unprotected_records: int | None, is_publishable: bool) -> Iterator[str]:
    held_out = f"{unprotected_records:,} held-out rows" if unprotected_records else "held-out rows"
    if not guarantee.privacy.covers_all_rows:
        yield f"It does not cover {held_out}, the clients' sizes, or which categories and labels occur."
    elif unprotected_records:
        yield f"It does not cover {held_out}, which choose the model without noise."
    conditions = ["the seed is secret"] * (guarantee.privacy.randomness != SECRET)
    conditions += ["the parameter server tells the truth about dropouts"] * bool(guarantee.trust.masking)
    if conditions:
        yield f"It holds only if {' and '.join(conditions)}."
    yield "Only release/ may be published." if is_publishable else "The metrics and the run folder are not private."


def _left_out(
    guarantee: Guarantee, unprotected_records: int | None, has_custom_model: bool, is_publishable: bool
) -> Iterator[str]:
    is_secret = guarantee.privacy.randomness == SECRET
    if guarantee.holds and not is_secret:
        yield SEED_NOTE
    if guarantee.holds and not guarantee.privacy.covers_all_rows:
        yield (
            "The partition, each client's number of records, and which categories and labels occur count as "
            "public. A swap that changes any of those is not covered."
        )
    if guarantee.holds and has_custom_model:
        yield (
            "It assumes that your model, loss, penalty, extractor and algorithm keep nothing in globals or closures, "
            "and that none of them was made from the training records."
        )
    if guarantee.holds and unprotected_records:
        read = "The metrics, and any scaling and fill values, are read from them without noise."
        yield (
            f"{unprotected_records:,} rows of the training source are validation or test rows, and no epsilon covers "
            f"them. {'They choose the model without noise.' if guarantee.privacy.covers_all_rows else read}"
        )
    if is_publishable:
        yield "Only the folder release/ may be published. All other results, such as these metrics, have no noise."
        return
    secret = "it holds the key until the run ends" if is_secret else "it holds the seed"
    held_out = "These metrics" if guarantee.privacy.covers_all_rows else "Validation and test rows"
    yield f"{held_out}, diagnostics and the run folder ({secret}) are not private."


def _verdict(guarantee: Guarantee, epsilon: float | None) -> str:
    if guarantee.mechanism is None:
        return "No noise is added, so there is no formal guarantee."
    if not guarantee.holds:
        name = guarantee.rule.name
        return (
            f"{name[:1].upper()}{name[1:]} clipping carries no formal guarantee: the bound is read from private "
            "records and sets the noise. A nominal or per-round epsilon does not hold."
        )
    if guarantee.cheating and epsilon is None:
        return "With these adversaries, too little noise is sure to hide a client, so no guarantee holds."
    if guarantee.privacy.covers_all_rows:
        sites = guarantee.unit.sites
        added = {
            "record": "one row, in any file",
            "person": "all the rows of one person" + f", at up to {sites} sites" * (sites > 1),
            "client": "all the rows of one client",
        }[guarantee.privacy.unit]
        return f"The guarantee covers adding or removing {added}; a swap for another counts as both."
    return (
        f"The guarantee covers replacing one {guarantee.unit.covers} with nothing; "
        "swapping it for another doubles the sensitivity."
    )


def unverified_note(classes: Sequence[str]) -> str:
    return (
        f"Epsilon is an unverified claim: it holds only if {', '.join(classes)} keep{'s' * (len(classes) == 1)} to the "
        "protocol. Test it with `ddpsa audit SCENARIO` and `ddpsa audit SCENARIO --whole-run`."
    )


def rounded_up(epsilon: float) -> str:
    """Returns four digits, never rounded down to a value that does not hold."""
    return f"{float(Context(prec=4, rounding=ROUND_CEILING).create_decimal(f'{epsilon:.12g}')):g}"
