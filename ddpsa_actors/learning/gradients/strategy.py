"""Chooses the fastest way to a model's per-record gradients that its trial shows to be right."""

import logging
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.gradients.compact_forms import Dense
from ddpsa_actors.learning.gradients.kept_state import StateWatch
from ddpsa_actors.learning.gradients.mixing import keeps_many_apart, keeps_records_apart
from ddpsa_actors.learning.gradients.model_trial import ModelTrial, tamed, trial_records
from ddpsa_actors.learning.gradients.safety import evaluating, refuse_unsafe_layers
from ddpsa_actors.learning.gradients.tapped_pass import Tapped
from ddpsa_actors.learning.gradients.tunable import TunedLayer, tunable_layers
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.torch_state import seed_torch
from ddpsa_actors.runtime.logs import log

# Small passes reuse memory that is already mapped and cached, which a CPU rewards.
_PASS_BYTES = {"cpu": 1 << 25, "cuda": 1 << 31}


@dataclass(frozen=True)
class Strategy:
    tuned: list[TunedLayer]
    can_vectorise: bool
    """Whether torch.func handles the parameters that no tuned layer covers."""
    is_random: bool
    changes_input: bool
    values_per_record: int
    """Roughly how many numbers a pass holds for each record."""

    def records_per_pass(self, layout: Layout, device: torch.device) -> int:
        return max(1, _PASS_BYTES[device.type] // (self.values_per_record * layout.dtype.itemsize))


def choose_strategy(whole: ModelTrial, state: StateWatch) -> Strategy:
    """Tries the model on a few of the records, and refuses one that is unsafe."""
    refuse_unsafe_layers(whole.model)
    layout, weights = whole.layout, whole.layout.weights()
    try:
        seed_torch(0, whole.x.device)
        for parameter in layout.parameters.values():  # Weights of zero would hide what the trials look for.
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.01)
        for prepare in (tamed, torch.clone):  # Scaling may spoil a record for its model, as it does a year.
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


def _checked(whole: ModelTrial, state: StateWatch, prepare: Callable[[Tensor], Tensor]) -> Strategy:
    model, loss = whole.model, whole.loss
    x, y = map(prepare, trial_records(whole.x, whole.y))
    state.try_on(x, y)
    few = replace(whole, x=x, y=y)
    strategy = _by_trial(few, may_batch=keeps_records_apart(model, loss, x, y))
    one_pass = slice(strategy.records_per_pass(whole.layout, x.device))
    if strategy.tuned and not keeps_many_apart(model, loss, prepare(whole.x[one_pass]), prepare(whole.y[one_pass])):
        return _by_trial(few, may_batch=False)
    return strategy


def _by_trial(trial: ModelTrial, may_batch: bool) -> Strategy:
    parameters, habits = trial.layout.parameters, trial.habits()
    layers = _with_row_per_record(trial) if may_batch else []
    trial = trial.on_stand_ins()
    tapped = _tapped_layers(trial, layers, habits.is_random)
    forms = {name: form for each in tapped for name, form in each.forms(trial.layout.dtype).items()}
    if habits.is_random and len(forms) < len(parameters):
        tapped, forms = [], {}  # Two passes would draw two different masks for one record.
    rest = {name: each for name, each in parameters.items() if name not in forms}
    written_out = [each for name, each in parameters.items() if name in rest or isinstance(forms[name], Dense)]
    return Strategy(
        tuned=[each.layer for each in tapped],
        can_vectorise=bool(rest) and trial.can_vectorise(rest, habits.is_random),
        is_random=habits.is_random,
        changes_input=habits.changes_input,
        values_per_record=3 * habits.activations_per_record + 2 * sum(each.numel() for each in written_out),
    )


def _with_row_per_record(trial: ModelTrial) -> list[TunedLayer]:
    # Two sizes and two orders, so that neither a sequence length nor a sort passes for the batch.
    layers = trial.on_three_reversed().with_row_per_record(tunable_layers(trial.model))
    return trial.unmoved_by_overflow(trial.with_row_per_record(layers))


def _tapped_layers(trial: ModelTrial, layers: list[TunedLayer], is_random: bool) -> list[Tapped]:
    """Those whose gradients on the tuned path are the right ones."""
    with evaluating(trial.model) if is_random else nullcontext():
        return [] if not layers or trial.depends_on_batch() else trial.matching_autograd(layers)
