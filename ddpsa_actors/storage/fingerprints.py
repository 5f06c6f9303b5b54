"""Fingerprints tell a resumed run or sweep that its inputs are unchanged, and find them again after a move."""

import hashlib
import math
import os
import pickle
from collections.abc import Container, Iterator, Mapping
from itertools import product
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from ddpsa_actors.actors.cast import Cast, custom_classes
from ddpsa_actors.federation.protocol import Protocol
from ddpsa_actors.federation.setup import Setup
from ddpsa_actors.learning.algorithm import Algorithm
from ddpsa_actors.learning.data.arrays import as_array
from ddpsa_actors.learning.data.dataset_reader import Columns, is_dataset
from ddpsa_actors.learning.data.from_python import is_client_list, is_frame
from ddpsa_actors.learning.inputs import varied_rows
from ddpsa_actors.learning.isolation.model import IsolatedModel
from ddpsa_actors.learning.layout import Layout, copy_of, tensors_hash
from ddpsa_actors.learning.optimizer import Optimizer, OptimizerState
from ddpsa_actors.learning.supplied import Supplied
from ddpsa_actors.privacy.clipping import ClippingRule
from ddpsa_actors.privacy.compression import Compressor
from ddpsa_actors.privacy.mechanisms.mechanism import Mechanism
from ddpsa_actors.privacy.plan import Plan
from ddpsa_actors.scenario.catalog import BUNDLED_FOLDER
from ddpsa_actors.scenario.modes import OPTIONS_OF, is_custom, names_a_class
from ddpsa_actors.scenario.named_files import NamedPath, named_paths, with_paths
from ddpsa_actors.scenario.schema import Scenario
from ddpsa_actors.scenario.user_code import source_file
from ddpsa_actors.simulation.assembly.learning import LearningParts
from ddpsa_actors.simulation.simulation import Simulation
from ddpsa_actors.storage.files import file_hash
from ddpsa_actors.storage.migrations.models import earlier_fingerprint

_SAMPLED_VALUES = 64


def changed_input(before: Mapping[str, str], simulation: Simulation, has_moved: bool) -> str | None:
    """Returns the first input that is not what it was.

    On another platform, whatever is computed differs in its last bits. The model is then known by its losses alone.
    """
    now, computed = fingerprints(simulation), {"starting model", "behaviour of the model in training"}
    computed |= {"input data"} if simulation.learning.problem.extractor else set()
    for what, fingerprint in before.items():
        if not ((has_moved and what in computed) or _agree(now.get(what), fingerprint, has_moved)):
            earlier = earlier_fingerprint(what, simulation.scenario, simulation.learning)
            if not _agree(earlier, fingerprint, has_moved):
                return what
    return None


def weight_fingerprints(name: str, tensors: dict[str, Any]) -> dict[str, str]:
    """Returns a hash of a state dict, and a few of its values by which it is known on another platform."""
    held = [each for _, each in sorted(tensors.items()) if isinstance(each, Tensor) and each.numel()]
    held, count = held[:: -(-len(held) // _SAMPLED_VALUES) or 1], max(1, _SAMPLED_VALUES // max(1, len(held)))
    samples = (each.detach().to_dense().flatten()[:: -(-each.numel() // count)] for each in held)
    values = (f"{abs(value):.4g}" for each in samples for value in each.tolist())
    return {name: tensors_hash(tensors), f"{name}_sample": " ".join(values)}


def weights_match(name: str, tensors: dict[str, Any], stored: Mapping[str, str], has_moved: bool) -> bool:
    found, sample = weight_fingerprints(name, tensors), f"{name}_sample"
    return found[name] == stored[name] or (has_moved and _agree(stored.get(sample), found[sample], has_moved))


def _agree(one: str | None, other: str, has_moved: bool) -> bool:
    """Some fingerprints are numbers of four digits, the last of which another platform may round the other way."""
    if one is None or not has_moved or len(one.split()) != len(other.split()):
        return one == other
    try:
        pairs = [(float(a), float(b)) for a, b in zip(one.split(), other.split(), strict=True) if a != b]
    except ValueError:
        return False
    return all(math.isclose(a, b, rel_tol=2e-3, abs_tol=1e-6) for a, b in pairs)


def fingerprints(simulation: Simulation) -> dict[str, str]:
    """Returns a fingerprint of each input, by the words in which an error names it."""
    learning, setup = simulation.learning, simulation.setup
    scenario, plan, problem, learner = setup.scenario, setup.plan, learning.problem, learning.learner
    penalty = learner.problem.penalty_gradient()
    found = {"input data": problem.dataset.fingerprint()}
    if problem.extractor:
        found["input of the extractor"] = problem.dataset.fingerprint(problem.extractor.records_hash)
    found["starting model"] = tensors_hash(problem.model.state_dict())
    found |= {f"code in {file.name}": file_hash(file) for file in _code_files(scenario)}
    found["behaviour of the model or loss"] = _behaviour(learning, is_training=False)
    if not problem.is_built_in:
        found["behaviour of the model in training"] = _behaviour(learning, is_training=True)
    if plan.guarantee.unverified:
        found["mechanism or clipping rule"] = _behaviour_of_plan(plan)
    if algorithm := learner.settings.procedure:
        found["algorithm"] = _hash_of(algorithm.prototype)
    if is_custom(scenario.compression.method):
        assert plan.compression is not None
        found["compressor"] = _hash_of(plan.compression.prototype)  # A trial call would be one that no client made.
    if is_custom(scenario.training.optimizer):
        found["optimizer"] = _behaviour_of_optimizer(simulation.optimizer, setup)
    if penalty:
        found["penalty"] = f"{np.abs(penalty(Layout(learner.problem.model).weights() + 0.1)).sum():.4g}"
    return found


def _code_files(scenario: Scenario) -> list[Path]:
    model, modes = scenario.model, (*attrgetter(*OPTIONS_OF)(scenario), *(each.does for each in scenario.adversaries))
    references = [model.factory, model.loss, model.features, *scenario.actors.classes.values()]
    references += filter(names_a_class, modes)
    return sorted(file for file in {source_file(each) for each in references if each} if file.is_file())


def _behaviour_of_optimizer(optimizer: Optimizer, setup: Setup) -> str:
    weights, state = setup.first_weights, OptimizerState()
    for gradient in (0.3, -0.1):
        weights = optimizer.step(weights, np.full_like(weights, gradient), state, 1)
    return f"{np.abs(weights - setup.first_weights).sum():.4g}"


def _behaviour_of_plan(plan: Plan) -> str:
    mechanism, groups, bounds = plan.guarantee.mechanism, len(plan.clipper.groups), plan.first_bounds()
    norms = np.tile([0.01, 1.0, 100.0], (groups, 1))
    found = [
        plan.scale_per_bound,
        *(mechanism.sample(4) if mechanism else ()),
        *plan.clipper.factors(norms, np.ones((1, groups)), np.array([3]))[0],
    ]
    moved = plan.next_bounds(bounds, np.full(plan.length, 0.1), 1.0)
    if moved is not None:
        found.extend(moved[:1])
    return " ".join([*plan.guarantee.unverified, *(f"{each:.6g}" for each in found)])


def _behaviour(learning: LearningParts, is_training: bool) -> str:
    """Returns the starting losses of a few records, which tell of changes in code that no fingerprinted file holds."""
    x, y = learning.learner.x, learning.learner.y
    rows, problem = varied_rows(x), learning.problem
    with problem.torch_settings.scoped():
        model = copy_of(problem.model).to(x.device)
        isolated = IsolatedModel(model if is_training else model.eval(), problem.loss)
        try:
            return " ".join(f"{loss:.4g}" for loss in isolated.answers(x[rows], y[rows]).losses.tolist())
        except Exception as error:  # The run itself reports it, with the client and the round.
            return type(error).__name__


def code_hashes(scenario: Scenario) -> list[str]:
    return sorted({file_hash(path) for path, is_code in named_paths(scenario) if is_code and path.is_file()})


def argument_hashes(supplied: Supplied, actors: Cast | None) -> dict[str, str]:
    """Code is known only by its name."""
    found = {name: _hash_of(getattr(supplied, name)) for name in supplied.names()}
    return found | ({"actors": _hash_of(custom_classes(actors))} if actors and actors.replacements() else {})


def _hash_of(value: Any) -> str:
    digest = hashlib.sha256()
    for part in _parts(value):
        digest.update(part)
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[bytes]:
    if isinstance(value, nn.Module):
        yield f"{type(value).__name__}{tensors_hash(value.state_dict())}".encode()
    elif is_frame(value):
        yield value.to_csv(index=False).encode()
    elif is_dataset(value):
        yield from _parts(value.arrays) if isinstance(value, Columns) else map(pickle.dumps, value.iter(batch_size=128))
    elif isinstance(value, Mapping):
        yield from (part for name, item in value.items() for part in (str(name).encode(), *_parts(item)))
    elif isinstance(value, Mechanism | ClippingRule | Compressor | Algorithm | Protocol):
        plain = {name: each for name, each in vars(value).items() if isinstance(each, int | float | str | tuple)}
        yield f"{type(value).__name__}{sorted(plain.items())}".encode()
    elif callable(value):
        yield getattr(value, "__name__", type(value).__name__).encode()
    elif isinstance(value, tuple) or (isinstance(value, list) and len(value) <= 3) or is_client_list(value):
        yield from (part for item in value for part in _parts(item))
    else:
        array = as_array(value, "data")
        yield repr((array.shape, array.dtype.str)).encode() + array.tobytes()


def relocated(scenario: Scenario, folder: Path, code_hashes: Container[str]) -> Scenario:
    """A missing path is looked for around `folder`, by as much of its end as can be found.

    Code is taken only if it has one of the hashes, since it will be run. Data is checked once it is read.
    """
    if all(_is_there(each) for each in named_paths(scenario)):
        return scenario
    roots = [each for start in (folder.absolute(), folder.resolve()) for each in (start, *start.parents)]

    def found(named: NamedPath) -> Path:
        if _is_there(named):
            return named.path
        parts = Path(os.path.normpath(named.path)).parts
        for cut, root in product(range(1, len(parts)), [*roots, BUNDLED_FOLDER]):
            place = root.joinpath(*parts[cut:])
            if NamedPath(place, named.is_code).files() and (not named.is_code or file_hash(place) in code_hashes):
                return place
        return named.path

    return with_paths(scenario, found)


def _is_there(named: NamedPath) -> bool:
    return os.path.exists(named.path) or bool(named.files())
