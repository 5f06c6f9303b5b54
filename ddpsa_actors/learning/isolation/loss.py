"""Makes a loss for each record out of a user's loss, which was written for the batches of a plain torch loop."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from enum import Enum, auto
from functools import cached_property
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from ddpsa_actors.learning.isolation.kept_state import Snapshot
from ddpsa_actors.learning.isolation.vectorised import Vectoriser
from ddpsa_actors.learning.layout import copy_of, is_shared
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.torch_settings import seed_torch

_TargetForm = Callable[[Tensor, Tensor], Tensor]
# In order of preference. The last two serve `outputs.squeeze()`, which drops the axis of a batch of one.
_TARGET_FORMS: tuple[_TargetForm, ...] = (
    lambda outputs, targets: targets,
    lambda outputs, targets: targets.reshape(outputs.shape).to(outputs.dtype),
    lambda outputs, targets: targets.to(outputs.dtype),
    lambda outputs, targets: targets.squeeze(),
    lambda outputs, targets: targets.squeeze().to(outputs.dtype),
)
_NEGLIGIBLE = 0.01
_LEAST_COSINE, _MOST_UNEVEN = 0.99, 1.5


class BatchLoss:
    """This is the user's loss. It gets the targets as they were given, unless it then raises or broadcasts.

    They then take the outputs' shape or type. Made-up values decide that, so that no record does.
    """

    def __init__(self, loss: Loss) -> None:
        self.function = loss
        self._form_by_shapes: dict[tuple[object, ...], int] = {}

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        with on_device_of(targets):
            return self.function(outputs, self.targets_for(outputs, targets))

    def __getstate__(self) -> dict[str, Any]:
        return {name: each for name, each in vars(self).items() if name != "snapshot"}

    @cached_property
    def snapshot(self) -> Snapshot:
        return Snapshot(self.function, skips=is_shared)

    @contextmanager
    def forgetting(self) -> Iterator[None]:
        """Afterwards the loss is as it was given. The backward pass keeps copies of what is put back."""
        has_state = self.snapshot.has_tensors and not is_torch_loss_module(self.function)
        with self.snapshot.restored_afterwards(), saved_tensors_hooks(_copy, _as_is) if has_state else nullcontext():
            yield

    def targets_for(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _TARGET_FORMS[self.form_for(outputs, targets)](outputs, targets)

    def form_for(self, outputs: Tensor, targets: Tensor) -> int:
        if not (isinstance(outputs, Tensor) and outputs.numel() == targets.numel()):
            return 0
        shapes = outputs.shape[1:], outputs.dtype, targets.shape[1:], targets.dtype
        if shapes not in self._form_by_shapes:
            faults = [[self._faults(form, outputs, targets, records) for records in (1, 2)] for form in _TARGET_FORMS]
            ranks = [(math.isinf(alone), in_a_batch, alone) for alone, in_a_batch in faults]
            self._form_by_shapes[shapes] = ranks.index(min(ranks))
        return self._form_by_shapes[shapes]

    def _faults(self, form: _TargetForm, outputs: Tensor, targets: Tensor, records: int) -> float:
        """Counts the operations that broadcast on this many made-up records. It is infinite if the loss raises."""
        function = self.function
        with suppress(Exception):  # A loss that fits itself to its first call must not be fitted to made-up values.
            function = copy_of(function)
        for label in (1, 0):
            with suppress(Exception), torch.enable_grad(), warnings.catch_warnings(action="ignore"):
                made_up = _filled(outputs, records, 0.5).requires_grad_()
                made_up, labels = made_up.clone(), form(made_up, _filled(targets, records, label))
                with on_device_of(labels), _Broadcasts(made_up.numel()) as seen:
                    total = function(made_up, labels).sum()
                if total.requires_grad:  # Some of torch's losses refuse a type only on the way back.
                    torch.autograd.grad(total, made_up, allow_unused=True)
                return seen.count
        return math.inf


def _filled(like: Tensor, records: int, value: float) -> Tensor:
    return torch.full((records, *like.shape[1:]), value, dtype=like.dtype, device=like.device)


def is_torch_loss_module(loss: Loss) -> bool:
    return type(loss).__module__ == nn.MSELoss.__module__


def _copy(saved: Tensor) -> Tensor:
    return saved.detach().clone()


def _as_is(saved: Tensor) -> Tensor:
    return saved


def on_device_of(targets: Tensor) -> AbstractContextManager[object]:
    """Inside it, tensors that a loss holds on the CPU, even in closures, are used on the targets' device."""
    return nullcontext() if targets.device.type == "cpu" else _Moving(targets.device)


class _Moving(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if len({each.device for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}) > 1:
            args, kwargs = tree_map_only(Tensor, lambda each: each.to(self._device), (args, kwargs))
        return func(*args, **(kwargs or {}))


class _MeansByCount(TorchFunctionMode):
    """Torch divides a weighted mean by its weights, which for one record cancels them. A mean of no labels is NaN."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if options.get("reduction") == "mean" and options.get("reduce") is options.get("size_average") is None:
            if func in (functional.cross_entropy, functional.nll_loss):
                losses, labels = func(*args, **options | {"reduction": "none"}), args[1]
                if losses.numel() == 1 or labels.is_floating_point():
                    return losses.mean()
                return losses.sum() / (labels != options["ignore_index"]).sum().clamp(min=1)
            if func is functional.mse_loss and isinstance(options.get("weight"), Tensor) and args[0].numel() == 1:
                return func(*args, **options | {"reduction": "sum"})
        return func(*args, **options)


class _Broadcasts(TorchFunctionMode):
    """It counts the operations that pair each of this many values with several others."""

    def __init__(self, values: int) -> None:
        super().__init__()
        self._values, self.count = values, 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        if len(shapes := {each.shape for each in tensors if each.numel() == self._values}) > 1:
            with suppress(RuntimeError):
                is_reshaping = getattr(func, "__name__", "") in ("view_as", "reshape_as", "type_as", "to")
                self.count += not is_reshaping and torch.broadcast_shapes(*shapes).numel() > self._values
        return func(*args, **(kwargs or {}))


class PerRecord:
    """This calls the user's loss on batches of one record, so that no reduction or broadcast can mix records.

    Whatever the loss keeps in attributes is put back after each call.
    """

    def __init__(self, loss: Loss) -> None:
        self._loss = BatchLoss(loss)
        self.means: Callable[[], AbstractContextManager[object]] = _MeansByCount

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        with self._loss.forgetting():
            self._loss.form_for(outputs, targets)  # Its trial cannot run inside vmap.
        if all(each.shape[:1] == targets.shape[:1] for each in tree_leaves(outputs) if isinstance(each, Tensor)):
            leaves, structure = tree_flatten(outputs)

            def of_one(tensors: list[Tensor], target: Tensor) -> Tensor:
                own = iter(tensors)
                record = [next(own) if isinstance(each, Tensor) else each for each in leaves]
                return self._of_one(tree_unflatten(record, structure), target)

            # A loss that branches on its values fails here, whatever they are.
            with suppress(Exception), self._loss.forgetting():
                rows = [each[:, None].clone() for each in leaves if isinstance(each, Tensor)]
                return Vectoriser(len(targets))(of_one, rows, targets[:, None].clone())
        return torch.stack(list(self._one_by_one(outputs, targets)))

    def _one_by_one(self, outputs: Tensor, targets: Tensor) -> Iterator[Tensor]:
        generators, seeds = self._loss.snapshot.generators, torch.randint(2**62, [len(targets)], device="cpu")
        with generators.borrowed():
            for row, seed in enumerate(seeds.tolist()):  # How much one record draws must not move the next.
                generators.seed(seed)
                seed_torch(seed, targets.device)
                own, target = (outputs, targets) if len(targets) == 1 else _record(row, outputs, targets)
                with self._loss.forgetting():
                    loss = self._of_one(tree_map_only(Tensor, torch.clone, own), target.clone()).clone()
                yield loss

    def _of_one(self, outputs: Tensor, target: Tensor) -> Tensor:
        with self.means():
            return self._loss(outputs, target).mean()


def _record(row: int, outputs: Any, targets: Tensor) -> tuple[Any, Tensor]:
    return tree_map_only(Tensor, itemgetter(slice(row, row + 1)), (outputs, targets))


class Comparison(Enum):
    """This is how far a loss rests on comparing the records of a batch with each other."""

    NONE = auto()
    IN_PART = auto()
    """A record alone pulls the outputs another way, or with another weight, than it does in a batch."""
    WHOLLY = auto()
    """A record alone has no gradient."""


def comparison_in(loss: Loss, one_output: Any, targets: Tensor) -> Comparison:
    """Sets each record's gradient alone beside its gradient in a batch, at made-up outputs like `one_output`."""
    generator, batch_loss, records = torch.Generator().manual_seed(0), BatchLoss(loss), len(targets)

    def made_up(like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return like.expand(records, *like.shape[1:])
        return (0.1 + 0.8 * torch.rand(records, *like.shape[1:], generator=generator)).to(like)

    outputs = tree_map_only(Tensor, made_up, one_output)
    together = _gradient(batch_loss, outputs, targets)
    alone = torch.cat([_gradient(batch_loss, *_record(row, outputs, targets)) for row in range(records)])
    pulls, least = together.norm(dim=1), _NEGLIGIBLE * together.norm(dim=1).max()
    if alone.norm(dim=1).max() < least:
        return Comparison.WHOLLY
    cosines = functional.cosine_similarity(together, alone, eps=1e-300)[pulls > least]
    shares = (pulls / alone.norm(dim=1))[pulls > least]  # A mean that is weighted by hand shares a batch out unevenly.
    is_weighted = targets.numel() == records and len(shares) and shares.max() > _MOST_UNEVEN * shares.min()
    return Comparison.IN_PART if (cosines < _LEAST_COSINE).any() or is_weighted else Comparison.NONE


def _gradient(loss: Loss, outputs: Any, targets: Tensor) -> Tensor:
    """Returns the gradient at the outputs as [records, values], with zero where it is not a number."""
    leaves: list[Tensor] = []

    def followed(each: Tensor) -> Tensor:
        if each.is_floating_point():
            leaves.append(each := each.detach().requires_grad_())
        return each.clone()

    with _MeansByCount():
        total = loss(tree_map_only(Tensor, followed, outputs), targets.clone()).sum()
    found = torch.autograd.grad(total + 0 * leaves[0].sum(), leaves, materialize_grads=True)
    return torch.cat([each.reshape(len(targets), -1) for each in found], dim=1).double().nan_to_num(0, 0, 0)
