"""Chooses the fastest way to a model's per-record gradients that its trial shows to be right.

The choice is made on stand-ins and held-out rows, which are public. A path that followed a training record would let
that record change every client's update, so a trial on training records can only refuse the run.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ddpsa_actors.errors import InputError, describe
from ddpsa_actors.learning.gradients.compact_forms import Dense
from ddpsa_actors.learning.gradients.general import Parameters
from ddpsa_actors.learning.gradients.kept_state import BehaviourWatch, KeptStateError, StateWatch
from ddpsa_actors.learning.gradients.layers import LayerWithRule, layers_with_rules
from ddpsa_actors.learning.gradients.mixing import (
    MixingError,
    evaluating,
    keeps_many_apart,
    keeps_records_apart,
    may_regroup_unseen,
    operations_on,
    refuse_unsafe_layers,
)
from ddpsa_actors.learning.gradients.model_trial import ModelTrial, tamed, trial_records
from ddpsa_actors.learning.gradients.stand_ins import stand_ins
from ddpsa_actors.learning.inputs import Inputs, mapped, tensors_of
from ddpsa_actors.learning.layout import Layout, bytes_in
from ddpsa_actors.learning.torch_settings import seed_torch
from ddpsa_actors.runtime.logs import log

# Small passes reuse memory that is already mapped and cached, which a CPU rewards.
_PASS_BYTES = {"cpu": 1 << 25, "cuda": 1 << 31}
_LARGE_PASS_BYTES, _PASS_PER_MODEL = 1 << 29, 3
_MANY_MODULES, _PASS_BYTES_PER_MODULE = 32, 3 << 20
# A larger model gets a trial on fewer records, which would otherwise take as long as many rounds.
_LARGE_MODEL_BYTES = 1 << 25
_BATCH_FOR_STATE = 64
T = TypeVar("T")
# Scaling may spoil a record for its model, as it does a year.
_PREPARATIONS: tuple[Callable[[Any], Any], ...] = tamed, partial(mapped, torch.clone)


class TrialTerms(NamedTuple):
    held_out: tuple[Inputs, Tensor] | None = None
    """Some public records that are like the training records."""
    is_private: bool = True
    """Whether a bound is promised on what one unit can change. Without one, any record may decide the path."""
    is_built_in: bool = False
    """Whether the model and the loss are ours, which real records can show nothing new of."""
    claims_epsilon: bool = True
    """Without that claim, a model is refused only if its records have no losses of their own, or none that repeat."""


class _Quirks(NamedTuple):
    """This is what some records show of a model that a faster path could not allow for."""

    needs_records_alone: bool = False
    is_random: bool = False
    changes_input: bool = False
    misplaced: frozenset[nn.Module] = frozenset()
    """The layers whose rows are not in the order of the records."""

    def joined(self, other: "_Quirks") -> "_Quirks":
        return _Quirks(*(mine | theirs for mine, theirs in zip(self, other, strict=True)))  # type: ignore[operator]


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
    stand_ins: tuple[Inputs, Tensor] | None = None
    """A few public records that the model takes, if any were found."""
    may_regroup_later: bool = False
    """Whether other records may make it move a batch's rows, which no stand-in did. Every pass is then watched."""
    groups_as_tried: bool = False
    """Whether it sorted or masked the stand-ins too, so that the trial has allowed for that."""
    warnings: tuple[str, ...] = ()

    def records_per_pass(self, model: nn.Module, device: torch.device) -> int:
        """Every pass reads all the weights and calls every module, so a large or a deep model needs larger ones."""
        room, size = _PASS_BYTES[device.type], bytes_in(model)
        if size > _LARGE_MODEL_BYTES:
            room = max(room, _LARGE_PASS_BYTES, _PASS_PER_MODEL * size)
        elif (modules := len(list(model.modules()))) > _MANY_MODULES:
            room = max(room, min(_LARGE_PASS_BYTES, modules * _PASS_BYTES_PER_MODULE))
        return max(1, room // (self.values_per_record * Layout(model).dtype.itemsize))


def choose_strategy(training: ModelTrial, state: StateWatch, terms: TrialTerms) -> Strategy:
    """Tries the model on public records to choose its path, and on a few training records to refuse an unsafe one."""
    refuse_unsafe_layers(training.model, terms.claims_epsilon)
    layout, weights = training.layout, training.layout.weights()
    try:
        seed_torch(0, training.x.device)
        for parameter in layout.parameters.values():  # Weights of zero would hide what the trials look for.
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.01)
        if terms.is_built_in:
            return _on_public_records(training, terms, _Quirks())
        if not terms.claims_epsilon:
            return _tolerantly(training, state, terms)
        _first_that_runs(training, partial(_try_for_state, state, training))
        return _held_to_real_records(training, state, terms)
    finally:
        layout.load(weights)


def _held_to_real_records(training: ModelTrial, state: StateWatch, terms: TrialTerms) -> Strategy:
    strategy, quirks = _on_public_records(training, terms, _Quirks()), _Quirks()
    if terms.held_out:
        with suppress(InputError):  # The training records' own trial names it.
            quirks = _unforeseen(replace(training, x=terms.held_out[0], y=terms.held_out[1]), strategy, many=False)
        strategy = _on_public_records(training, terms, quirks) if any(quirks) else strategy
    with _leaving_no_state(training, strategy, state) if terms.claims_epsilon else nullcontext():
        in_training = _unforeseen(training, strategy, many=True)
    if not any(in_training):
        return strategy
    if terms.claims_epsilon:
        raise _unforeseen_error(in_training)
    return _on_public_records(training, terms, quirks.joined(in_training))


def _tolerantly(training: ModelTrial, state: StateWatch, terms: TrialTerms) -> Strategy:
    """Warns of the habits that would only void an epsilon."""
    warnings = []
    try:
        _first_that_runs(training, partial(_try_for_state, state, training))
    except KeptStateError as error:
        warnings.append(
            f"The model or the loss {error.habit}. No client sends that state, so the trained model and the "
            "checkpoint lack it. A run that claims an epsilon would be refused."
        )
    try:
        strategy = _held_to_real_records(training, state, terms)
    except InputError:
        x, y = trial_records(training.x, training.y, few=_is_large(training.model))
        if not replace(training, x=x, y=y).has_losses_of_its_own():
            raise
        strategy = _one_record_loop(training)
        warnings.append(
            "A record's results can depend on the other records in its batch or on earlier calls, so the model gets "
            "one record at a time. A run that claims an epsilon would be refused."
        )
    return replace(strategy, warnings=tuple(warnings))


def _one_record_loop(trial: ModelTrial) -> Strategy:
    return Strategy([], False, is_random=True, changes_input=True, values_per_record=trial.layout.size)


@contextmanager
def _leaving_no_state(training: ModelTrial, strategy: Strategy, state: StateWatch) -> Iterator[None]:
    """Refuses a model in which the trial on training records has left anything."""
    public = strategy.stand_ins and replace(training, x=strategy.stand_ins[0], y=strategy.stand_ins[1])
    behaviour = BehaviourWatch(public.first_records_gradient if public else list)
    state.settle()
    yield
    if not state.require_unchanged():
        behaviour.require_unchanged()


def _try_for_state(state: StateWatch, training: ModelTrial, few: ModelTrial, prepare: Callable[[Any], Any]) -> None:
    """A model may fit itself only to its first batch that is large enough."""
    state.try_on(few.x, few.y)
    if len(training.x) > len(few.x) and not _is_large(training.model):
        state.try_on(prepare(training.x[:_BATCH_FOR_STATE]), prepare(training.y[:_BATCH_FOR_STATE]))


def _on_public_records(training: ModelTrial, terms: TrialTerms, quirks: _Quirks) -> Strategy:
    cause = "its loss is not finite"
    for take in _sources(training, terms):
        try:
            if (few := _few_of(training, take)).has_finite_losses():
                return _checked(few, take, len(training.x), quirks)
        except MixingError:
            raise
        except Exception as error:
            cause = describe(error)
    # The loop is right for any model. If the error is real, a client meets it and is named.
    log(logging.WARNING, "the model failed a trial on stand-in records; using a one-record loop", cause=cause)
    return _one_record_loop(training)


Take = Callable[[int | None], tuple[Inputs, Tensor]]
"""It gives about so many records, or for None the few on which most trials run."""


def _sources(training: ModelTrial, terms: TrialTerms) -> Iterator[Take]:
    is_large = _is_large(training.model)

    def made_up(number: int, count: int | None) -> tuple[Inputs, Tensor]:
        return next(
            islice(stand_ins(training.model, training.x, training.y, count or (3 if is_large else 7)), number, None)
        )

    def real(x: Inputs, y: Tensor, prepare: Callable[[Any], Any], count: int | None) -> tuple[Inputs, Tensor]:
        some = (x[:count], y[:count]) if count else trial_records(x, y, few=is_large)
        return prepare(some[0]), prepare(some[1])

    yield from (
        partial(made_up, number) for number, _ in enumerate(stand_ins(training.model, training.x, training.y, 1))
    )
    for records in filter(None, (terms.held_out, None if terms.is_private else (training.x, training.y))):
        yield from (partial(real, *records, prepare) for prepare in _PREPARATIONS)


def _few_of(training: ModelTrial, take: Take) -> ModelTrial:
    x, y = take(None)
    return replace(training, x=x, y=y)


def _is_large(model: nn.Module) -> bool:
    return bytes_in(model) > _LARGE_MODEL_BYTES


def _checked(few: ModelTrial, take: Take, records: int, quirks: _Quirks) -> Strategy:
    """A model that mixes a few stand-ins is not refused for that, since they may be unlike any real record."""
    model, loss, is_apart = few.model, few.loss, False
    with suppress(InputError):
        is_apart = not quirks.needs_records_alone and keeps_records_apart(model, loss, few.x, few.y)
    if is_apart and not may_regroup_unseen(model, few.x):
        strategy = _by_trial(few, quirks, may_batch=True)
        if not strategy.with_rules:
            return strategy
        if keeps_many_apart(model, loss, *take(min(records, strategy.records_per_pass(model, few.x.device)))):
            seen = operations_on(model, few.x)
            may_regroup_later = (bool(seen.row_indices) or few.reads_values()) and not seen.has_moved_rows
            return replace(strategy, may_regroup_later=may_regroup_later, groups_as_tried=bool(seen.groupings))
    return _by_trial(few, quirks, may_batch=False)


def _by_trial(trial: ModelTrial, quirks: _Quirks, may_batch: bool) -> Strategy:
    parameters, habits, records = trial.layout.parameters, trial.habits(), (trial.x, trial.y)
    is_random, changes_input = habits.is_random or quirks.is_random, habits.changes_input or quirks.changes_input
    layers = [each for each in _with_row_per_record(trial) if each.module not in quirks.misplaced] if may_batch else []
    trial = trial.on_even_fractions()
    with evaluating(trial.model) if is_random else nullcontext():
        may_batch = may_batch and not trial.depends_on_batch(is_random=is_random and trial.habits().is_random)
        hooked = trial.matching_autograd(layers) if may_batch and layers else []
    forms = {name: form for each in hooked for name, form in each.forms(trial.layout.dtype).items()}
    with_rules, shapes = [each.layer for each in hooked], [each.backprops.shape[1:] for each in hooked]
    others = {name: each for name, each in parameters.items() if name not in forms}
    if others and with_rules and is_random:
        can_vectorise = trial.can_vectorise_beside(with_rules, shapes, others)
    else:
        can_vectorise = bool(others) and trial.can_vectorise(others, is_random)
    materialised = [each for name, each in parameters.items() if name in others or isinstance(forms[name], Dense)]
    values = 3 * habits.activations_per_record + 2 * sum(each.numel() for each in materialised)
    # A recurrent layer's gates are not among the outputs that were counted.
    values += sum(2 * each.backprops[0].numel() for each in hooked if isinstance(each.layer.module, nn.RNNBase))
    return Strategy(with_rules, can_vectorise, is_random, changes_input, values, others, shapes, may_batch, records)


def _with_row_per_record(trial: ModelTrial) -> list[LayerWithRule]:
    # Two sizes and two orders, so that neither a sequence length nor a sort passes for the batch.
    fewer = trial.on_fewer_reversed()
    layers = fewer.with_row_per_record(trial.with_common_inputs_marked(layers_with_rules(trial.model)))
    return trial.with_row_per_record(layers, against_overflow=True)


def _unforeseen(real: ModelTrial, strategy: Strategy, many: bool) -> _Quirks:
    """Returns what real records show that the strategy does not allow for. It refuses a model that mixes them."""
    model, loss = real.model, real.loss

    def quirks_in(few: ModelTrial, prepare: Callable[[Any], Any]) -> _Quirks:
        is_apart, habits = keeps_records_apart(model, loss, few.x, few.y), few.habits()
        if many and is_apart and strategy.with_rules:
            one_pass = slice(strategy.records_per_pass(model, few.x.device))
            is_apart = keeps_many_apart(model, loss, prepare(real.x[one_pass]), prepare(real.y[one_pass]))
        return _Quirks(
            strategy.may_batch and not is_apart,
            habits.is_random and not strategy.is_random,
            habits.changes_input and not strategy.changes_input,
            few.misplacing(strategy.with_rules),
        )

    quirks = _first_that_runs(real, quirks_in) or _Quirks()
    return quirks.joined(_Quirks(strategy.may_batch and _mixes_large_values(real, strategy)))


def _mixes_large_values(real: ModelTrial, strategy: Strategy) -> bool:
    """Taming changes a record with a large value, and with it any mark such as -9 that the model looks for."""
    one_pass = slice(strategy.records_per_pass(real.model, real.x.device))
    few, many = trial_records(real.x, real.y, few=_is_large(real.model)), (real.x[one_pass], real.y[one_pass])
    for keeps_apart, (x, y) in ((keeps_records_apart, few), (keeps_many_apart, many)):
        try:
            if not all(map(torch.equal, tensors_of(x), tensors_of(tamed(x)))):
                keeps_apart(real.model, real.loss, x, y)
        except Exception as error:  # Any other failure is met, and named, by a client.
            return isinstance(error, MixingError)
    return False


def _first_that_runs(real: ModelTrial, attempt: Callable[[ModelTrial, Callable[[Any], Any]], T]) -> T | None:
    """Tries a few real records in each preparation. If the model fails on them, a client meets that and is named."""
    for prepare in _PREPARATIONS:
        try:
            x, y = trial_records(real.x, real.y, few=_is_large(real.model))
            return attempt(replace(real, x=prepare(x), y=prepare(y)), prepare)
        except InputError:
            raise
        except Exception:
            continue
    return None


def _unforeseen_error(quirks: _Quirks) -> InputError:
    habit = "mixes or reorders a batch"
    if not (quirks.needs_records_alone or quirks.misplaced):
        habit = "draws random numbers" if quirks.is_random else "writes into its input"
    return InputError(
        f"On some training records the model {habit}, and on public records it does not. A slower path would allow for "
        "that, but no training record may choose the path. Give a validation set with such records, which is public, "
        "or make the model treat all records alike."
    )
