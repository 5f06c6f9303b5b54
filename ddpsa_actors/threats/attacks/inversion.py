"""Gradient inversion: records from an update."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.gradients.layers import hooked_pass
from ddpsa_actors.learning.inputs import rows_of_values
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.scenario.names import index_of
from ddpsa_actors.threats.attacks.side_information import SideInformation, normalised, root_mean_square
from ddpsa_actors.threats.knowledge import Knowledge

MOST_RECORDS = 8
_FEW_VALUES = 8
_SCORED_RECORDS = 200
_MATCHING_STEPS = 300
_SMOOTHNESS = 0.05


@dataclass(frozen=True)
class Recovered:
    """These are true records beside the guess that comes closest to each, in the shape of the data."""

    originals: Floats
    guesses: Floats


def invert(knowledge: Knowledge, side: SideInformation, target: str) -> dict[str, Any]:
    x = side.reference[0]
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        raise InputError(
            "The inversion attack recovers one real-valued tensor, and these records are integers or several."
        )
    count = max(1, min(MOST_RECORDS, int(knowledge.view.record_counts[index_of(target)])))
    estimates = knowledge.best_estimates(target)
    if not estimates:
        guesses, method = x.mean(0, keepdim=True).cpu().numpy(), "nothing to invert"
    else:
        round, update = next(iter(estimates.items()))
        side.engine.layout.load(knowledge.view.weights_in(round, target))
        if spans := _first_linear_layer(side, x):
            guesses, method = _closed_form(update[spans[0]], update[spans[1]], count), "closed form"
        else:
            guesses, method = _match_gradient(side, x, update, count), "gradient matching"
    scores, recovered = score_records(side, target, guesses)
    return scores | {"method": method, "recovered": recovered}


def score_records(side: SideInformation, target: str, guesses: Floats) -> tuple[dict[str, Any], Recovered]:
    """Returns cosine similarity to the closest guess, after taking away the average record."""
    shape = side.problem.dataset.train.x.shape[1:] or (-1,)
    originals, decoys, reference = (
        rows_of_values(each[0]).double().cpu().numpy()
        for each in (side.records_of(target, _SCORED_RECORDS), side.decoys, side.reference)
    )
    average = reference.mean(axis=0)
    guesses = np.nan_to_num(guesses.reshape(len(guesses), -1), posinf=0, neginf=0)
    directions = _own_part(originals, average), _own_part(decoys, average)
    similarity, by_chance = (each @ _own_part(guesses, average).T for each in directions)
    best, chance = similarity.max(axis=1), by_chance.max(axis=1)
    shown = np.argsort(-best, kind="stable")[:MOST_RECORDS]
    scores = {
        "score": float(best.mean()),
        "chance": float(chance.mean()),
        "chance_spread": max(
            float(chance.std() / math.sqrt(len(best))), _spread_of_luck(side, directions, len(guesses))
        ),
    }
    closest = guesses[similarity.argmax(axis=1)[shown]]
    return scores, Recovered(*(each.reshape(len(shown), *shape) for each in (originals[shown], closest)))


def _spread_of_luck(side: SideInformation, directions: tuple[Floats, Floats], guesses: int) -> float:
    """Returns how far random guesses set the target's records apart from the decoys."""
    generator, leads = side.streams.generator("luck"), []
    for _ in range(side.lucky_tries):
        random = normalised(generator.normal(size=(min(guesses, _SCORED_RECORDS), directions[0].shape[1])))
        score, chance = ((each @ random.T).max(axis=1).mean() for each in directions)
        leads.append(score - chance)
    return root_mean_square(np.array(leads))


def _own_part(records: Floats, average: Floats) -> Floats:
    """Returns the direction in which each record differs from the average one."""
    # Rounding in a guess of exactly the average must not pass for a direction.
    differences = np.where(np.isclose(records, average, 1e-5, 1e-7), 0, records - average)
    if len(average) > _FEW_VALUES:  # Otherwise a blank guess would resemble every dark image.
        differences -= np.outer(differences @ normalised(average), normalised(average))
    return normalised(differences)


def _first_linear_layer(side: SideInformation, x: Tensor) -> tuple[slice, slice] | None:
    """Returns where the weight and bias of a linear layer that takes the record itself lie in an update."""
    engine, y = side.engine, side.reference[1]
    if engine.strategy.is_looped:
        return None
    found = hooked_pass(engine.isolated, engine.strategy.with_rules, engine.strategy.others, x, y, Draws.of(x, y))
    for layer, inputs, _ in found.hooked:
        if isinstance(layer.module, nn.Linear) and len(layer.names) == 2 and torch.equal(inputs, x.reshape(len(x), -1)):
            return engine.layout.spans[layer.names["weight"]], engine.layout.spans[layer.names["bias"]]
    return None


def _closed_form(weight: Floats, bias: Floats, count: int) -> Floats:
    """A unit's weight gradient is its bias gradient times the record; of several, a mixture of them."""
    rows = weight.reshape(len(bias), -1)
    if count == 1:
        return (bias @ rows / (float(bias @ bias) or 1.0))[None]
    return np.array([rows[each] / bias[each] for each in np.flatnonzero(bias)] or [rows[0]])


def _match_gradient(side: SideInformation, x: Tensor, update: Floats, count: int) -> Floats:
    """Moves made-up records until their gradient points the way of the update, tensor by tensor."""
    engine = side.engine
    low, high, spread = x.min(), x.max(), float(x.std())
    wanted = [torch.from_numpy(normalised(update[span])).to(x) for span in engine.layout.spans.values()]
    jitter = side.streams.generator("inversion").normal(0, 0.1 * spread, (count, *x.shape[1:]))
    records = (x.mean(0) + torch.from_numpy(jitter).to(x)).requires_grad_()
    targets = _likely_labels(side, wanted[-1], count)
    optimizer = torch.optim.Adam([records, *([targets] if targets.requires_grad else [])], lr=0.2 * spread)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _MATCHING_STEPS)
    for _ in range(_MATCHING_STEPS):
        loss = engine.isolated.total_loss(records, targets)
        found = torch.autograd.grad(
            loss, list(engine.layout.parameters.values()), create_graph=True, materialize_grads=True
        )
        pairs = zip(found, wanted, strict=True)
        miss = torch.stack([1 - torch.cosine_similarity(each.flatten(), want, 0) for each, want in pairs]).sum()
        if records.ndim == 4:  # Images are mostly smooth.
            miss = miss + _SMOOTHNESS * sum(records.diff(dim=axis).abs().mean() for axis in (2, 3)) / spread
        optimizer.zero_grad()
        miss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        schedule.step()
        records.detach().clamp_(low, high)
    return records.detach().double().cpu().numpy()


def _likely_labels(side: SideInformation, last_tensor: Tensor, count: int) -> Tensor:
    """Cross-entropy pulls the last bias down for the classes that are present. A number is left to the search."""
    y = side.reference[1]
    rows = torch.arange(count, device=y.device)
    if y.is_floating_point():
        return y[rows % len(y)].clone().requires_grad_()
    if y[0].numel() == 1 and len(last_tensor) == len(side.problem.dataset.classes):
        present = last_tensor.argsort()[: max(1, int((last_tensor < 0).sum()))]
        return present[rows % len(present)].reshape(count, *y.shape[1:])
    return y[rows % len(y)]
