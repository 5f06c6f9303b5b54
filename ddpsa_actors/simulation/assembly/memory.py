"""The estimate of a run's memory, by which one that would not fit is refused before it starts."""

import math
from itertools import pairwise

from ddpsa_actors.learning.data.dataset import Dataset
from ddpsa_actors.learning.data.records import BYTES_PER_PARAMETER, parts_of, require_memory
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.scenario.modes import ALGORITHM
from ddpsa_actors.scenario.names import role_of
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import has_trait
from ddpsa_actors.simulation.assembly.protocols import cohorts_for, protocol_for, scheme_for

_WORKING_VECTORS = 12
_VECTORS_PER_JUDGED_CLIENT = 7
_COPIES_OF_RECORDS = 3
_COPIES_OF_MODEL = 4
"""These copies include the activations of a pass."""
_BYTES_PER_MESSAGE = 500
_BYTES_PER_NEIGHBOUR = 900
_BYTES_PER_PROOF_ANSWER = 5000
_BYTES_PER_CLIENT = 1000
_BYTES_PER_ACTIVE_CLIENT = 4000


def sizes_of_layers(scenario: Scenario, supplied: Supplied, dataset: Dataset) -> dict[str, int] | None:
    """Returns the size of each parameter of a linear model or an MLP, or None where only torch can tell."""
    settings = scenario.model
    needs_torch = supplied.model is not None or parts_of(dataset.train.x) or has_trait(scenario, ALGORITHM)
    if needs_torch or settings.kind not in ("linear", "additive", "mlp"):
        return None
    inputs, outputs = (math.prod(each.shape[1:]) for each in dataset.train)
    hidden = settings.hidden if settings.kind == "mlp" else []
    sizes: dict[str, int] = {}
    for number, (width, next_width) in enumerate(pairwise([inputs, *hidden, len(dataset.classes) or outputs])):
        sizes |= {f"{number}.weight": width * next_width, f"{number}.bias": next_width}
    return sizes


def require_memory_for_model(scenario: Scenario, parameters: int) -> None:
    what = f"A model of {parameters:,} parameters"
    require_memory(what, BYTES_PER_PARAMETER * parameters, scenario.training.memory_gb)


def require_memory_for(
    scenario: Scenario, dataset: Dataset, parameters: int, model_bytes: int, supplied: Supplied
) -> None:
    federation, clients, servers = scenario.federation, len(dataset.sizes), scenario.servers
    cohort = federation.clients_per_round or min(clients, round(1.5 * federation.client_rate * clients) + 10)
    cohort = round(cohorts_for(scenario, clients).most_at_work) if federation.buffer else cohort
    scheme = scheme_for(scenario, parameters, supplied)
    per_upload = (scheme.long_shares if scheme else 1) * (scenario.compression.keep or 1)
    # All of a round's shares are in flight at once.
    vectors: float = cohort * per_upload + 2 * servers + _WORKING_VECTORS + 4 * (scenario.releases_per_round - 1)
    what = f"A round of {cohort:,} clients, {servers} servers and {parameters:,} parameters"
    if scenario.observe.invariants:
        vectors += cohort * _VECTORS_PER_JUDGED_CLIENT
        what += ", with the updates that observe.invariants keeps,"
    if late := 0 if federation.buffer else _late_uploads(scenario, clients, cohort, parameters):
        vectors += late * per_upload
        what = f"{what.removesuffix(',')}, with {late:,.0f} late uploads still on their way,"
    actors = clients * _BYTES_PER_CLIENT + cohort * (_BYTES_PER_ACTIVE_CLIENT + servers * _BYTES_PER_MESSAGE)
    if masking := protocol_for(scenario, clients, supplied).trust().masking:
        actors += cohort * (neighbours := masking.graph_for(cohort).neighbours) * _BYTES_PER_NEIGHBOUR
        what = f"{what.removesuffix(',')}, with {neighbours:,} neighbours for each client,"
    if scenario.defences.max_norm and servers:
        actors += cohort * (servers + 10) * _BYTES_PER_PROOF_ANSWER
    needed = _COPIES_OF_RECORDS * dataset.nbytes + _COPIES_OF_MODEL * model_bytes + 8 * parameters * vectors + actors
    require_memory(what, needed, scenario.training.memory_gb)


def _late_uploads(scenario: Scenario, clients: int, cohort: int, parameters: int) -> float:
    """Returns about how many uploads of earlier rounds are in flight. A round that one misses lasts its deadline."""
    network, last, chance = scenario.network, scenario.training.rounds, cohort / clients

    def rounds_late(milliseconds: float, rounds: int = last) -> float:
        return min(rounds, last - 1, milliseconds // (scenario.federation.deadline_ms + 2 * network.latency_ms))

    transfer_ms = 8e-3 * 8 * parameters / network.bandwidth_mbps if network.bandwidth_mbps else 0.0
    late = cohort * rounds_late(network.jitter_ms / 2 + transfer_ms)
    for fault in (each for each in scenario.faults if each.delay_ms and role_of(each.actor) == "client"):
        rounds = len(fault.rounds) if fault.rounds else max(0, last + 1 - fault.from_round)
        late += chance * rounds_late(fault.delay_ms or 0, rounds)
    for device in scenario.devices:
        members = (device.share or 0) * clients + sum(role_of(name) == "client" for name in device.actors or ())
        late += chance * members * rounds_late(device.latency_ms)
    return late
