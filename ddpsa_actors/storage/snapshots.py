"""A snapshot takes a simulation's state between two rounds as JSON and arrays. Restoring it runs no code from it."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from ddpsa_actors.errors import InputError, RunError
from ddpsa_actors.learning.data.records import Array
from ddpsa_actors.rounds.client import ClientSteps
from ddpsa_actors.rounds.messages import Garbled
from ddpsa_actors.runtime.actor import Actor
from ddpsa_actors.runtime.messages import Envelope, Message
from ddpsa_actors.runtime.network import Network
from ddpsa_actors.runtime.timed_network import Staged
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.checkpoint import (
    Accounts,
    Encoded,
    NetworkState,
    Progress,
    State,
    StoppingState,
    StoredEnvelope,
    TrafficCounts,
)

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


class Encoder:
    """An array or message that is held twice is encoded once, as a model in flight to many clients is."""

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.messages: list[Any] = []
        self._encoded: dict[int, list[Any]] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, np.integer | np.floating | np.bool_):
            return value.item()
        if isinstance(value, Message) or (isinstance(value, np.ndarray) and value.dtype.kind in "biuf"):
            if id(value) not in self._encoded:
                self._encoded[id(value)] = self._encode_shared(value)
            return self._encoded[id(value)]
        if isinstance(value, bytes):
            return ["bytes", value.hex()]
        if isinstance(value, dict):
            if {*map(type, value), *map(type, value.values())} <= {str, int}:  # One entry for each client, say.
                return ["dict", list(value.items())]
            return ["dict", [[self.encode(key), self.encode(item)] for key, item in value.items()]]
        if isinstance(value, Envelope) or type(value) in _COLLECTIONS.values():
            are_names = set(map(type, value)) <= {str}  # A cohort, say.
            return [type(value).__name__, list(value if are_names else map(self.encode, value))]
        raise RunError(
            f"A checkpoint cannot hold a {type(value).__name__}; `remembers` and `state` take plain data and arrays."
        )

    def _encode_shared(self, value: Array | Message) -> list[Any]:
        if isinstance(value, Message):
            content = {each.name: self.encode(getattr(value, each.name)) for each in fields(value)}
            self.messages.append([type(value).__name__, content])
            return ["message", len(self.messages) - 1]
        name = str(len(self.arrays))
        self.arrays[name] = np.require(value, requirements="C")
        return ["array", name]


class Decoder:
    def __init__(self, arrays: dict[str, Array], messages: list[Any]) -> None:
        self._arrays = arrays
        self._messages: list[Message] = []
        kinds = {kind.__name__: kind for kind in _descendants(Message)}
        for kind, content in messages:
            if kind not in kinds:
                raise InputError(f"The checkpoint holds a message of the kind {kind}. Define that class, then resume.")
            self._messages.append(kinds[kind](**{name: self.decode(item) for name, item in content.items()}))

    def decode(self, encoded: Any) -> Any:
        match encoded:
            case ["array", name]:
                return self._arrays[name]
            case ["message", number]:
                return self._messages[number]
            case ["bytes", text]:
                return bytes.fromhex(text)
            case ["dict", pairs]:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case ["Envelope", items]:
                return Envelope(*map(self.decode, items))
            case [kind, items]:
                return _COLLECTIONS[kind](map(self.decode, items))
        return encoded


def _descendants(base: type[Message]) -> Iterator[type[Message]]:
    # A dataclass with slots replaces its first version; the later one of a name wins.
    for kind in base.__subclasses__():
        yield kind
        yield from _descendants(kind)


def snapshot_of(simulation: Simulation) -> tuple[State, dict[str, Array]]:
    encoder, ledger, stopping = Encoder(), simulation.ledger, simulation.stopping
    state = State(
        Progress(
            simulation.round,
            simulation.completed,
            simulation.incomplete,
            simulation.outcomes_hash.hex(),
            simulation.diagnostics.non_finite_records,
            simulation.round_seconds,
        ),
        Accounts(ledger.accounts, ledger.last_charged, ledger.curve),
        TrafficCounts(simulation.traffic.counts, simulation.traffic.most_values),
        StoppingState(stopping.reason, stopping.best, stopping.waited),
        simulation.exchange.sample,
        _network_state(simulation, encoder),
        _remembered(simulation.system.actors, encoder),
        encoder.messages,
        _remembered(_steps_of(simulation), encoder),
        simulation.unlisted.changed(),
        simulation.lost_state,
    )
    return state, encoder.arrays


def restore(simulation: Simulation, state: State, arrays: dict[str, Array]) -> None:
    decoder, progress, ledger = Decoder(arrays, state.messages), state.progress, simulation.ledger
    simulation.round = ledger.rounds = progress.rounds
    simulation.completed, simulation.incomplete = progress.completed, progress.with_clients_left_out
    simulation.outcomes_hash = bytes.fromhex(progress.outcomes_hash)
    simulation.diagnostics.non_finite_records = progress.non_finite_records
    simulation.round_seconds = progress.seconds_in_rounds
    ledger.accounts, ledger.last_charged = state.accounts.rounds_by_client, state.accounts.last_round_by_client
    ledger.curve, ledger.worst = state.accounts.worst_by_round, max(ledger.accounts.values(), default=0)
    simulation.traffic.counts, simulation.traffic.most_values = state.traffic.by_name, state.traffic.most_values
    stopping = simulation.stopping
    stopping.reason, stopping.best, stopping.waited = state.stopping.reason, state.stopping.best, state.stopping.waited
    simulation.exchange.sample = state.exchange
    # Actors come first: a new one may touch its alarm, and the clock's state must have the last word.
    with simulation.learning.problem.torch_settings.scoped():
        for tables, named in ((state.actors, simulation.system.actor), (state.steps, _steps_of(simulation).get)):
            for attribute, table in tables.items():
                for name, value in decoder.decode(table).items():
                    _remind(named(name), attribute, value)
    simulation.lost_state = state.lost if simulation.is_finished else sorted({*state.lost, *state.unlisted})
    _restore_network(simulation.network, state.network, decoder)


def _steps_of(simulation: Simulation) -> dict[str, Any]:
    """Returns the objects besides actors that remember something for the clients."""
    is_custom = simulation.cast.client.steps is not ClientSteps or simulation.scenario.cheaters("client")
    found: dict[str, Any] = simulation.executor_with_cheats.all_steps() if is_custom else {}
    return found | ({"compressors": compressors} if (compressors := simulation.executor.compressors) else {})


def _remind(holder: Any, attribute: str, value: Any) -> None:
    """A checkpoint holds a plain dict, so a `defaultdict` or a `Counter` gets its kind back from the fresh one."""
    if isinstance(fresh := getattr(holder, attribute, None), dict) and type(fresh) is not dict and type(value) is dict:
        items, value = value, copy.copy(fresh)
        value.clear()
        value.update(items)
    setattr(holder, attribute, value)


def _remembered(actors: Mapping[str, Actor | ClientSteps], encoder: Encoder) -> dict[str, Encoded]:
    tables: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, actor in actors.items():
        for attribute in actor.remembers:
            if hasattr(actor, attribute):  # It may be set only in a later round.
                tables[attribute][name] = getattr(actor, attribute)
    return {attribute: encoder.encode(table) for attribute, table in tables.items()}


def _network_state(simulation: Simulation, encoder: Encoder) -> NetworkState:
    def stored(envelope: Envelope) -> StoredEnvelope:
        sender, recipient, message, sent_at, arrives_at = envelope
        try:
            return sender, recipient, encoder.encode(message), sent_at, arrives_at
        except RunError:
            if not simulation.screen.objection_to(envelope):
                raise
            return stored(envelope._replace(message=Garbled(message.round)))  # It will be ignored either way.

    network, clock = simulation.network, simulation.network.clock
    in_flight = [envelope for due in clock.in_flight.values() for envelope in due]
    stages = {position: each.stage for position, each in enumerate(in_flight) if isinstance(each, Staged)}
    messages, alarms = (list(map(stored, envelopes)) for envelopes in (in_flight, clock.alarms.values()))
    return NetworkState(clock.now, messages, alarms, network.tallies, stages, network.busy_until)


def _restore_network(network: Network, state: NetworkState, decoder: Decoder) -> None:
    def envelopes(stored: list[StoredEnvelope]) -> Iterator[Envelope]:
        return (Envelope(*map(decoder.decode, fields)) for fields in stored)

    network.clock.now = state.now
    network.clock.alarms = {alarm.recipient: alarm for alarm in envelopes(state.alarms)}
    network.clock.schedule(
        Staged.of(each, state.stages[position]) if position in state.stages else each
        for position, each in enumerate(envelopes(state.in_flight))
    )
    network.tallies, network.busy_until = state.tallies_by_round, state.busy_until
