"""The mechanism, the clipping rule, the compressor and the algorithm, whether built in or the user's."""

import copy
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.lazy import class_in
from ddpsa_actors.learning.supplied import NOTHING, Supplied
from ddpsa_actors.privacy.accounting import Release, epsilon
from ddpsa_actors.privacy.clipping import UNCLIPPED, ClippingRule, Group
from ddpsa_actors.privacy.compression import Compression, Compressor
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism, PureMechanism
from ddpsa_actors.scenario.modes import (
    ALGORITHM,
    ALGORITHMS,
    CLIPPING_RULES,
    COMPRESSORS,
    MECHANISMS,
    NONE,
    OWN_BOUNDS,
    PERSONAL,
    is_custom,
)
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.tables import Clipping, has_trait, modes_of
from ddpsa_actors.scenario.user_code import own_copy, with_attributes

if TYPE_CHECKING:
    from ddpsa_actors.learning.algorithm import Algorithm, Procedure


def mechanism_for(scenario: Scenario, supplied: Supplied = NOTHING) -> Mechanism | None:
    name = scenario.privacy.mechanism
    if not is_custom(name):
        return _built_in(name, scenario.sharing.bits) if name in MECHANISMS else None
    own = own_copy(name, supplied.mechanism, "privacy.mechanism", Mechanism, options=scenario.privacy.options)
    mechanism: Mechanism = with_attributes(own.on_ring_of(scenario.sharing.bits), options=scenario.privacy.options)
    _require_usable(mechanism, scenario)
    return mechanism


@cache
def _built_in(name: str, bits: int) -> Mechanism:
    """Returns one object for each name and width, by which the accountants remember their results."""
    return class_in("privacy.mechanisms", MECHANISMS[name].home)().on_ring_of(bits)


def rule_from(settings: Clipping, supplied: Supplied = NOTHING) -> ClippingRule:
    if is_custom(settings.method):
        rule = own_copy(settings.method, supplied.clipping, "clipping.method", ClippingRule, options=settings.options)
    elif entry := CLIPPING_RULES.get(settings.method):
        rule = class_in("privacy", entry.home)()
    else:
        return UNCLIPPED
    vars(rule)["settings"] = settings
    return rule


def rule_at_each_site(scenario: Scenario, supplied: Supplied) -> ClippingRule:
    bound = scenario.clipping.bound / scenario.privacy.sites_per_person
    return rule_from(scenario.clipping.model_copy(update={"bound": bound}), supplied)


def compression_for(scenario: Scenario, supplied: Supplied, groups: Sequence[Group]) -> Compression | None:
    settings, precedes_clipping = scenario.compression, scenario.privacy.unit == "client"
    if settings.method == NONE:
        return None
    if not is_custom(settings.method):
        compressor = with_attributes(class_in("privacy", COMPRESSORS[settings.method].home)(), keep=settings.keep)
        return Compression.of(settings.method, compressor, groups, precedes_clipping)
    attributes: dict[str, Any] = {"keep": settings.keep, "options": settings.options}
    compressor = own_copy(settings.method, supplied.compressor, "compression.method", Compressor, **attributes)
    kind = type(compressor)
    for method in ("compress", "expand"):
        if getattr(kind, method) is getattr(Compressor, method):
            raise InputError(f"{kind.__name__} must define {method}(values, round, state).")
    return Compression.of(kind.__name__, compressor, groups, precedes_clipping)


def algorithm_for(scenario: Scenario, supplied: Supplied) -> "Algorithm | None":
    if not has_trait(scenario, ALGORITHM):
        return None
    from ddpsa_actors.algorithms import Algorithm, Personal

    name, patterns = scenario.training.algorithm, scenario.model.personal
    if not is_custom(name):
        return with_attributes(class_in("", (PERSONAL if patterns else ALGORITHMS[name]).home)(), patterns=patterns)
    attributes = {"options": scenario.training.algorithm_options, "patterns": patterns}
    own = own_copy(name, supplied.algorithm, "training.algorithm", Algorithm, "algorithms", **attributes)
    kind = type(own)
    if patterns and not isinstance(own, Personal):
        raise InputError(f"model.personal has no effect on {kind.__name__}. Derive it from algorithms.Personal.")
    if kind.is_personal is not Algorithm.is_personal and kind.personalise is Algorithm.personalise:
        raise InputError(f"{kind.__name__} has personal parameters, so it must define personalise(client).")
    for key, declared in {"sends": own.sends, "sends_back": own.sends_back}.items():
        lengths = declared.values() if isinstance(declared, Mapping) and "update" not in declared else [0]
        if not all(each is None or (isinstance(each, int) and each > 0) for each in lengths):
            raise InputError(
                f'{kind.__name__}.{key} must give a length or None for each name but "update", as in '
                f'{{"control": None, "counts": 10}}, and it is {declared!r:.80}.'
            )
    return with_attributes(own, **_containers_on_class(own))


def _containers_on_class(own: "Algorithm") -> dict[str, Any]:
    """Returns the lists and tables that it has from a user's class. Without a copy, all clients would share them."""
    users = (base for base in type(own).__mro__[::-1] if not base.__module__.startswith(("ddpsa_actors.", "builtins")))
    shared = {key: each for base in users for key, each in vars(base).items() if hasattr(each, "__setitem__")}
    return {key: shared[key] for key in shared.keys() - {*vars(own), "sends", "sends_back"} if key[:2] != "__"}


def procedure_for(scenario: Scenario, supplied: Supplied, parameters: int) -> "Procedure | None":
    algorithm = algorithm_for(scenario, supplied)
    return class_in("learning", "algorithm:Procedure")(algorithm, parameters) if algorithm else None


def has_personal_models(scenario: Scenario, supplied: Supplied) -> bool:
    is_personal = bool((procedure := procedure_for(scenario, supplied, 0)) and procedure.personalises)
    if is_personal and scenario.adversaries:
        raise InputError("[[adversaries]] measure the damage to one model, and here each client has its own.")
    return is_personal


def claims_epsilon(scenario: Scenario, supplied: Supplied) -> bool:
    """Says whether the run adds noise to bounds that no record decides, which is when its statement is `guaranteed`."""
    return scenario.privacy.mechanism != NONE and not rule_from(scenario.clipping, supplied).reads_records


def require_fit(rule: ClippingRule, mechanism: Mechanism | None, scenario: Scenario) -> None:
    """Refuses what the scenario cannot refuse by itself, since it does not know a user's classes."""
    privacy = scenario.privacy
    if not 0 <= rule.vote_share < 1:
        raise InputError(f"{rule.name}.vote_share must be at least 0 and under 1.")
    if scenario.defences.max_norm:
        _require_fit_for_max_norm(rule, mechanism, scenario)
    if not (rule.reads_records and mechanism):
        return
    if mechanism.is_integer or any(OWN_BOUNDS in mode.excludes for mode in modes_of(scenario)):
        raise InputError(
            f"{rule.name} gives each client a bound of its own, which allows only independent, continuous, local noise "
            "on records."
        )
    if privacy.epsilon_total and not privacy.nominal:
        raise InputError(
            f"{rule.name} reads its bound from private records, so privacy.epsilon_total would not hold. Accept a "
            "nominal epsilon with privacy.nominal = true."
        )


def require_no_state(rule: ClippingRule, groups: int) -> None:
    """Refuses a rule that changes as it is used, since a resumed run would get another result."""
    tried, states = copy.deepcopy(rule), set()
    for _ in range(2):  # The first use may fill a cache.
        tried.factors(np.ones((groups, 1)), np.ones((groups, 1)))
        tried.next_bounds(np.ones(groups), np.full(groups if rule.vote_share else 0, 0.1))
        states.add(repr(vars(tried)))
    if len(states) > 1:
        raise InputError(
            f"{rule.name} changes its own attributes, which a resumed run or a worker would not know of. Compute "
            "the next bounds from the current bounds and the votes alone."
        )


def _require_fit_for_max_norm(rule: ClippingRule, mechanism: Mechanism | None, scenario: Scenario) -> None:
    if rule.vote_share:
        raise InputError(f"{rule.name} has votes, which scaling an update down to defences.max_norm would distort.")
    if mechanism and mechanism.order != 2 and scenario.privacy.noise != "local":
        raise InputError(
            f"Scaling a clipped sum down to defences.max_norm can stretch L1 distances, to which {mechanism.name} is "
            'scaled. Set privacy.noise = "local".'
        )
    if mechanism and mechanism.is_integer and (is_custom(scenario.clipping.method) or scenario.clipping.decay < 1):
        raise InputError(
            "With integer noise the quantisation unit follows the clipping bound, and defences.max_norm needs one that "
            "stays the same. Use a static bound without clipping.decay."
        )


def _require_usable(mechanism: Mechanism, scenario: Scenario) -> None:
    name, privacy, order = mechanism.name, scenario.privacy, getattr(mechanism, "order", None)
    if order not in (1, 2):
        raise InputError(f"{name} must set order to 1 or 2: the norm that its noise is scaled to.")
    if order == 1 and scenario.clipping.norm == "l2":
        raise InputError(f'{name} is scaled to an L1 bound, which an L2 bound does not give. Set clipping.norm = "l1".')
    if privacy.epsilon_per_round and not isinstance(mechanism, PureMechanism):
        raise InputError(f"{name} is no PureMechanism, so set privacy.noise_multiplier or privacy.epsilon_total.")
    try:
        sample, again = (np.asarray(mechanism.sample(8)) for _ in range(2))
        epsilon(Release(mechanism, 1.0), 1, privacy.delta)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{name} failed to draw noise, or to account for it: {describe(error)}") from error
    if sample.shape != (8,) or sample.dtype != np.float64 or not np.isfinite(sample).all():
        raise InputError(
            f"{name} must draw finite float64 noise, with a row of request.length for each of request.actors."
        )
    if not np.array_equal(sample, again):
        raise InputError(
            f"{name} draws other noise for the same request, so a run could not be replayed. Use request.sampled."
        )
