"""A federation is the parties of one query on a network. It runs that query's rounds."""

import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from ddpsa_actors.actors.cast import Cast, custom_classes
from ddpsa_actors.cheats.cheat import Cheats
from ddpsa_actors.errors import StalledError
from ddpsa_actors.federation.buffering import BufferingParameterServer
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.federation.executor import Change
from ddpsa_actors.federation.records import SurveyedRecords
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.torch_settings import flushes_denormals
from ddpsa_actors.privacy.ledger import Account
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.observer import Hooks, Observer
from ddpsa_actors.runtime.state import State
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.simulation.assembly.network import is_timed, network_for, timed_network_for
from ddpsa_actors.simulation.parties import Parties, Watch

# A round with this many times the events that the protocol needs is going in circles.
_PATIENCE = 100


class _Outcomes(Observer):
    latest: Outcome | None = None

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Outcome):
            self.latest = event


class Federation:
    def __init__(
        self,
        setup: Setup,
        learner: Learner | SurveyedRecords,
        cast: Cast,
        observers: Iterable[Observer],
        account: Account | None = None,
        cheats: Cheats | None = None,
        watch: Watch = lambda instance: None,
        changes: Sequence[Change] = (),
    ) -> None:
        """`changes` are made to every client's stages."""
        self.setup, self.scenario, self.cast, self.cheats = setup, setup.scenario, cast, cheats or Cheats()
        self.streams: Streams = setup.streams
        self.account = account or Account(setup.plan.guarantee)
        self.round, self.round_seconds = setup.schedule.first - 1, 0.0
        """The latest round that has ended, and the wall time of the rounds so far."""
        self._learner, self._outcomes = learner, _Outcomes()
        self.network = self._network(Hooks([self._outcomes, *observers]))
        self.parties = Parties(setup, learner, cast, self.cheats, self.network, self.account, watch, changes)
        self.parameter_server, self.screen = self.parties.parameter_server, self.parties.screen

    def _network(self, hooks: Hooks) -> Network:
        if not is_timed(self.scenario):
            return network_for(self.scenario, hooks)
        federation = weakref.proxy(self)  # A cycle would keep a finished run's data in memory.
        counts = self.setup.record_counts
        return timed_network_for(self.scenario, hooks, counts, lambda each: federation.screen.deadline_of(each))

    @property
    def unverified(self) -> list[str]:
        """Returns the user's classes on which any epsilon rests."""
        return [*custom_classes(self.cast), *self.account.guarantee.unverified]

    @property
    def is_finished(self) -> bool:
        return self.round >= self.setup.schedule.last

    async def run(self, between_rounds: Callable[[], None] = lambda: None) -> None:
        try:
            await self._run_rounds(between_rounds)
        except StalledError as stall:
            raise StalledError(f"Round {self.round + 1} will never end: {stall}.", self.round + 1) from None
        finally:
            self.network.hooks.attach(())  # An observer may hold the federation, which is a cycle too.

    async def _run_rounds(self, between_rounds: Callable[[], None]) -> None:
        setup, retries = self.setup, self.scenario.network.retries
        most_events = _PATIENCE * (setup.clients + 10) * (len(setup.servers) + 2) * (1 + retries)
        events, mark = -1, time.perf_counter()  # `after_event` is also called before the first.

        def after_event() -> bool:
            nonlocal events, mark
            events += 1
            if self._outcomes.latest is not None:
                self._close_round(self._outcomes.latest)
                events, previous, mark = 0, mark, time.perf_counter()
                self.round_seconds += mark - previous
                between_rounds()
            elif events > most_events:
                raise StalledError(f"it is still going after {most_events:,} events")
            return self.is_finished

        def scope_for_instant() -> AbstractContextManager[None]:
            nonce = setup.schedule.nonce(self.round + 1)
            return self._learner.torch_scope(self.streams.torch_seed(f"torch/actors/{nonce - 1}/{events}", nonce))

        for hook in self.network.hooks.started:
            hook(self)
        # Built-in actors compute in NumPy, which only one of torch's settings reaches. Batches have own scopes.
        needs_scope = self.parties.custom_roles or flushes_denormals()
        await self.parties.system.run(after_event, scope_for_instant if needs_scope else nullcontext)

    def _close_round(self, outcome: Outcome) -> None:
        self.round += 1
        self._outcomes.latest = None
        server = self.parameter_server
        self.network.close_round(
            self.round, server.oldest_round if isinstance(server, BufferingParameterServer) else None
        )
        self.account.close_round()

    def record_of(self, outcome: Outcome) -> dict[str, Any]:
        """Returns how a round ended, as its record begins."""
        status = "completed" if outcome.abort_reason is None else "aborted"
        return {"round": outcome.round, "status": status, "included": list(outcome.included)} | {
            "left_out": outcome.left_out,
            "reason": outcome.abort_reason,
            "virtual_seconds": self.network.clock.now / 1e6,
            **(
                {}
                if (terms := outcome.terms) is None
                else {"staleness": [terms[each].staleness for each in outcome.included]}
            ),
        }

    def checkpoint_state(self) -> State:
        return {"round": self.round, "seconds_in_rounds": self.round_seconds} | self.parties.checkpoint_state()

    def restore_state(self, state: State) -> None:
        self.round, self.round_seconds = state["round"], state["seconds_in_rounds"]
        self.parties.restore_state(state)
