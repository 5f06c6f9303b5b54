"""Experiments on a model with a few records. Each answers one question."""

import math
import warnings
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ddpsa_actors.learning.gradients.compact_forms import CACHED_VALUES, CompactForm
from ddpsa_actors.learning.gradients.general import Parameters, looped, vectorised, vectorised_beside_rules
from ddpsa_actors.learning.gradients.hooked_pass import HookedLayer, hooked_pass, standing_in
from ddpsa_actors.learning.gradients.layers import LayerWithRule
from ddpsa_actors.learning.gradients.mixing import evaluating
from ddpsa_actors.learning.inputs import Inputs, Like, mapped, rows_of_values, tensors_of, with_fractions
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.torch_settings import random_state, seed_torch

_SURVEYED_RECORDS = 4096
_TAME_BITS = 10


def trial_records(x: Like, y: Tensor, few: bool = False) -> tuple[Like, Tensor]:
    """Returns seven records, or three, that differ as much as any in padding and in size, so that a sort or a trim
    shows.
    """
    surveyed = torch.arange(0, len(x), -(-len(x) // _SURVEYED_RECORDS), device=x.device)
    parts = [rows_of_values(each[surveyed]).float() for each in tensors_of(x)]
    padding = torch.stack([(each == each[:, -1:]).sum(1) for each in parts]).sum(0)
    size = torch.stack([each.abs().sum(1) for each in parts]).sum(0)
    extremes = [int(surveyed[pick(measure)]) for measure in (padding, size) for pick in (torch.argmax, torch.argmin)]
    rows = [*extremes, 0, len(x) // 2, len(x) - 1]
    rows = [*dict.fromkeys(rows), *rows][:3] if few else rows
    return mapped(lambda each: each[rows], x), y[rows]


def tamed(records: Like) -> Like:
    """Returns each record scaled by a power of two into an ordinary range, so that no extreme one decides a model's
    path.
    """
    return with_fractions(_tamed, records)


def _tamed(records: Tensor) -> Tensor:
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
    x: Inputs
    y: Tensor

    def on_fewer_reversed(self) -> "ModelTrial":
        rows = [2, 1, 0][len(self.x) <= 3 :]
        return replace(self, x=self.x[rows], y=self.y[rows])

    def on_even_fractions(self) -> "ModelTrial":
        """Returns the trial with fractions between 0 and 1, if the model takes them. They round more evenly."""
        if not (self.x.is_floating_point() or self.y.is_floating_point()):
            return self
        seed_torch(0, self.x.device)
        even = replace(self, x=with_fractions(torch.rand_like, self.x), y=with_fractions(torch.rand_like, self.y))
        with suppress(Exception):
            if even.has_finite_losses():
                return even
        return self

    def first_records_gradient(self) -> list[Tensor]:
        """Returns it as one vector, or nothing if that record's loss depends on no parameter."""
        with suppress(RuntimeError):
            gradients = replace(self, x=self.x[:1], y=self.y[:1]).ordinary_gradient()
            return [torch.cat([each.to_dense().flatten() for each in gradients.values()])]
        return []

    def has_finite_losses(self) -> bool:
        return bool(self._losses().isfinite().all())

    def has_losses_of_its_own(self) -> bool:
        """Says whether each record's loss repeats, and is about the same among copies of itself as among the others."""

        def losses(x: Inputs) -> Tensor:
            seed_torch(0, x.device)
            return self.loss(self.model(x.clone()), self.y).detach()

        def is_apart() -> bool:
            among_copies = [losses(self.x[[row] * len(self.x)])[row] for row in range(len(self.x))]
            return agree(torch.stack(among_copies), losses(self.x))

        if not agree(losses(self.x), losses(self.x)):
            return False
        if is_apart():
            return True
        with evaluating(self.model):  # How much a random layer draws may depend on all records.
            return is_apart()

    def reads_values(self) -> bool:
        """Says whether the model may branch on what its records hold, which `vmap` does not allow."""
        try:
            with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # It warns of slow operations.
                torch.vmap(lambda record: self.model(record[None]))(self.x.clone())
        except Exception:
            return True
        return False

    def misplacing(self, layers: list[LayerWithRule]) -> frozenset[nn.Module]:
        """Returns the layers at which a record without weight has a gradient. No overflow or rounding can seem so."""
        rows, found = torch.arange(len(self.x), device=self.x.device), set[nn.Module]()
        for bit in range((len(self.x) - 1).bit_length()):
            has_weight = (rows >> bit) % 2 == 1
            by_layer = self._backprops(layers, has_weight.float())
            found |= {module for module, each in by_layer.items() if each[~has_weight].nan_to_num(0, 0, 0).any()}
        return frozenset(found)

    def habits(self) -> Habits:
        """Returns what one forward pass shows."""
        state, scratch = random_state(self.x.device), self.x.clone()
        activations = _count_activations(self.model, scratch)
        return Habits(
            is_random=not torch.equal(state, random_state(self.x.device)),
            changes_input=any(
                after._version > 0 or not agree(after, before, exactly=True)
                for after, before in zip(tensors_of(scratch), tensors_of(self.x), strict=True)
            ),
            activations_per_record=activations // len(self.x),
        )

    def depends_on_batch(self, is_random: bool) -> bool:
        """Says whether a record's loss differs when it is alone, if only because the batch is smaller."""
        if is_random:
            return False  # Nothing can be told, and the mixing trial has had its say.
        one_by_one = torch.cat([self._losses(slice(row, row + 1)) for row in range(len(self.x))])
        return not agree(one_by_one.detach(), self._losses().detach())

    def with_row_per_record(self, layers: list[LayerWithRule], against_overflow: bool = False) -> list[LayerWithRule]:
        """Returns the layers whose row i belongs to record i alone: weighting a record's loss scales just that row.

        Against overflow, it must also stay as it is when other records' gradients are huge, or not finite.
        """
        weights = 2.0 ** torch.arange(len(self.x), device=self.x.device)
        plain, weighted = self._backprops(layers), self._backprops(layers, weights)
        hooked = [each for each in layers if each.module in plain and each.module in weighted]
        layers = [
            each for each in hooked if agree_row_by_row(plain[each.module], weighted[each.module] / weights[:, None])
        ]
        return self._unmoved_by_overflow(layers, plain) if against_overflow else layers

    def _backprops(self, layers: list[LayerWithRule], weights: Tensor | None = None) -> dict[nn.Module, Tensor]:
        hooked = self._hooked(layers, weights) if layers else []
        return {each.layer.module: each.backprops.reshape(len(self.x), -1) for each in hooked}

    def _unmoved_by_overflow(self, layers: list[LayerWithRule], usual: dict[nn.Module, Tensor]) -> list[LayerWithRule]:
        is_other = torch.arange(len(self.x), device=self.x.device) % 2 == 1
        for weight in (2.0**50, math.inf):
            disturbed = self._backprops(layers, torch.where(is_other, weight, 1.0))
            kept = [each for each in layers if each.module in disturbed]
            layers = [
                each
                for each in kept
                if agree_row_by_row(disturbed[each.module][~is_other], usual[each.module][~is_other])
            ]
        return layers

    def with_common_inputs_marked(self, layers: list[LayerWithRule]) -> list[LayerWithRule]:
        """Marks each embedding whose input does not grow with the batch, if the model accepts a row of it for each
        record.
        """
        lookups = [layer for layer in layers if isinstance(layer.module, nn.Embedding)]
        if not lookups:
            return layers
        (losses, shapes), (_, of_fewer) = (each._input_shapes(lookups) for each in (self, self.on_fewer_reversed()))
        common = {}
        for layer in (
            each for each in lookups if len(shapes[each.module]) == 1 and shapes[each.module] == of_fewer[each.module]
        ):
            seed_torch(0, self.x.device)
            with suppress(Exception):  # The model may need that input as it was.
                marked = layer._replace(is_common=True)
                if agree(hooked_pass(self.model, self.loss, [marked], self.x.clone(), self.y).losses, losses):
                    common[layer.module] = marked
        return [common.get(layer.module, layer) for layer in layers]

    def _input_shapes(self, layers: list[LayerWithRule]) -> tuple[Tensor, dict[nn.Module, list[torch.Size]]]:
        shapes: dict[nn.Module, list[torch.Size]] = defaultdict(list)

        def forward(layer: LayerWithRule, input: Tensor) -> Tensor:
            shapes[layer.module].append(input.shape)
            return type(layer.module).forward(layer.module, input)

        seed_torch(0, self.x.device)
        with standing_in(layers, forward):
            return self._losses().detach(), shapes

    def matching_autograd(self, layers: list[LayerWithRule]) -> list[HookedLayer]:
        """Returns the layers whose gradients add up to the ordinary one.

        A model that differentiates itself has none.
        """
        if not (hooked := self._hooked(layers)):
            return []
        expected, dtype = self.ordinary_gradient(), self.layout.dtype
        ones = torch.ones(1, len(self.x), dtype=dtype, device=self.x.device)

        def adds_up(forms: dict[str, CompactForm]) -> bool:
            """Judges the whole layer, since the gradient of a bias may be zero but for rounding, as in attention."""
            sizes = [expected[name].numel() for name in forms]
            total = ones.new_empty(1, sum(sizes))
            for form, part in zip(forms.values(), total.split(sizes, dim=1), strict=True):
                form.sum_into(part, ones, slice(None))
            return agree(torch.cat([expected[name].to_dense().reshape(1, -1) for name in forms], dim=1), total)

        return [each for each in hooked if adds_up(each.forms(dtype))]

    def can_vectorise(self, parameters: Parameters, is_random: bool) -> bool:
        """Says whether torch.func gives what the one-record loop gives."""
        x, y = self.x[:2], self.y[:2]
        try:
            _, gradients = vectorised(self.model, self.loss, parameters, x.clone(), y)
        except Exception:  # Control flow on values, or an operation that has no batching rule.
            return False
        _, expected = looped(self.model, self.loss, parameters, x, y)
        return is_random or all(agree(gradients[name], expected[name]) for name in parameters)

    def can_vectorise_beside(self, layers: list[LayerWithRule], shapes: list[torch.Size], others: Parameters) -> bool:
        try:
            vectorised_beside_rules(self.model, self.loss, layers, shapes, others, self.x[:2].clone(), self.y[:2])
        except Exception:  # As above.
            return False
        return True

    def _losses(self, rows: slice = slice(None)) -> Tensor:
        return self.loss(self.model(self.x[rows].clone()), self.y[rows])

    def _hooked(self, layers: list[LayerWithRule], weights: Tensor | None = None) -> list[HookedLayer]:
        seed_torch(0, self.x.device)
        return hooked_pass(self.model, self.loss, layers, self.x.clone(), self.y, weights).hooked

    def ordinary_gradient(self) -> dict[str, Tensor]:
        seed_torch(0, self.x.device)
        parameters = self.layout.parameters
        found = torch.autograd.grad(self._losses().sum(), list(parameters.values()), materialize_grads=True)
        return dict(zip(parameters, found, strict=True))


def _count_activations(model: nn.Module, x: Inputs) -> int:
    counts = [each.numel() for each in tensors_of(x)]

    def count(module: nn.Module, inputs: object, outputs: object) -> None:
        first = outputs[0] if isinstance(outputs, tuple) else outputs
        counts.append(first.numel() if isinstance(first, Tensor) else 0)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(count))
        model(x)
    return sum(counts)


def agree(one: Tensor, other: Tensor, *, exactly: bool = False) -> bool:
    """Says whether two tensors are equal but for rounding, where they are finite."""
    if one.shape != other.shape:
        return False
    relative = torch.finfo(one.dtype).eps ** 0.5 if one.is_floating_point() and not exactly else 0.0
    flat = [each.detach().flatten() for each in (one, other)]
    error = size = 0.0
    # In pieces, since a large layer's gradient would need several copies of itself in doubles.
    for start in range(0, one.numel(), CACHED_VALUES):
        mine, theirs = (each[start : start + CACHED_VALUES].double().nan_to_num(0, 0, 0) for each in flat)
        error, size = max(error, float((mine - theirs).abs().max())), max(size, float(theirs.abs().max()))
    return error <= relative * size


def agree_row_by_row(one: Tensor, other: Tensor) -> bool:
    """Says whether each row agrees to a few units of rounding, however small that row is beside the others."""
    kind = torch.finfo(one.dtype)
    one, other = (each.detach().nan_to_num(0, 0, 0) for each in (one, other))
    return bool(((one - other).abs().amax(1) <= 4 * kind.eps * other.abs().amax(1) + kind.tiny).all())
