"""Chooses the fastest way to a model's per-record gradients that its trial shows to be right."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.gradients.compact_forms import Dense
from ddpsa_actors.learning.gradients.general import Parameters
from ddpsa_actors.learning.gradients.kept_state import StateWatch
from ddpsa_actors.learning.gradients.layers import LayerWithRule, layers_with_rules
from ddpsa_actors.learning.gradients.mixing import (
    evaluating,
    keeps_many_apart,
    keeps_records_apart,
    refuse_unsafe_layers,
)
from ddpsa_actors.learning.gradients.model_trial import ModelTrial, tamed, trial_records
from ddpsa_actors.learning.inputs import mapped
from ddpsa_actors.learning.layout import Layout, bytes_in
from ddpsa_actors.learning.torch_settings import seed_torch
from ddpsa_actors.runtime.logs import log

# Small passes reuse memory that is already mapped and cached, which a CPU rewards.
_PASS_BYTES = {"cpu": 1 << 25, "cuda": 1 << 31}
_LARGE_PASS_BYTES, _PASS_PER_MODEL = 1 << 29, 3
# A larger model gets a trial on fewer records, which would otherwise take as long as many rounds.
_LARGE_MODEL_BYTES = 1 << 25


@dataclass(frozen=True)
class Strategy:
    with_rules: list[LayerWithRule]
    can_vectorise: bool
    """Whether torch.func handles `others`."""
    is_random: bool
    changes_input: bool
    values_per_record: int
    """Roughly how many numbers a pass holds for each record."""
    others: Parameters = field(default_factory=dict)
    """The parameters that no per-sample rule covers."""
    output_shapes: list[torch.Size] = field(default_factory=list)
    """The shape of one record's output at each layer that has a rule."""
    may_batch: bool = False
    """Whether a batch gives each record the loss that it has alone."""

    def records_per_pass(self, model: nn.Module, device: torch.device) -> int:
        """Every pass reads all the weights, so a large model needs larger ones."""
        room, size = _PASS_BYTES[device.type], bytes_in(model)
        if size > _LARGE_MODEL_BYTES:
            room = max(room, _LARGE_PASS_BYTES, _PASS_PER_MODEL * size)
        return max(1, room // (self.values_per_record * Layout(model).dtype.itemsize))


def choose_strategy(whole: ModelTrial, state: StateWatch) -> Strategy:
    """Tries the model on a few of the records, and refuses one that is unsafe."""
    refuse_unsafe_layers(whole.model)
    layout, weights = whole.layout, whole.layout.weights()
    try:
        seed_torch(0, whole.x.device)
        for parameter in layout.parameters.values():  # Weights of zero would hide what the trials look for.
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.01)
        for prepare in (
            tamed,
            partial(mapped, torch.clone),
        ):  # Scaling may spoil a record for its model, as it does a year.
            try:
                return _checked(whole, state, prepare)
            except InputError:
                raise
            except Exception as error:
                cause = describe(error)
    finally:
        layout.load(weights)
    # The loop is right for any model. If the error is real, a client meets it and is named.
    log(logging.WARNING, "the model failed a trial; using a one-record loop", cause=cause)
    return Strategy([], can_vectorise=False, is_random=True, changes_input=True, values_per_record=layout.size)


def _checked(whole: ModelTrial, state: StateWatch, prepare: Callable[[Any], Any]) -> Strategy:
    model, loss = whole.model, whole.loss
    x, y = map(prepare, trial_records(whole.x, whole.y, few=bytes_in(model) > _LARGE_MODEL_BYTES))
    state.try_on(x, y)
    few = replace(whole, x=x, y=y)
    strategy = _by_trial(few, may_batch=keeps_records_apart(model, loss, x, y))
    one_pass = slice(strategy.records_per_pass(model, x.device))
    if strategy.with_rules and not keeps_many_apart(
        model, loss, prepare(whole.x[one_pass]), prepare(whole.y[one_pass])
    ):
        return _by_trial(few, may_batch=False)
    return strategy


def _by_trial(trial: ModelTrial, may_batch: bool) -> Strategy:
    parameters, habits = trial.layout.parameters, trial.habits()
    layers = _with_row_per_record(trial) if may_batch else []
    trial = trial.on_stand_ins()
    with evaluating(trial.model) if habits.is_random else nullcontext():
        may_batch = may_batch and not trial.depends_on_batch(is_random=habits.is_random and trial.habits().is_random)
        hooked = trial.matching_autograd(layers) if may_batch and layers else []
    forms = {name: form for each in hooked for name, form in each.forms(trial.layout.dtype).items()}
    with_rules, shapes = [each.layer for each in hooked], [each.backprops.shape[1:] for each in hooked]
    others = {name: each for name, each in parameters.items() if name not in forms}
    can_vectorise = bool(others) and trial.can_vectorise(others, habits.is_random)
    if can_vectorise and with_rules and habits.is_random:
        can_vectorise = trial.can_vectorise_beside(with_rules, shapes, others)
    materialised = [each for name, each in parameters.items() if name in others or isinstance(forms[name], Dense)]
    values = 3 * habits.activations_per_record + 2 * sum(each.numel() for each in materialised)
    return Strategy(
        with_rules, can_vectorise, habits.is_random, habits.changes_input, values, others, shapes, may_batch
    )


def _with_row_per_record(trial: ModelTrial) -> list[LayerWithRule]:
    # Two sizes and two orders, so that neither a sequence length nor a sort passes for the batch.
    fewer = trial.on_fewer_reversed()
    layers = fewer.with_row_per_record(trial.with_common_inputs_marked(layers_with_rules(trial.model)))
    return trial.with_row_per_record(layers, against_overflow=True)
