"""A federation runs its queries in turn, on one network and under one ledger. Each query has parties of its own."""

import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext

from ddpsa_actors.actors.cast import Cast, custom_classes
from ddpsa_actors.arrays import Floats
from ddpsa_actors.cheats.cheat import Cheats
from ddpsa_actors.errors import StalledError
from ddpsa_actors.federation.events import Outcome
from ddpsa_actors.federation.executor import Change
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.torch_settings import flushes_denormals
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.observer import Hooks, Observer
from ddpsa_actors.runtime.state import State
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.simulation.assembly.network import is_timed, network_for, timed_network_for
from ddpsa_actors.simulation.parties import Parties, Watch

# A round with this many times the events that the protocol needs is going in circles.
_PATIENCE = 100


class _Outcomes(Observer):
    _sees_every_sum = True
    latest: Outcome | None = None

    def measured(self, actor: str, event: object) -> None:
        if isinstance(event, Outcome):
            self.latest = event


class Federation:
    setup: Setup
    """That of the query in progress."""
    round: int
    """The latest round that has ended."""

    def __init__(
        self,
        setups: Sequence[Setup],
        learner: Learner,
        cast: Cast,
        observers: Iterable[Observer],
        cheats: Cheats | None = None,
        watch: Watch = lambda instance: None,
        changes: Sequence[Change] = (),
    ) -> None:
        """`setups` has one for each query, and training is the last. `changes` are made to every client's stages."""
        self.setups, self.scenario, self.cast, self.cheats = setups, setups[-1].scenario, cast, cheats or Cheats()
        self.streams: Streams = setups[-1].streams
        self.ledger = Ledger({each.query.name: each.plan.guarantee for each in setups})
        self.statistics: dict[int, Floats] = {}
        """The noisy sum of each round before training that completed."""
        self.round_seconds = 0.0
        self._learner, self._watch, self._changes, self._outcomes = learner, watch, changes, _Outcomes()
        self._observers = [self._outcomes, *observers]
        self.network = self._network()
        self._begin(setups[0])

    def _network(self) -> Network:
        if not is_timed(self.scenario):
            return network_for(self.scenario, Hooks([]))
        federation = weakref.proxy(self)  # A cycle would keep a finished run's data in memory.
        counts = self.setups[-1].record_counts
        return timed_network_for(self.scenario, Hooks([]), counts, lambda each: federation.screen.deadline_of(each))

    def _begin(self, setup: Setup) -> None:
        self.setup, self.round, self.account = setup, setup.schedule.first - 1, self.ledger.accounts[setup.query.name]
        self.network.drop_all("its query is over")
        self.network.hooks.attach(each for each in self._observers if self.is_training or _sees_every_sum(each))
        self.parties = Parties(
            setup, self._learner, self.cast, self.cheats, self.network, self.account, self._watch, self._changes
        )
        self.parameter_server, self.screen = self.parties.parameter_server, self.parties.screen

    @property
    def is_training(self) -> bool:
        return self.setup is self.setups[-1]

    @property
    def unverified(self) -> list[str]:
        """Returns the user's classes on which any epsilon rests."""
        return [*custom_classes(self.cast), *self.ledger.training.guarantee.unverified]

    @property
    def is_finished(self) -> bool:
        return self.round >= self.scenario.training.rounds

    async def run(self, between_rounds: Callable[[], None] = lambda: None) -> None:
        try:
            await self._run_query(between_rounds)
            for setup in (each for each in self.setups if each.schedule.first > self.setup.schedule.first):
                self._begin(setup)
                await self._run_query(between_rounds)
        except StalledError as stall:
            raise StalledError(f"Round {self.round + 1} will never end: {stall}.") from None
        finally:
            self._observers.clear()  # An observer may hold the federation, which is a cycle too.
            self.network.hooks.attach(())

    async def _run_query(self, between_rounds: Callable[[], None]) -> None:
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
            return self.round >= setup.schedule.last or self.is_finished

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
        self.network.close_round(self.round)
        self.account.close_round()
        if outcome.released is not None and not self.is_training:
            self.statistics[self.round] = outcome.released

    def checkpoint_state(self) -> State:
        progress = {"round": self.round, "statistics": self.statistics, "seconds_in_rounds": self.round_seconds}
        return {"query": self.setup.query.name} | progress | self.parties.checkpoint_state()

    def restore_state(self, state: State) -> None:
        if state["query"] != self.setup.query.name:
            self._begin(next(each for each in self.setups if each.query.name == state["query"]))
        self.round, self.statistics, self.round_seconds = (
            state["round"],
            state["statistics"],
            state["seconds_in_rounds"],
        )
        self.parties.restore_state(state)


def _sees_every_sum(observer: object) -> bool:
    return getattr(observer, "_sees_every_sum", False)
