"""The parameter server's round: invite a cohort, get its sum through the protocol, add central noise, and step."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from ddpsa_actors.arrays import Floats, Words
from ddpsa_actors.learning.optimizer import OptimizerState
from ddpsa_actors.privacy.compression import CompressorState, PartyCompressor
from ddpsa_actors.rounds.events import Outcome
from ddpsa_actors.rounds.messages import Deadline, GlobalModel, NextRound
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.actor import Actor, Port
from ddpsa_actors.runtime.messages import Message
from ddpsa_actors.scenario.names import client_name


class ParameterServerBase(Actor):
    """This is the part of the parameter server that is the same under every protocol."""

    # Checkpoints fall between rounds, so nothing about the round in progress needs to be kept.
    remembers: ClassVar[tuple[str, ...]] = ("round", "weights", "bounds", "optimizer", "_expander_state")

    def __init__(self, name: str, network: Port, setup: Setup) -> None:
        super().__init__(name, network)
        self.setup, self.plan = setup, setup.plan
        self.weights, self.bounds = setup.first_weights.copy(), setup.plan.first_bounds()
        self.optimizer: OptimizerState = {}
        self._expander = self.plan.compression and PartyCompressor(self.plan.compression, setup.streams, "expand")
        if self._expander:
            self._expander_state: CompressorState = {}
        self.round = self.opened_at = 0

        self.cohort: tuple[str, ...] = ()
        self.included: tuple[str, ...] = ()
        self.left_out: dict[str, str] = {}
        self._invited: Sequence[int] = ()
        self._names: tuple[str, ...] = ()

        self.awaited: type[Message] | None = None
        self.asked: frozenset[str] = frozenset()
        self.enough = 0
        self.replies: dict[str, Any] = {}
        self.set_alarm(0, NextRound(1))

    def open_round(self, round: int) -> None:
        """Draws the cohort and has the protocol send it the model, or aborts if the cohort is too small."""
        self.round, self.opened_at, self.left_out = round, self.now, {}
        self.cohort = self._cohort_of(round)
        if len(self.cohort) < self.setup.min_clients:
            self.abort(f"{len(self.cohort)} clients were sampled, and min_clients is {self.setup.min_clients}")
            return
        model = GlobalModel(round, self.weights, self.bounds, self.now + self.setup.deadline, key=self.tag_key)
        self.setup.protocol.open_round(self, model)

    def proceed(self) -> None:
        """Has the protocol end its phase with the replies that came. Its last phase calls `release` or `abort`."""
        self.setup.protocol.proceed(self)

    def release(self, total: Floats) -> None:
        """Takes the decoded [length] sum over `self.included`, adds any central noise, expands it, and steps.

        Whatever is done to the sum after its noise is post-processing, and costs no privacy.
        """
        released = self._with_central_noise(total)
        units = self.setup.expected_units(self.included)
        gradient = self._expanded(released[: self.plan.layout.values]) / units
        self.weights = self.setup.optimizer.step(self.weights, gradient, self.optimizer, self.round)
        self.bounds = self.plan.next_bounds(self.bounds, released, units)
        self.log(logging.INFO, "round completed", self.round, included=len(self.included), left_out=len(self.left_out))
        self.end_round(included=self.included, total=total, released=released)

    def _decode(self, total: Words) -> Floats:
        return self.setup.encoding.at(self.bounds).decode(total)

    def _with_central_noise(self, total: Floats) -> Floats:
        return self.plan.with_central_noise(total, self.bounds, self.setup.streams, self.round)

    def _expanded(self, values: Floats) -> Floats:
        return self._expander.expand(values, self.round, self._expander_state) if self._expander else values

    def abort(self, reason: str) -> None:
        """Ends the round with this reason, and leaves the model, the bounds and the optimizer as they are."""
        self.log(logging.INFO, "round aborted", self.round, reason=reason)
        self.end_round(abort_reason=reason)

    def end_round(self, **outcome: Any) -> None:
        """Reports an `Outcome` with these further fields, and sets the alarm that opens the next round."""
        self.awaited, self.replies = None, {}
        self.set_alarm(self.now, NextRound(self.round + 1))
        state = self.weights, self.bounds, self.optimizer
        self.report(Outcome(self.round, self.cohort, *state, left_out=self.left_out, **outcome))

    # Waiting for a phase's replies

    async def receive(self, sender: str, message: Message) -> None:
        """Keeps each awaited reply in `self.replies`, and proceeds once there are enough or the deadline has come."""
        if isinstance(message, NextRound):
            self.open_round(message.round)
        elif isinstance(message, Deadline):
            self.proceed()
        elif message.round != self.round or type(message) is not self.awaited:
            self.ignore(message, "late")
        elif sender in self.replies or sender not in self.asked:
            self.ignore(message, "repeated" if sender in self.replies else "unexpected")
        else:
            self.replies[sender] = message
            if len(self.replies) >= self.enough:
                self.proceed()

    def wait_for(self, kind: type[Message], senders: Iterable[str], enough: int, deadlines: int) -> None:
        """Begins a phase, which ends with `enough` replies of that kind, or `deadlines` after the round opened."""
        self.awaited, self.asked, self.enough, self.replies = kind, frozenset(senders), enough, {}
        self.set_alarm(self.opened_at + (deadlines * self.setup.deadline if enough else 0), Deadline(self.round))

    def include(self, clients: frozenset[str]) -> bool:
        """Makes these the round's `included`. If they are fewer than `min_clients`, it aborts and returns False."""
        self.included = tuple(filter(clients.__contains__, self.cohort))
        if len(self.included) < self.setup.min_clients:
            self.abort(f"{len(self.included)} clients got through, and min_clients is {self.setup.min_clients}")
            return False
        return True

    @property
    def tag_key(self) -> bytes | None:
        """Returns the round's secret key for the clients, if a defence sends one, and otherwise None."""
        for defence in self.setup.defences:
            if defence.sends_key:
                return defence.key(self.setup.streams, self.round)
        return None

    def _cohort_of(self, round: int) -> tuple[str, ...]:
        if (invited := self.setup.cohort(round)) != self._invited:  # Naming a million clients again would be slow.
            self._invited, self._names = invited, tuple(map(client_name, invited))
        return self._names
