"""A model and its loss, as training, evaluation and prediction call them: on batches of one record.

    stock layers only    the whole batch at once, which is the same thing
    most other models    every record at once under `vmap`
    any model            a loop

Each pass, and each record of a loop, starts from the model as it was given.
"""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ddpsa_actors.errors import DdpsaError, describe
from ddpsa_actors.learning.inputs import Inputs, mapped, tensors_of
from ddpsa_actors.learning.isolation.draws import Draws
from ddpsa_actors.learning.isolation.kept_state import Snapshot, left_as_it_is
from ddpsa_actors.learning.isolation.loss import PerRecord
from ddpsa_actors.learning.isolation.vectorised import NeedsLoop, Vectoriser, constant
from ddpsa_actors.learning.layout import is_shared
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.models import ChannelsFirst
from ddpsa_actors.learning.torch_settings import random_state, seed_torch

_HOOKS = "forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks"
BY_VALUE = nn.Identity, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.GELU, nn.SiLU, nn.Softplus, nn.Sigmoid, nn.Tanh
_FEWEST_AXES: dict[type[nn.Module], int] = {
    **dict.fromkeys(BY_VALUE, 1),
    **dict.fromkeys((nn.Linear, nn.GroupNorm, ChannelsFirst), 2),
    **dict.fromkeys((nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d), 3),
    **dict.fromkeys((nn.Conv2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d), 4),
    **dict.fromkeys((nn.Conv3d, nn.MaxPool3d, nn.AvgPool3d, nn.AdaptiveAvgPool3d), 5),
}
"""With fewer axes, such a layer would take the records for features or for channels."""


def is_stock(model: nn.Module, axes: int) -> bool:
    """Says whether the model keeps apart the rows of any tensor with this many axes, at any weights."""
    has_global_hooks = any(getattr(nn.modules.module, f"_global_{kind}") for kind in _HOOKS)
    return not has_global_hooks and _axes_after(model, axes) > 0


def _axes_after(layer: nn.Module, axes: int) -> int:
    """Returns how many axes the layer's outputs have, or 0 if it is not known to keep rows apart."""
    kind, is_patched = type(layer), any(callable(each) for each in vars(layer).values())
    if not axes or is_patched or any(getattr(layer, f"_{each}") for each in _HOOKS):
        return 0
    if kind is nn.Sequential:
        for each in layer._modules.values():
            axes = _axes_after(each, axes) if each is not None else 0
        return axes
    if kind in _FEWEST_AXES:
        return axes if axes >= _FEWEST_AXES[kind] else 0
    return _axes_by_settings(layer, axes) if kind.__module__.startswith("torch.nn.modules.") else 0


def _axes_by_settings(layer: nn.Module, axes: int) -> int:
    match layer:
        case nn.Flatten(start_dim=int(first), end_dim=int(last)) if first % axes:
            return axes - (last % axes - first % axes)
        case nn.Unflatten(dim=int(axis)) if axis % axes:
            return axes + len(layer.unflattened_size) - 1
        case nn.Softmax(dim=int(axis)) | nn.LogSoftmax(dim=int(axis)) if axis % axes:
            return axes
        case nn.LayerNorm() | nn.RMSNorm() if axes > len(layer.normalized_shape):
            return axes
        case nn.Embedding(max_norm=None, scale_grad_by_freq=False):
            return axes + 1
        case nn.Dropout(training=False) | nn.Dropout(p=0):
            return axes
    return 0


_NOT_THE_USERS = {Path(torch.__file__).parent, Path(__file__).parents[2]}

Forward = Callable[..., Any]
Replacements = Callable[[Vectoriser | None], Mapping[nn.Module, Forward]]
"""It gives some layers another `forward` for one pass, which is vectorised unless it gets None."""


class Answers(NamedTuple):
    outputs: Any
    """Each of its tensors has a row for each record."""
    losses: Tensor
    """It is empty without targets."""


class IsolatedModel:
    """It owns `model` from here on. Only the values of the trainable parameters may still be changed."""

    def __init__(self, model: nn.Module, loss: Loss | None = None) -> None:
        self.module, self.loss = model, loss
        self._stock_axes: dict[int, bool] = {}
        self._has_own_weights = self._has_vectorised = False
        self._draws_outside_torch = True
        self._given: Inputs | None = None
        """The records of the pass in progress, as the model got them."""
        self._shapes_of_two: list[torch.Size] | None = None
        """The shapes of its outputs for a batch of two made-up records."""
        self._writes_in_place = any(getattr(each, "inplace", False) for each in model.modules())
        self._is_exported = any(type(each).__module__.startswith("transformers.") for each in model.modules())
        self.rewritten: set[int] = set()
        """The identity of each tensor that the model has changed, and that was put back."""
        self.has_drawn_by_place = False
        """Whether a pass has drawn random numbers for all its records in turn, as any draw but dropout does."""

    def takes_batches(self, x: Inputs) -> bool:
        """Says whether the model is made of stock layers that keep such records apart."""
        if isinstance(x, Tensor) and x.ndim not in self._stock_axes:
            self._stock_axes[x.ndim] = is_stock(self.module, x.ndim)
        return isinstance(x, Tensor) and self._stock_axes[x.ndim]

    def is_as_given(self, values: Tensor) -> bool:
        """Says whether a layer's inputs are the records of the current pass themselves."""
        memory = values.untyped_storage().data_ptr()
        given = [] if self._given is None else tensors_of(self._given)
        return any(memory == each.untyped_storage().data_ptr() and not each._version for each in given)

    def answers(self, x: Inputs, y: Tensor | None = None, draws: Draws | None = None) -> Answers:
        """Returns what the model says of each record alone, without gradients."""
        draws = draws or Draws.of(x)
        with torch.no_grad():
            with suppress(NeedsLoop), self.all_at_once(x, y, draws) as found:
                return found
            outputs, losses = zip(*self.one_by_one(x, y, draws), strict=True)
        return Answers(end_to_end(outputs), torch.cat(losses))

    def total_loss(self, x: Inputs, y: Tensor) -> Tensor:
        """Returns the sum of the losses for an attacker, who differentiates it twice and by the records too."""
        with suppress(NeedsLoop), self.all_at_once(x, y, Draws.of(x)) as found:
            return found.losses.sum()
        return torch.cat([each.losses for each in self.one_by_one(x, y, Draws.of(x))]).sum()

    def summed_gradient(self, x: Inputs, y: Tensor, draws: Draws, of: list[Any]) -> tuple[float, list[Tensor]]:
        """Returns the sum of the records' losses, and its gradients, which are none if it depends on no parameter."""

        def of_all(losses: Tensor) -> tuple[float, list[Tensor]]:
            found = torch.autograd.grad(losses.sum(), of, materialize_grads=True) if losses.requires_grad else ()
            return losses.sum().item(), [each.detach().to_dense() for each in found]

        with suppress(NeedsLoop), self.all_at_once(x, y, draws) as answers:
            return of_all(answers.losses)
        total, gradients = 0.0, list[Tensor]()
        for loss, more in (of_all(each.losses) for each in self.one_by_one(x, y, draws)):
            total, gradients = total + loss, added(gradients, more)
        return total, gradients

    @contextmanager
    def all_at_once(
        self,
        x: Inputs,
        y: Tensor | None,
        draws: Draws,
        replacements: Replacements = lambda vectoriser: {},
        own_copies: Mapping[Tensor, Tensor] | None = None,
    ) -> Iterator[Answers]:
        """Yields the answers, to be differentiated inside the block. It raises `NeedsLoop` if either step fails.

        `own_copies` has [records, ...] copies of some parameters, whose gradients are then each record's own.
        """
        if self.takes_batches(x) and not own_copies:
            with _replacing(replacements(None)):
                self._given = x.clone() if self._writes_in_place else x
                outputs = self.module(self._given)
                self._given = None
            with self._seeded(draws, x.device) if self._has_users_loss else nullcontext():
                found = self._with_losses(outputs, y)
            yield found
            return
        self._find_shapes_of_two(x)
        snapshot = self._snapshot
        try:
            with snapshot.restored_afterwards():
                with self._seeded(draws, x.device):
                    found = self._with_losses(self._vectorised(x, draws, replacements, own_copies or {}), y)
                yield found
        except (MemoryError, torch.OutOfMemoryError, NeedsLoop):
            raise
        except Exception as error:
            raise NeedsLoop(_obstacle(error)) from error
        finally:
            self._given = None
            self.rewritten |= snapshot.rewritten

    @contextmanager
    def _seeded(self, draws: Draws, device: torch.device) -> Iterator[None]:
        """Python's and NumPy's generators are slow to seed, so they are left alone once a pass has not moved them."""
        generators, seed = self._snapshot.generators, draws.seed_of_pass()
        seed_torch(seed, device)
        before = random_state(device)
        if self._draws_outside_torch:
            others = generators.without_torch()
            with others.borrowed():
                others.seed(seed % 2**63)
                mark = others.mark()
                yield
                self._draws_outside_torch = others.has_own or mark != others.mark()
        else:
            yield
        self.has_drawn_by_place |= generators.has_own or not torch.equal(before, random_state(device))

    def _vectorised(
        self, x: Inputs, draws: Draws, replacements: Replacements, own_copies: Mapping[Tensor, Tensor]
    ) -> Any:
        vectoriser = Vectoriser(len(x), draws, self._snapshot.skipped, self._is_exported)
        vectoriser.looks_for_handlers = not self._has_vectorised
        numbers = {id(parameter): number for number, parameter in enumerate(own_copies)}

        def of_one(record: Inputs, copies: list[Tensor]) -> Any:
            for table, name, parameter in self._places if copies else ():  # The snapshot puts them back.
                if id(parameter) in numbers:
                    table[name] = copies[numbers[id(parameter)]]
            return self.module(record)

        self._given = x[:, None].clone()
        with _replacing(replacements(vectoriser)), torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
            outputs = vectoriser(of_one, self._given, list(own_copies.values()))
        self._has_vectorised = True
        if outputs is None or not self._has_rows([each[1:] for each in _shapes_in(outputs)]):
            raise NeedsLoop("outputs that are not tensors with a row for each record")
        return tree_map_only(Tensor, lambda each: each.squeeze(1) if each.shape[1:2] == (1,) else each, outputs)

    def one_by_one(self, x: Inputs, y: Tensor | None, draws: Draws) -> Iterator[Answers]:
        """Yields each record's answers, to be differentiated before the next is asked for."""
        if not self._has_own_weights:  # Here a record can be written anywhere, and these are still the user's.
            for each in filter(is_shared, self.module.parameters()):
                each.data = each.data.clone()
            self._has_own_weights = True
        self._find_shapes_of_two(x)
        snapshot = Snapshot(self.module)
        with snapshot.generators.borrowed():
            for row, seed in enumerate(draws.seeds_of_records()):
                with snapshot.restored_afterwards():
                    snapshot.generators.seed(seed)
                    seed_torch(seed, x.device)
                    outputs = self.module(x[row : row + 1].clone())
                    if has_rows := self._has_rows(shapes := _shapes_in(outputs)):
                        outputs = tree_map_only(Tensor, _as_row, outputs)
                    losses = self._with_losses(outputs, None if y is None else y[row : row + 1]).losses
                    can_be_joined = has_rows or self._shapes_of_two == [(2 * one[0], *one[1:]) for one in shapes if one]
                    yield Answers(tree_map(_detached, outputs) if can_be_joined else None, losses)
        self.rewritten |= snapshot.rewritten

    def _with_losses(self, outputs: Any, y: Tensor | None) -> Answers:
        if y is None or self.loss is None:
            return Answers(outputs, torch.empty(0))
        return Answers(outputs, self.loss(outputs, y))

    @property
    def _has_users_loss(self) -> bool:
        return isinstance(getattr(self.loss, "loss", self.loss), PerRecord)

    def _has_rows(self, shapes: list[torch.Size]) -> bool:
        """Says whether one record's outputs are rows for the loss, as they are if `squeeze()` dropped that axis."""
        pairs = zip(shapes, self._shapes_of_two or (), strict=False)
        return all(one[:1] in ((), (1,)) or two == (2, *one) for one, two in pairs)

    def _find_shapes_of_two(self, like: Inputs) -> None:
        """A user's loss may need the outputs in the very shape that the model gives them. No record is used."""
        if self._shapes_of_two is None and self._has_users_loss:
            self._shapes_of_two = []
            with suppress(Exception), torch.no_grad(), left_as_it_is(self.module):
                self._shapes_of_two = _shapes_in(self.module(mapped(lambda t: t.new_ones(2, *t.shape[1:]), like)))

    @cached_property
    def _snapshot(self) -> Snapshot:
        """The weights are left out, since they are large. A model that writes into them gets the loop."""
        return Snapshot(self.module, skips=lambda each: each.requires_grad or is_shared(each))

    @cached_property
    def _places(self) -> list[tuple[Any, str, Tensor | None]]:
        return [(each._parameters, *place) for each in self.module.modules() for place in each._parameters.items()]


def added(gradients: list[Tensor], more: list[Tensor]) -> list[Tensor]:
    """Adds two lists of gradients, of which an empty one stands for zeros."""
    return list(torch._foreach_add(gradients, more)) if gradients and more else gradients or more


def end_to_end(parts: Any) -> Any:
    """Joins the outputs of several passes. What differs in its form from one to the next is None."""

    def joined(*leaves: Any) -> Any:
        return torch.cat(leaves) if isinstance(leaves[0], Tensor) else leaves[0]

    try:
        return tree_map(joined, *parts)
    except (RuntimeError, TypeError, ValueError):
        return None


def _shapes_in(outputs: Any) -> list[torch.Size]:
    return [each.shape for each in tree_leaves(outputs) if isinstance(each, Tensor)]


def _as_row(output: Tensor) -> Tensor:
    return output if output.shape[:1] == (1,) else output[None]


def _detached(leaf: object) -> object:
    """An output may be a view of the model's own state, which is about to be put back."""
    return leaf.detach().clone() if isinstance(leaf, Tensor) else constant(leaf)


@contextmanager
def _replacing(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    patched = {layer: vars(layer)["forward"] for layer in forwards if "forward" in vars(layer)}
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            vars(layer).pop("forward", None)
        for layer, forward in patched.items():
            vars(layer)["forward"] = forward


def _obstacle(error: Exception) -> str:
    """Names the last line of the user's code or of a library's that ran."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [each for each in frames if _NOT_THE_USERS.isdisjoint(Path(each.filename).parents) and each.line]
    theirs = [each for each in theirs if Path(each.filename).name != "contextlib.py"]
    if not theirs or isinstance(error, DdpsaError):
        return f"{describe(error):.120}"
    return f"`{theirs[-1].line:.120}` in line {theirs[-1].lineno} of {Path(theirs[-1].filename).name}"
