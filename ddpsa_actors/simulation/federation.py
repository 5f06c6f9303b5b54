"""The three kinds of party on their network, from the first round to the last."""

import time
import typing
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from ddpsa_actors.actors.cast import Cast, ParameterServer, custom_classes, custom_receivers, with_protocol
from ddpsa_actors.arrays import release_spare_memory
from ddpsa_actors.cheats.cheat import Cheats
from ddpsa_actors.errors import StalledError
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.torch_settings import flushes_denormals
from ddpsa_actors.privacy.ledger import Ledger
from ddpsa_actors.rounds.events import Outcome
from ddpsa_actors.rounds.executor import BatchExecutor, handles_on
from ddpsa_actors.rounds.isolation import Contexts
from ddpsa_actors.rounds.screening import Screen
from ddpsa_actors.rounds.setup import Setup
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.observer import Hooks, Observer
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.runtime.system import ActorSystem
from ddpsa_actors.scenario.names import PARAMETER_SERVER
from ddpsa_actors.simulation.assembly.network import is_timed, network_for, timed_network_for
from ddpsa_actors.simulation.unlisted_state import UnlistedState

# A round with this many times the events that the protocol needs is going in circles.
_PATIENCE = 100


class _Outcomes(Observer):
    latest: Outcome | None = None

    def measured(self, actor: str, reading: object) -> None:
        if isinstance(reading, Outcome):
            self.latest = reading


class Federation:
    unlisted: UnlistedState | None = None
    """It watches a user's classes where a checkpoint may be written."""

    def __init__(
        self, setup: Setup, learner: Learner, cast: Cast, observers: Iterable[Observer], cheats: Cheats | None = None
    ) -> None:
        self.cheats = cheats = cheats or Cheats()
        self.setup, self.scenario, self.cast = setup, setup.scenario, cast
        self.streams = typing.cast(Streams, setup.streams)
        self.ledger = Ledger(setup.plan.guarantee)
        self.round, self.round_seconds = 0, 0.0
        self._learner, self._outcomes = learner, _Outcomes()
        self.network = self._network_with(Hooks([self._outcomes, *observers]))
        arbitrary = (each.settings.role for each in cheats.all if each.settings.mode.is_arbitrary)
        self._custom_roles = {*cast.replacements(), *arbitrary}
        port, contexts = self.network.port, Contexts(setup, self.streams)
        self.screen = Screen(setup, port, self._custom_roles, custom_receivers(cast), is_honest=not cheats.all)
        with learner.torch_scope(self.streams.torch_seed("torch/actors")):
            self.executor = BatchExecutor(cast.client.steps, setup, contexts, learner)
            self.executor_with_cheats = cheats.around(self.executor, cast.client.steps, setup, contexts, learner)
            updates = handles_on(self.executor_with_cheats, self.ledger)
            create: Callable[[str], Actor] = partial(
                with_protocol(setup.protocol, setup.defences, cast).create, port, contexts, updates, cheats
            )
            if self._custom_roles and self.unlisted:
                create = self.unlisted.watching(create)
                for steps in self.executor_with_cheats.all_steps().values():
                    self.unlisted.watch(steps)
            self.system = ActorSystem(
                self.network, create, self.screen, round(setup.expected_cohort), bool(self._custom_roles)
            )
            self.parameter_server = typing.cast(ParameterServer, self.system.actor(PARAMETER_SERVER))
        if self.unlisted and self.executor.compressors:
            self.executor.compressors.on_copy = self.unlisted.watch
            self.unlisted.watch(vars(self.parameter_server)["_expander"].own)
        self.screen.latest = self.parameter_server

    def _network_with(self, hooks: Hooks) -> Network:
        if not is_timed(self.scenario):
            return network_for(self.scenario, hooks)
        federation = weakref.proxy(self)  # A cycle would keep a finished run's data in memory.
        return timed_network_for(
            self.scenario,
            hooks,
            self.setup.record_counts,
            lambda message: federation.screen.deadline_of(message),
        )

    @property
    def unverified(self) -> list[str]:
        """Returns the user's classes on which any epsilon rests."""
        return [*custom_classes(self.cast), *self.setup.plan.guarantee.unverified]

    @property
    def is_finished(self) -> bool:
        return self.round >= self.scenario.training.rounds

    async def run(self, between_rounds: Callable[[], None] = lambda: None) -> None:
        most_events = (
            _PATIENCE
            * (self.setup.clients + 10)
            * (len(self.setup.servers) + 2)
            * (1 + (self.scenario.network.retries or 0))
        )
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
            seed = self.streams.torch_seed(f"torch/actors/{self.round}/{events}", self.round + 1)
            return self._learner.torch_scope(seed)

        for hook in self.network.hooks.started:
            hook(self)
        try:
            # Built-in actors compute in NumPy, which only one of torch's settings reaches. Batches have own scopes.
            needs_scope = self._custom_roles or flushes_denormals()
            await self.system.run(after_event, scope_for_instant if needs_scope else nullcontext)
        except StalledError as stall:
            raise StalledError(f"Round {self.round + 1} will never end: {stall}.") from None
        finally:
            release_spare_memory()
            self.network.hooks.detach()

    def _close_round(self, outcome: Outcome) -> None:
        self.round += 1
        self._outcomes.latest = None
        self.network.close_round(self.round)
