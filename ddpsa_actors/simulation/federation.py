"""A federation is the parties of one query on a network. It makes them, and runs that query's rounds."""

import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ddpsa_actors.actors import BufferingServer
from ddpsa_actors.actors.cast import Cast, custom_classes, custom_receivers
from ddpsa_actors.cheats.cheat import CheatingExecutors, Cheats, PartyAmongCheats
from ddpsa_actors.errors import InputError, StalledError
from ddpsa_actors.federation.buffering import BufferedProtocol, BufferingParameterServer
from ddpsa_actors.federation.events import Outcome, Update
from ddpsa_actors.federation.executor import Change, ClientStates, Executor
from ddpsa_actors.federation.messages import GlobalModel
from ddpsa_actors.federation.private_sum import ClientSteps, Compute, OwnUpdates, ParameterServer
from ddpsa_actors.federation.protocol import Protocol
from ddpsa_actors.federation.records import SurveyedRecords
from ddpsa_actors.federation.screening import Screen
from ddpsa_actors.federation.setup import Contexts, Setup, party_named
from ddpsa_actors.federation.training import TrainingByAlgorithm
from ddpsa_actors.learning.learner import Learner
from ddpsa_actors.learning.torch_settings import flushes_denormals
from ddpsa_actors.privacy.ledger import Account
from ddpsa_actors.runtime.actor import Actor, Port
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.observer import Hooks, Observer
from ddpsa_actors.runtime.state import State, Stateful, joint_state, transposed
from ddpsa_actors.runtime.streams import Streams
from ddpsa_actors.runtime.system import ActorSystem, Receiver
from ddpsa_actors.runtime.timed_network import TimedNetwork
from ddpsa_actors.scenario.names import PARAMETER_SERVER, client_name
from ddpsa_actors.simulation.assembly.network import is_timed, network_for, timed_network_for

Watch = Callable[[Any], object]
"""It is shown each object of a user's that holds a party's state."""


class Parties:
    """These are a federation's actors, with the executors that compute its clients' updates."""

    def __init__(
        self,
        setup: Setup,
        learner: Any,
        cast: Cast,
        cheats: Cheats,
        network: Network,
        account: Account,
        watch: Watch,
        changes: Sequence[Change] = (),
    ) -> None:
        arbitrary = (each.settings.role for each in cheats.all if each.settings.mode.is_arbitrary)
        self.cast, self.custom_roles, self._learner = cast, {*cast.replacements(), *arbitrary}, learner
        if setup.protocol.is_own:
            self.custom_roles |= {"client", *setup.protocol.parties()}
        self.screen = Screen(setup, network.port, self.custom_roles, custom_receivers(cast), is_honest=not cheats.all)
        if cast.replacements():  # Parties are made on first use, and a class that does not fit is refused before that.
            for role in setup.protocol.parties():
                _class_for(role, cast, setup.protocol)
        contexts, nonce = Contexts(setup, setup.streams), setup.schedule.nonce(setup.schedule.first)
        with learner.torch_scope(setup.streams.torch_seed("torch/actors" if nonce == 1 else f"torch/actors/{nonce}")):
            states = ClientStates() if isinstance(setup.query, TrainingByAlgorithm) else None
            self.executor = honest = Executor(cast.client.steps, setup, contexts, learner, None, changes, states)
            watch(honest.steps)

            def cheating(kind: type[ClientSteps], poisoned: Learner, own: Sequence[Change]) -> Executor:
                with poisoned.torch_scope():
                    executor = Executor(
                        kind, setup, contexts.with_own_copies(), poisoned, honest.compressors, own, states
                    )
                watch(executor.steps)
                return executor

            self._cheating = CheatingExecutors(cheats, honest, learner, cheating)
            compute: Compute = (self._cheating if cheats.all else honest).update_for
            services = account, partial(_in_time, compute, network) if isinstance(network, TimedNetwork) else compute
            create = partial(_party, cast, cheats, contexts, network.port, lambda: services, watch)
            self.system = ActorSystem(
                network, create, self.screen, round(setup.expected_cohort), bool(self.custom_roles)
            )
            self.parameter_server: ParameterServer = _actor_in(self.system.actor(PARAMETER_SERVER))
        self.screen.latest = self.parameter_server
        if isinstance(self.parameter_server, BufferingParameterServer):
            honest.wave_of = self.parameter_server.wave_of
        if honest.compressors:
            honest.compressors.on_copy = watch
            watch(self.parameter_server.expander and self.parameter_server.expander.own)

    def checkpoint_state(self) -> State:
        steps = {name: each.steps for name, each in self._cheating.by_name.items()}
        return {"actors": joint_state(self.system.actors), "steps": joint_state(self._honest_parts() | steps)}

    def restore_state(self, state: State) -> None:
        with self._learner.torch_scope():
            for name, own in transposed(state["actors"]).items():
                self.system.actor(name).restore_state(own)
            for name, own in transposed(state["steps"]).items():
                (self._honest_parts().get(name) or self._cheating.named(name).steps).restore_state(own)

    def _honest_parts(self) -> dict[str, Stateful]:
        parts = {
            "honest": self.executor.steps,
            "compressors": self.executor.compressors,
            "algorithm": self.executor.states,
        }
        return {name: each for name, each in parts.items() if each is not None}


def _in_time(compute: Compute, network: TimedNetwork, client: int, request: GlobalModel) -> Update:
    network.begin_work(client_name(client), request.round)
    return compute(client, request)


def _actor_in(party: Receiver) -> Any:
    return party.honest if isinstance(party, PartyAmongCheats) else party


def _class_for(role: str, cast: Cast, protocol: Protocol) -> Any:
    """Returns the user's class for a role, if it fits the protocol's own."""
    own = (protocol.parameter_server or ParameterServer) if role == PARAMETER_SERVER else protocol.parties()[role][0]
    given = cast.replacements().get(role.replace("-", "_"), own)
    if not issubclass(given, own):
        raise InputError(f"With federation.buffer, {given.__name__} must derive from actors.{own.__name__}.")
    if not isinstance(protocol, BufferedProtocol) and issubclass(given, BufferingParameterServer | BufferingServer):
        raise InputError(f"{given.__name__} plays buffered rounds, and these have no federation.buffer.")
    return given


def _party(
    cast: Cast,
    cheats: Cheats,
    contexts: Contexts,
    port: Port,
    services: Callable[[], tuple[Account, Compute]],
    watch: Watch,
    name: str,
) -> Receiver:
    """Returns the party of that name, with its own view of the setup."""
    party, own_cheats = party_named(name), cheats.of(name) if cheats.all else ()
    is_client, has_own_class = party.role == "client", own_cheats and any(each.actor for each in own_cheats)
    setup = (contexts.with_own_copies() if has_own_class else contexts).of(party)

    def create(kind: Any) -> Actor:
        actor = kind(name, port, setup, OwnUpdates(name, services)) if is_client else kind(name, port, setup)
        watch(actor)
        return actor

    honest = create(cast.client if is_client else _class_for(party.role, cast, setup.protocol))
    if is_client and setup.protocol.is_own:
        watch(vars(honest)["_part"])
    return PartyAmongCheats(honest, own_cheats, create) if own_cheats or (is_client and cheats.all) else honest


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
        oldest = server.oldest_round if isinstance(server, BufferingParameterServer) else None
        self.network.close_round(self.round, oldest)
        self.account.close_round()

    def record_of(self, outcome: Outcome) -> dict[str, Any]:
        """Returns how a round ended, as its record begins."""
        record: dict[str, Any] = {
            "round": outcome.round,
            "status": "completed" if outcome.abort_reason is None else "aborted",
            "included": list(outcome.included),
            "left_out": outcome.left_out,
            "reason": outcome.abort_reason,
            "virtual_seconds": self.network.clock.now / 1e6,
        }
        if outcome.terms is not None:
            record["staleness"] = [outcome.terms[each].staleness for each in outcome.included]
        return record

    def checkpoint_state(self) -> State:
        return {"round": self.round, "seconds_in_rounds": self.round_seconds} | self.parties.checkpoint_state()

    def restore_state(self, state: State) -> None:
        self.round, self.round_seconds = state["round"], state["seconds_in_rounds"]
        self.parties.restore_state(state)
