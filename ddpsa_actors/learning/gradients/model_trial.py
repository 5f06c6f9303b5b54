"""Experiments on a model with a few records. Each answers one question."""

import math
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddpsa_actors.learning.gradients import general
from ddpsa_actors.learning.gradients.agreement import agree, agree_row_by_row
from ddpsa_actors.learning.gradients.compact_forms import CompactForm
from ddpsa_actors.learning.gradients.tapped_pass import Tapped, tapped_pass
from ddpsa_actors.learning.gradients.tunable import TunedLayer
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.torch_state import random_state, seed_torch

_SURVEYED_RECORDS = 4096
_TAME_BITS = 10


def trial_records(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Seven records that differ as much as any, in padding and in size, so that a sort or a trim shows."""
    surveyed = torch.arange(0, len(x), -(-len(x) // _SURVEYED_RECORDS), device=x.device)
    values = x[surveyed].reshape(len(surveyed), -1).float()
    padding, size = (values == values[:, -1:]).sum(1), values.abs().sum(1)
    extremes = [int(surveyed[pick(measure)]) for measure in (padding, size) for pick in (torch.argmax, torch.argmin)]
    rows = [*extremes, 0, len(x) // 2, len(x) - 1]
    return x[rows], y[rows]


def tamed(records: Tensor) -> Tensor:
    """Each record scaled by a power of two into an ordinary range, so that no extreme one decides a model's path."""
    if not records.is_floating_point():
        return records
    finite = records.nan_to_num(0, 0, 0)
    exponents = torch.frexp(finite.reshape(len(records), -1).abs().amax(1).double()).exponent
    scales = torch.where(exponents.abs() <= _TAME_BITS, 1, 2.0 ** -exponents.clamp(min=-1000).double())
    return (finite * scales.reshape(-1, *[1] * (records.ndim - 1))).to(records.dtype)


class Habits(NamedTuple):
    is_random: bool
    changes_input: bool
    activations_per_record: int


@dataclass(frozen=True)
class ModelTrial:
    model: nn.Module
    layout: Layout
    loss: Loss
    x: Tensor
    y: Tensor

    def on_three_reversed(self) -> "ModelTrial":
        return replace(self, x=self.x[:3].flip(0), y=self.y[:3].flip(0))

    def on_stand_ins(self) -> "ModelTrial":
        """For tests that allow for rounding, which a private record must not tip one way or the other."""
        seed_torch(0, self.x.device)
        x, y = (torch.rand_like(each) if each.is_floating_point() else each for each in (self.x, self.y))
        stand_ins = replace(self, x=x, y=y)
        with suppress(Exception):  # The model may take real records only.
            if stand_ins._losses().isfinite().all():
                return stand_ins
        return self

    def habits(self) -> Habits:
        """What one forward pass shows."""
        state, scratch = random_state(self.x.device), self.x.clone()
        activations = _count_activations(self.model, scratch)
        return Habits(
            is_random=not torch.equal(state, random_state(self.x.device)),
            changes_input=scratch._version > 0 or not agree(scratch, self.x, exactly=True),
            activations_per_record=activations // len(self.x),
        )

    def depends_on_batch(self) -> bool:
        """Whether a record's loss differs when it is alone, if only because the batch is smaller."""
        if self.habits().is_random:
            return False  # Nothing can be told, and the mixing trial has had its say.
        one_by_one = torch.cat([self._losses(slice(row, row + 1)) for row in range(len(self.x))])
        return not agree(one_by_one.detach(), self._losses().detach())

    def with_row_per_record(self, layers: list[TunedLayer]) -> list[TunedLayer]:
        """The layers whose row i belongs to record i alone: weighting a record's loss scales just that row."""
        records = len(self.x)
        weights = 2.0 ** torch.arange(records, device=self.x.device)
        plain = self._tap(layers)
        weighted = {each.layer.module: each.backprops.reshape(records, -1) for each in self._tap(layers, weights)}
        return [
            layer
            for layer, _, backprops in plain
            if layer.module in weighted
            and agree_row_by_row(backprops.reshape(records, -1), weighted[layer.module] / weights[:, None])
        ]

    def unmoved_by_overflow(self, layers: list[TunedLayer]) -> list[TunedLayer]:
        """The layers whose rows stay as they are when other records' gradients are huge, or not finite."""
        records = len(self.x)
        is_other = torch.arange(records, device=self.x.device) % 2 == 1

        def kept_rows(weight_of_others: float) -> dict[nn.Module, Tensor]:
            tapped = self._tap(layers, torch.where(is_other, weight_of_others, 1.0))
            return {each.layer.module: each.backprops.reshape(records, -1)[~is_other] for each in tapped}

        usual, *disturbed = map(kept_rows, (1.0, 2.0**50, math.inf))
        return [
            layer
            for layer in layers
            if all(
                layer.module in each and agree_row_by_row(each[layer.module], usual[layer.module]) for each in disturbed
            )
        ]

    def matching_autograd(self, layers: list[TunedLayer]) -> list[Tapped]:
        """The layers whose gradients add up to the ordinary one. A model that differentiates itself has none."""
        if not (tapped := self._tap(layers)):
            return []
        expected, dtype = self._ordinary_gradient(), self.layout.dtype
        ones = torch.ones(1, len(self.x), dtype=dtype, device=self.x.device)

        def adds_up(name: str, form: CompactForm) -> bool:
            total = ones.new_empty(1, expected[name].numel())
            form.sum_into(total, ones, slice(None))
            return agree(expected[name].to_dense().reshape(1, -1), total)

        return [each for each in tapped if all(starmap(adds_up, each.forms(dtype).items()))]

    def can_vectorise(self, parameters: general.Parameters, is_random: bool) -> bool:
        """Whether torch.func gives what the one-record loop gives."""
        x, y = self.x[:2], self.y[:2]
        try:
            _, gradients = general.vectorised(self.model, self.loss, parameters, x.clone(), y)
        except Exception:  # Control flow on values, or an operation that has no batching rule.
            return False
        _, expected = general.looped(self.model, self.loss, parameters, x, y)
        return is_random or all(agree(gradients[name], expected[name]) for name in parameters)

    def _losses(self, rows: slice = slice(None)) -> Tensor:
        return self.loss(self.model(self.x[rows].clone()), self.y[rows])

    def _tap(self, layers: list[TunedLayer], weights: Tensor | None = None) -> list[Tapped]:
        seed_torch(0, self.x.device)
        return tapped_pass(self.model, self.loss, layers, self.x.clone(), self.y, weights)[1]

    def _ordinary_gradient(self) -> dict[str, Tensor]:
        seed_torch(0, self.x.device)
        parameters = self.layout.parameters
        found = torch.autograd.grad(self._losses().sum(), list(parameters.values()), materialize_grads=True)
        return dict(zip(parameters, found, strict=True))


def _count_activations(model: nn.Module, x: Tensor) -> int:
    counts = [x.numel()]

    def count(module: nn.Module, inputs: object, outputs: object) -> None:
        first = outputs[0] if isinstance(outputs, tuple) else outputs
        counts.append(first.numel() if isinstance(first, Tensor) else 0)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(count))
        model(x)
    return sum(counts)
