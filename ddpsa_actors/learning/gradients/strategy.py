"""Finds out, on a few records, the fastest way to a model's per-record gradients that is right."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import starmap

import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.gradients import general
from ddpsa_actors.learning.gradients.compact_forms import CompactForm, Dense
from ddpsa_actors.learning.gradients.safety import agree, evaluating, keeps_records_apart, refuse_unsafe_layers
from ddpsa_actors.learning.gradients.tuned import Tapped, TunedLayer, tapped_pass, tunable_layers
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.torch_state import random_state, seed_torch
from ddpsa_actors.runtime.logs import log

_SURVEYED_RECORDS = 4096


@dataclass(frozen=True)
class Strategy:
    tuned: list[TunedLayer]
    can_vectorise: bool
    """Whether torch.func handles the parameters that no tuned layer covers."""
    is_random: bool
    changes_input: bool
    values_per_record: int
    """Roughly how many numbers a pass holds for each record."""


def trial_records(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Seven records that differ as much as any, in padding and in size, so that a sort or a trim shows."""
    surveyed = torch.arange(0, len(x), -(-len(x) // _SURVEYED_RECORDS), device=x.device)
    values = x[surveyed].reshape(len(surveyed), -1).float()
    measures = (values == values[:, -1:]).sum(1), values.abs().sum(1)
    extremes = [int(surveyed[pick(measure)]) for measure in measures for pick in (torch.argmax, torch.argmin)]
    rows = [*extremes, 0, len(x) // 2, len(x) - 1]
    return x[rows], y[rows]


def choose_strategy(model: nn.Module, layout: Layout, loss: Loss, x: Tensor, y: Tensor) -> Strategy:
    refuse_unsafe_layers(model)
    weights = layout.weights()
    try:
        seed_torch(0, x.device)
        for parameter in layout.parameters.values():  # Weights of zero would hide what the trials look for.
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.01)
        return _by_trial(model, layout, loss, x, y, may_batch=keeps_records_apart(model, loss, x, y))
    except InputError:
        raise
    except Exception as error:
        # The loop is right for any model. If the error is real, a client meets it and is named.
        log(logging.WARNING, "the model failed a trial; using a one-record loop", cause=describe(error))
        return Strategy([], can_vectorise=False, is_random=True, changes_input=True, values_per_record=layout.size)
    finally:
        layout.load(weights)


def _by_trial(model: nn.Module, layout: Layout, loss: Loss, x: Tensor, y: Tensor, may_batch: bool) -> Strategy:
    state = random_state(x.device)
    scratch = x.clone()
    activations = _activations_per_record(model, scratch)
    is_random = not torch.equal(state, random_state(x.device))
    # Two sizes and two orders, so that neither a sequence length nor a sort passes for the batch.
    layers = [each.layer for each in _row_per_record(model, loss, tunable_layers(model), x[:3].flip(0), y[:3].flip(0))]
    tapped = _row_per_record(model, loss, layers, x, y)
    one_by_one = torch.cat([loss(model(x[row, None].clone()), y[row, None]) for row in range(len(x))])
    if not may_batch or not (is_random or agree(one_by_one.detach(), loss(model(x.clone()), y).detach())):
        tapped = []  # A record's loss depends on its batch, if only on the size.
    with evaluating(model) if is_random else nullcontext():
        tapped = _matching_autograd(model, layout, loss, [each.layer for each in tapped], x, y)
    forms = {name: form for each in tapped for name, form in each.forms(layout.dtype).items()}
    if is_random and len(forms) < len(layout.parameters):
        tapped, forms = [], {}  # Two passes would draw two different masks for one record.
    rest = {name: each for name, each in layout.parameters.items() if name not in forms}
    written_out = [name for name in layout.parameters if name in rest or isinstance(forms[name], Dense)]
    return Strategy(
        tuned=[each.layer for each in tapped],
        can_vectorise=bool(rest) and _can_vectorise(model, loss, rest, x, y, is_random),
        is_random=is_random,
        changes_input=scratch._version > 0 or not agree(scratch, x, exactly=True),
        values_per_record=3 * activations + 2 * sum(layout.parameters[name].numel() for name in written_out),
    )


def _activations_per_record(model: nn.Module, x: Tensor) -> int:
    counts = [x.numel()]

    def count(module: nn.Module, inputs: object, outputs: object) -> None:
        first = outputs[0] if isinstance(outputs, tuple) else outputs
        counts.append(first.numel() if isinstance(first, Tensor) else 0)

    hooks = [module.register_forward_hook(count) for module in model.modules()]
    try:
        model(x)
    finally:
        for hook in hooks:
            hook.remove()
    return sum(counts) // len(x)


def _row_per_record(model: nn.Module, loss: Loss, layers: list[TunedLayer], x: Tensor, y: Tensor) -> list[Tapped]:
    """The layers whose row i belongs to record i alone: weighting a record's loss scales just that row."""
    weights = 2.0 ** torch.arange(len(x), device=x.device)
    passes = []
    for weighting in (None, weights):
        seed_torch(0, x.device)
        passes.append(tapped_pass(model, loss, layers, x.clone(), y, weighting)[1])
    weighted = {each.layer.module: each.backprops.reshape(len(x), -1) for each in passes[1]}
    return [
        each
        for each in passes[0]
        if each.layer.module in weighted
        and agree(each.backprops.reshape(len(x), -1), weighted[each.layer.module] / weights[:, None])
    ]


def _matching_autograd(
    model: nn.Module, layout: Layout, loss: Loss, layers: list[TunedLayer], x: Tensor, y: Tensor
) -> list[Tapped]:
    """The layers whose forms add up to the ordinary gradient. A model that differentiates itself has none."""
    seed_torch(0, x.device)
    tapped = tapped_pass(model, loss, layers, x.clone(), y)[1]
    if not tapped:
        return []
    seed_torch(0, x.device)
    found = torch.autograd.grad(
        loss(model(x.clone()), y).sum(), list(layout.parameters.values()), materialize_grads=True
    )
    expected = dict(zip(layout.parameters, found, strict=True))
    ones = torch.ones(1, len(x), dtype=layout.dtype, device=x.device)

    def adds_up(name: str, form: CompactForm) -> bool:
        total = ones.new_empty(1, expected[name].numel())
        form.sum_into(total, ones, slice(None))
        return agree(expected[name].to_dense().reshape(1, -1), total)

    return [each for each in tapped if all(starmap(adds_up, each.forms(layout.dtype).items()))]


def _can_vectorise(
    model: nn.Module, loss: Loss, rest: general.Parameters, x: Tensor, y: Tensor, is_random: bool
) -> bool:
    try:
        _, gradients = general.vectorised(model, loss, rest, x[:2].clone(), y[:2])
    except Exception:  # Control flow on values, or an operation that has no batching rule.
        return False
    _, expected = general.looped(model, loss, rest, x[:2], y[:2])
    return is_random or all(agree(gradients[name], expected[name]) for name in rest)
