"""Takes the sums outside training through the run's own parties: statistics before it, and evaluation after it."""

from collections.abc import Iterable, Sequence

import numpy as np

from ddpsa_actors.actors.cast import Cast
from ddpsa_actors.arrays import Floats
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.federation.query import Statistic
from ddpsa_actors.federation.records import SurveyedRecords
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.learning.survey.questions import Rows
from ddpsa_actors.learning.survey.survey import Json, Opened, Survey, Variable
from ddpsa_actors.privacy.guarantee import Guarantee, Phase
from ddpsa_actors.privacy.ledger import STATISTICS, Account
from ddpsa_actors.privacy.noise import without_last_bits
from ddpsa_actors.runtime.observer import Observer
from ddpsa_actors.runtime.state import Remembering, State
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.simulation.assembly.privacy import guarantee_for
from ddpsa_actors.simulation.assembly.setup import statistic_setup
from ddpsa_actors.simulation.assembly.statistics import noise_in, phase_named, scenario_of_sums, with_every_try
from ddpsa_actors.simulation.collectors.traffic import TrafficMeter
from ddpsa_actors.simulation.federation import Federation


class Sums(Remembering):
    """These are the sums of one phase, with what they cost and what they found. All of it may be published."""

    remembers = ("records", "noisy", "findings")

    def __init__(self, name: str, scenario: Scenario, training: Guarantee, supplied: Supplied) -> None:
        self.phase, self.clients = phase_named(name, training.phases), training.cohorts.clients
        self.scenario, self._supplied = scenario_of_sums(scenario, training, self.phase), supplied
        self._most = with_every_try(self.phase, training.phases).charged
        self._last_nonce = scenario.training.rounds * scenario.releases_per_round
        self.account = Account(guarantee_for(self.scenario, self.clients, supplied))
        self.records: list[Json] = []
        self.noisy: dict[int, Floats] = {}
        """The sum of each round that completed."""
        self.findings: Json = {}

    @property
    def rounds(self) -> Sequence[int]:
        """Returns the rounds that it may use, in order. No two sums of a run have the same nonce."""
        numbers = range(1, self._most + 1)
        return [-each if self.phase.name == STATISTICS else self._last_nonce + each for each in numbers]

    async def take(
        self, variables: Sequence[Variable], rows: Rows, streams: Streams, cast: Cast, observers: Iterable[Observer]
    ) -> None:
        """Asks until enough sums have completed. One that aborts is charged, and the next asks the same again."""
        survey, watching = Survey(variables, self.clients), [each for each in observers if each._sees_every_sum]
        for round in self.rounds:
            if len(survey.sums) == self.phase.sums:
                break
            questions = survey.questions(is_last=len(survey.sums) + 1 == self.phase.sums or round == self.rounds[-1])
            query = Statistic(self.phase.name, questions)
            setup = statistic_setup(query, round, self.scenario, self.clients, self._supplied, streams)
            one = OneSum(setup, rows, cast, watching, self.account, self._supplied)
            await one.run()
            self.records.append(one.record)
            if (released := one.outcome.released) is not None:
                scale = setup.plan.scales(np.array([setup.plan.clipper.rule.settings.bound]))[0]
                noise = noise_in(setup.plan.guarantee, float(scale), len(one.outcome.included))
                self.noisy[round] = without_last_bits(released, noise.deviation)
                one.record["noise"] = noise.deviation
                survey.sums.append(Opened(questions, self.noisy[round], noise, frozenset(one.outcome.included)))
        self.findings = survey.findings()

    @property
    def as_taken(self) -> Phase:
        return self.phase._replace(asked_again=len(self.records) - self.phase.sums)

    @property
    def failure(self) -> str | None:
        """Returns a sentence if sums were asked, and none completed."""
        if self.noisy or not self.records:
            return None
        return f"No sum of the {self.phase.name} completed. The last was aborted because {self.records[-1]['reason']}."

    @property
    def warnings(self) -> list[str]:
        if self.failure:
            return [self.failure]
        if not (aborted := [each for each in self.records if each["reason"]]):
            return []
        has_paid = len(self.records) > self.phase.sums and self.account.guarantee.holds
        paid = " Asking again came out of training's budget." if has_paid else ""
        return [
            f"{len(aborted)} of the {len(self.records)} sums of the {self.phase.name} aborted, and were charged. The "
            f"last was aborted because {aborted[-1]['reason']}.{paid}"
        ]

    def checkpoint_state(self) -> State:
        return super().checkpoint_state() | {"account": self.account.checkpoint_state()}

    def restore_state(self, state: State) -> None:
        super().restore_state(state)
        self.account.restore_state(state["account"])


class OneSum(Federation):
    record: Json
    outcome: Outcome

    def __init__(
        self,
        setup: Setup,
        rows: Rows,
        cast: Cast,
        observers: Sequence[Observer],
        account: Account | None,
        supplied: Supplied,
    ) -> None:
        self._traffic, self._supplied = TrafficMeter(setup.servers), supplied
        holder = SurveyedRecords(rows, setup.streams)
        super().__init__(setup, holder, cast.outside_training(), [self._traffic, *observers], account)

    def fresh_guarantee(self) -> Guarantee:
        return guarantee_for(self.scenario, self.setup.clients, self._supplied)

    def _close_round(self, outcome: Outcome) -> None:
        super()._close_round(outcome)
        self.network.drop_all("its sum is over")
        record, traffic = self.record_of(outcome), self._traffic.close_round()
        self.outcome, self.record = outcome, {"phase": self.setup.query.name}
        self.record |= {key: record[key] for key in ("round", "status", "reason", "virtual_seconds")}
        self.record |= {"clients": len(outcome.included), "noise": None, "bytes": traffic["bytes"]}
        for hook in self.network.hooks.round_ended:
            hook(record | {"validation": None, "traffic": traffic})
