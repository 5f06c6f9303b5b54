"""Local steps of many clients at once.

In a model of linear layers, a client's weights are the round's, less one outer product for each record of its steps so
far. So all clients share each large matrix product. In a plain convolutional network, clients lie side by side as
groups of channels, and share each call.
"""

import re
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ddpsa_actors.arrays import Floats, Ints, Mask
from ddpsa_actors.learning.batches import Batch
from ddpsa_actors.learning.gradients.engine import GradientEngine
from ddpsa_actors.learning.gradients.layers import LINEAR, HookedLayer, LayerWithRule, hooked_pass
from ddpsa_actors.learning.inputs import Inputs
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.model import BY_VALUE
from ddpsa_actors.learning.isolation.vectorised import NeedsLoop
from ddpsa_actors.learning.layout import Layout
from ddpsa_actors.learning.local_training import DrawnRecords, LocalSgd, PerSampleTrainer, StandardTrainer, Trained
from ddpsa_actors.learning.optimizer import GradientAt
from ddpsa_actors.privacy.clipping import Clipper

# What a client's step costs in calls alone, in multiplications.
_OVERHEAD = 3e6
_ROWS_SIDE_BY_SIDE, _CLIENTS_SIDE_BY_SIDE = 128, 8  # More would leave the processor's cache.
_LETTERS = {nn.Conv2d: "C", nn.Flatten: "F", nn.Linear: "L"}
_LETTERS |= dict.fromkeys((nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d), "P")
_ABOUT_A_TENSOR = torch.Size, torch.dtype, torch.device, torch.UntypedStorage


def _suits_batched_trainer(records: DrawnRecords, sgd: LocalSgd) -> bool:
    if sgd.hides_others:  # A batch's shape moves last bits, and unstable steps can grow those until they show.
        return False
    engine, strategy = records.engine, records.engine.strategy
    is_linear = all(type(each.module) is nn.Linear for each in strategy.with_rules)
    if strategy.others or strategy.draws_by_place or not is_linear or len(sgd.expected_batches) < 2:
        return False
    usual = float(np.sqrt(np.mean(sgd.expected_batches**4) / np.mean(sgd.expected_batches**2)))
    sides = sum(sum(layer.parameters()[0].shape) for layer in strategy.with_rules)
    is_faster = sgd.steps * usual**2 * sides < _OVERHEAD + 4 * engine.layout.size
    return is_faster and _uses_weights_only_on_rows(engine, records.x[:1], records.y[:1])


def _uses_weights_only_on_rows(engine: GradientEngine, x: Inputs, y: Tensor) -> bool:
    """The model's own parameters stay at the round's weights here, so nothing but a layer's rule may read them."""
    with _Reads(engine.layout) as seen:
        found = hooked_pass(engine.isolated, engine.strategy.with_rules, {}, x, y, Draws.of(x, y))
    is_on_rows = all(each.inputs.ndim == 2 for each in found.hooked)
    return is_on_rows and (engine.isolated.takes_batches(x) or not seen.has_read)


class _Reads(TorchFunctionMode):
    """It notes whether an operation of the model's own takes a trainable parameter."""

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._parameters, self.has_read = set(map(id, layout.parameters.values())), False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_harmless = func is torch.autograd.grad or isinstance(result, _ABOUT_A_TENSOR)
        self.has_read |= not (is_harmless or self._parameters.isdisjoint(map(id, tree_leaves((args, kwargs)))))
        return result


class _Drift:
    """This holds how far one layer has moved for each client, as the sum of backprops[i] times inputs[i]."""

    def __init__(self, layer: LayerWithRule, clients: int, is_constant: Callable[[Tensor], bool]) -> None:
        """`is_constant` says whether such inputs are the same in every step."""
        self.layer, self._clients, self._is_constant = layer, clients, is_constant
        linear = cast(nn.Linear, layer.module)
        self._weight, self._bias = linear.weight, linear.bias
        outputs, inputs = self._weight.shape
        self._inputs, self._backprops = (self._weight.new_zeros(clients, 0, width) for width in (inputs, outputs))
        self._is_repeat, self._at_start = False, self._backprops

    def forward(self, module: nn.Module, inputs: Tensor) -> Tensor:
        own = inputs.reshape(self._clients, -1, inputs.shape[1])
        # Without sampling, the first layer meets the same inputs in every step. To compare them instead would
        # let one client's records decide how the others' are rounded.
        self._is_repeat = len(self._inputs[0]) > 0 and self._is_constant(inputs)
        if not self._is_repeat:
            bias = None if self._bias is None else self._bias.detach()
            self._at_start = functional.linear(inputs, self._weight.detach(), bias)
        overlaps = own @ self._inputs.mT * ("weight" in self.layer.names) + ("bias" in self.layer.names)
        return self._at_start - (overlaps @ self._backprops).flatten(0, 1)

    def add(self, step: HookedLayer, step_sizes: Tensor, kept: float) -> None:
        inputs, backprops = (each.reshape(self._clients, -1, each.shape[1]) for each in (step.inputs, step.backprops))
        earlier, latest = self._backprops * kept, backprops * step_sizes[..., None]
        if self._is_repeat:
            self._backprops = earlier + latest
        else:
            self._inputs = torch.cat([self._inputs, inputs], dim=1)
            self._backprops = torch.cat([earlier, latest], dim=1)

    def write(self, updates: Tensor, layout: Layout) -> None:
        spans = {name: layout.spans[full] for name, full in self.layer.names.items()}
        if "bias" in spans:
            updates[:, spans["bias"]] = self._backprops.sum(1)
        if "weight" in spans:
            for row, backprops, inputs in zip(updates, self._backprops, self._inputs, strict=True):
                torch.mm(backprops.mT, inputs, out=row[spans["weight"]].view(self._weight.shape))


class BatchedTrainer(StandardTrainer):
    """It trains linear layers for all clients at once. A client for which that fails is trained again alone."""

    @property
    def takes_many(self) -> bool:
        return True

    def trained(self, batch: Batch, clipper: Clipper) -> Trained:
        found, is_sound = self._all_at_once(batch)
        for row in np.flatnonzero(~is_sound).tolist():
            alone = super().trained(batch._replace(clients=batch.clients[row : row + 1]), clipper)
            for whole, own in zip(found, alone, strict=True):
                whole[row] = own[0]
        return found

    def _all_at_once(self, batch: Batch) -> tuple[Trained, Mask]:
        """Trains the whole batch at once, and also returns for which clients that worked."""
        records, engine, sgd, clients = self.records, self.records.engine, self.sgd, len(batch.clients)
        layout, like = engine.layout, next(iter(engine.layout.parameters.values())).detach()
        layout.load(batch.weights)

        def is_constant(inputs: Tensor) -> bool:
            return sgd.takes_all_records and engine.isolated.is_as_given(inputs)

        drifts = [_Drift(layer, clients, is_constant) for layer in engine.strategy.with_rules]
        layers = [each.layer._replace(rule=LINEAR._replace(forward=each.forward)) for each in drifts]
        updates = like.new_empty(clients, layout.size)
        step_sizes = torch.from_numpy(sgd.step_sizes(batch.clients)).to(like)
        loss_sums, drawn, is_sound = np.zeros(clients), np.zeros(clients, np.int64), np.ones(clients, bool)
        for step in range(sgd.steps):
            rows, is_real = self._padded_draw(batch, step)
            x, y, sizes = records.x[rows], records.y[rows], np.full(clients, is_real.shape[1])
            try:
                draws = records.draws_for(batch, step, (x, y), sizes)
                losses, hooked, *_ = hooked_pass(engine.isolated, layers, {}, x, y, draws, is_real.flatten())
            except NeedsLoop:  # A record makes the model fail, and its client alone is to be named.
                hooked = []
            if len(hooked) < len(layers):
                is_sound[:] = False
                break
            if not step:
                loss_sums = (losses.view(clients, -1).double() * is_real).sum(1).numpy(force=True)
                drawn = is_real.sum(1).numpy(force=True)
            for drift, each in zip(drifts, hooked, strict=True):
                drift.add(each, step_sizes, kept=1 - sgd.learning_rate * sgd.proximal)
        for drift in drifts:
            drift.write(updates, layout)
        is_sound &= np.isfinite(loss_sums + updates.sum(1).numpy(force=True))
        return Trained.with_all_counted(updates.numpy(force=True), loss_sums, drawn), is_sound

    def _padded_draw(self, batch: Batch, step: int) -> tuple[Tensor, Tensor]:
        """Returns equally many rows for each client, and a [clients, rows] mask of those that count."""
        rows, counts = self.records.draw(batch.clients, batch.round, step)
        device = self.records.y.device
        is_real = torch.from_numpy(np.arange(max(1, counts.max())) < counts[:, None]).to(device)
        padded = self.records.first_rows(batch.clients)[:, None].repeat(1, is_real.shape[1])
        padded[is_real] = torch.arange(rows.start, rows.stop, device=device) if isinstance(rows, slice) else rows
        return padded.flatten(), is_real


class GroupedTrainer(BatchedTrainer):
    """It trains a convolutional network for a few clients at a time, each as a group of channels."""

    def _all_at_once(self, batch: Batch) -> tuple[Trained, Mask]:
        self.records.engine.layout.load(batch.weights)
        rows = max(1.0, self.sgd.expected_batches[list(batch.clients)].max())
        most = int(np.clip(_ROWS_SIDE_BY_SIDE // rows, 2, _CLIENTS_SIDE_BY_SIDE))
        groups = np.array_split(batch.clients, -(-len(batch.clients) // most))
        found = [self._side_by_side(batch._replace(clients=each.tolist())) for each in groups]
        updates, losses, drawn = map(np.concatenate, zip(*found, strict=True))
        return Trained.with_all_counted(updates, losses, drawn), np.isfinite(losses + updates.sum(axis=1))

    def _side_by_side(self, batch: Batch) -> tuple[Floats, Floats, Ints]:
        records, engine, sgd, clients = self.records, self.records.engine, self.sgd, len(batch.clients)
        parameters = list(engine.layout.parameters.values())
        weights = [_one_for_each(each.detach(), clients).requires_grad_() for each in parameters]
        moved, own = [torch.zeros_like(each) for each in weights], dict(zip(parameters, weights, strict=True))
        step_sizes = torch.from_numpy(sgd.step_sizes(batch.clients)).to(weights[0])
        for step in range(sgd.steps):
            rows, is_real = self._padded_draw(batch, step)
            images = cast(Tensor, records.x[rows]).unflatten(0, is_real.shape)
            outputs = _grouped_outputs(engine.isolated.module, own, images)
            losses = records.problem.loss(outputs.flatten(0, 1), records.y[rows]).view(is_real.shape) * is_real
            gradients = torch.autograd.grad((losses * step_sizes).sum(), weights)
            if not step:
                first = losses.detach().double().sum(1).numpy(force=True), is_real.sum(1).numpy(force=True)
            if sgd.proximal:
                gradients = torch._foreach_add(gradients, moved, alpha=-sgd.learning_rate * sgd.proximal)
            torch._foreach_add_(moved, gradients)
            if step + 1 < sgd.steps:
                torch._foreach_sub_([each.detach() for each in weights], gradients)
        return torch.cat([each.reshape(clients, -1) for each in moved], dim=1).numpy(force=True), *first


def _one_for_each(parameter: Tensor, clients: int) -> Tensor:
    stacked = parameter.repeat(clients, *[1] * (parameter.ndim - 1))
    return stacked.contiguous(memory_format=torch.channels_last) if stacked.ndim == 4 else stacked


def _grouped_outputs(model: Any, own: dict[Any, Tensor], x: Tensor) -> Tensor:
    """Takes [clients, rows, ...] images, and returns [clients, rows, outputs]."""
    clients, values = len(x), x.transpose(0, 1).flatten(1, 2).contiguous(memory_format=torch.channels_last)
    for layer in model:
        if type(layer) is nn.Conv2d:
            settings: Any = layer.stride, layer.padding, layer.dilation, clients * layer.groups
            values = functional.conv2d(values, own[layer.weight], own.get(layer.bias), *settings)
        elif type(layer) is nn.Flatten:
            values = values.reshape(len(values), clients, -1).transpose(0, 1)
        elif type(layer) is nn.Linear:
            values = values @ own[layer.weight].unflatten(0, (clients, -1)).mT
            values = values if layer.bias is None else values + own[layer.bias].view(clients, 1, -1)
        else:
            values = layer(values)
    return values


def _suits_grouped_trainer(records: DrawnRecords, sgd: LocalSgd) -> bool:
    """It takes convolutions and pooling, then a `Flatten`, then linear layers, with every parameter trained once."""
    model, x = records.engine.isolated.module, records.x[:1]
    if sgd.hides_others or type(model) is not nn.Sequential or not records.engine.isolated.takes_batches(x):
        return False
    layers = "".join("" if type(each) in BY_VALUE else _LETTERS.get(type(each), "?") for each in model)
    return bool(
        re.fullmatch("C[CP]*FL+", layers)
        and all(map(_has_usual_settings, model))
        and len(list(model.named_parameters(remove_duplicate=False))) == len(records.engine.layout.parameters)
        and records.problem.task.custom_loss is None
        and cast(Tensor, x).ndim == 4
        and len(sgd.expected_batches) > 1
        and 2 * np.median(sgd.expected_batches) <= _ROWS_SIDE_BY_SIDE
    )


def _has_usual_settings(layer: nn.Module) -> bool:
    if type(layer) is nn.Flatten and (layer.start_dim, layer.end_dim) != (1, -1):
        return False
    return getattr(layer, "padding_mode", "zeros") == "zeros" and not getattr(layer, "inplace", False)


def suits_backward_passes(engine: GradientEngine) -> bool:
    is_precise = all(each.dtype == engine.layout.dtype for each in engine.layout.parameters.values())
    return engine.uses_torch and is_precise and not engine.strategy.is_looped


def trainer_for(records: DrawnRecords, sgd: LocalSgd, penalty: GradientAt | None) -> PerSampleTrainer:
    """Returns the fastest local trainer that the model allows."""
    engine = records.engine
    if not suits_backward_passes(engine):
        return PerSampleTrainer(records, sgd, penalty)
    _lay_channels_last_if_possible(engine, records.x[:1], records.y[:1])
    if penalty is None and _suits_grouped_trainer(records, sgd):
        return GroupedTrainer(records, sgd, penalty)
    if sgd.steps == 1:
        return PerSampleTrainer(records, sgd, penalty)
    if penalty is None and _suits_batched_trainer(records, sgd):
        return BatchedTrainer(records, sgd, penalty)
    return StandardTrainer(records, sgd, penalty)


def _lay_channels_last_if_possible(engine: GradientEngine, x: Inputs, y: Tensor) -> None:
    """Pooling is then several times as fast on a CPU. A model that cannot take it, as with `view`, stays as it is."""
    kernels = [each for each in engine.layout.parameters.values() if each.ndim == 4 and each.is_cpu]
    before = [each.data for each in kernels]
    for kernel in kernels:
        kernel.data = kernel.data.to(memory_format=torch.channels_last)
    try:
        if kernels and not engine.isolated.takes_batches(x):
            with engine.isolated.all_at_once(x[[0, 0]], y[[0, 0]], Draws.of(x[[0, 0]])) as (_, losses):
                torch.autograd.grad(losses.sum(), kernels, allow_unused=True)
    except NeedsLoop:
        for kernel, data in zip(kernels, before, strict=True):
            kernel.data = data
