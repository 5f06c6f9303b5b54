"""Whether one record of a batch can reach another's outputs or gradient.

Some records stay in their places while the others are replaced. In a model that keeps records apart, no bit of what
belongs to the first then changes. So no scale of the data, of the targets or of the type hides a difference.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import partial
from itertools import cycle, product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.adapting import batch_norm_advice
from ddpsa_actors.learning.inputs import Inputs, mapped, tensors_of, with_fractions
from ddpsa_actors.learning.losses import Loss
from ddpsa_actors.learning.torch_settings import seed_torch

_SCALES = 2.0**-40, 2.0**12, 2.0**40
_ROUNDING_UNITS = 64
_LARGEST_ROUNDING = 0.05
_TOSSES = 100
_BY_INDEX = "__getitem__", "__setitem__", "index_put", "index_put_"
_BY_AXIS_AND_INDEX = frozenset(
    name + suffix
    for name in ("index_select", "index_copy", "index_add", "gather", "scatter", "scatter_add")
    for suffix in ("", "_")
)
_SORTS, _LEAVING_TORCH = ("sort", "argsort", "topk"), ("tolist", "numpy", "__array__")
_DRAWS = frozenset({"rand", "randn", "randint", "rand_like", "bernoulli", "bernoulli_", "uniform_", "multinomial"})
_NOTED = _DRAWS.union(_BY_INDEX, _BY_AXIS_AND_INDEX, _SORTS, _LEAVING_TORCH, ("nonzero", "argwhere", "where"))


class MixingError(InputError):
    """One record of a batch reaches another's outputs or gradient."""


class Reach(IntEnum):
    NONE = 0
    ROUNDING = 1
    """Records reach each other's last bits, as when a model sorts or packs them.

    It must then see them one at a time.
    """
    MIXES = 2


def keeps_records_apart(model: nn.Module, loss: Loss, x: Inputs, y: Tensor) -> bool:
    """Refuses a model that plainly mixes records. False if it is left open."""
    _require_replayable(model, x)
    return _is_apart(model, x, partial(_reach, model, loss, x, y))


def operations_on(model: nn.Module, x: Inputs) -> "BatchOperations":
    with BatchOperations(len(x)) as seen:
        _outputs(model, x)
    return seen


def follows_the_seed(model: nn.Module, x: Inputs) -> bool:
    return _difference(_outputs(model, x), _outputs(model, x, seed=1)) != Reach.NONE


def may_regroup_unseen(model: nn.Module, x: Inputs) -> bool:
    """Says whether the model treats a batch in a way that these records and one seed have not put to the test.

    It may sort the batch by something in which they are all alike, or mix it only after a toss of a coin.
    """
    seen = operations_on(model, x)
    kept = torch.arange(len(x), device=x.device) % 2 == 0
    others = _spliced(x, kept, x[torch.arange(len(x), device=x.device).roll(1)])
    return any(map(_is_untested, seen.groupings)) or any(
        _difference(*([each[kept] for each in _outputs(model, records, seed)] for records in (x, others)))
        for seed in range(1, _TOSSES if seen.tosses_a_coin else 0)
    )


class BatchOperations(TorchFunctionMode):
    """While it is entered, it notes the operations by which a model could move records to other rows."""

    def __init__(self, records: int) -> None:
        super().__init__()
        self._records, self.tosses_a_coin = records, False
        self.groupings: list[Tensor | None] = []
        """Each order or mask of the records. None stands for values that left torch, where anything may be done."""
        self.row_indices: list[Tensor] = []
        """Each index by which the rows of a whole batch were read or written."""

    @property
    def has_moved_rows(self) -> bool:
        return any(bool((each != torch.arange(len(each), device=each.device)).any()) for each in self.row_indices)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs) if kwargs else func(*args), getattr(func, "__name__", "")
        if name in _NOTED:
            self._note(name, args, kwargs or {}, result)
        return result

    def _note(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        index = _row_index(name, args, kwargs)
        if index is not None and len(index) == len(args[0]) == self._records > 1:
            self.row_indices.append(index.reshape(len(index), -1)[:, 0] % self._records)
        if name in _DRAWS:
            self.tosses_a_coin |= result.numel() == 1
        elif name in _SORTS:
            self.groupings += filter(self._is_by_record, [result if name == "argsort" else result[1]])
        elif name in ("__getitem__", "nonzero", "argwhere") or (name == "where" and len(args) == 1):
            given = filter(self._is_by_record, tree_leaves(args[1:] if name == "__getitem__" else args))
            self.groupings += (each for each in given if each.dtype == torch.bool)
        elif name in _LEAVING_TORCH and self._is_by_record(args[0]):
            self.groupings.append(None)

    def _is_by_record(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.shape[:1] == (self._records,) and value.numel() == self._records > 1


def _row_index(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Returns the whole numbers by which an operation picks or places rows of its first argument."""
    index = None
    if name in _BY_INDEX:
        index = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
        index = torch.as_tensor(index) if _is_list_of_numbers(index) else index
    elif name in _BY_AXIS_AND_INDEX and args:
        given = dict(zip(("dim", "index"), args[1:], strict=False)) | kwargs
        index = given.get("index") if given.get("dim") in (0, -args[0].ndim) else None
    is_whole = isinstance(index, Tensor) and index.ndim and index.numel() and index.dtype in (torch.int64, torch.int32)
    return index if is_whole and args[0].ndim else None


def _is_list_of_numbers(index: object) -> bool:
    return isinstance(index, list | np.ndarray) and all(isinstance(each, int | np.integer) for each in index)


def _is_untested(grouping: Tensor | None) -> bool:
    """Says whether an order left every record in its row, or a mask took all or none, or nothing can be told."""
    if grouping is None:
        return True
    values = grouping.flatten()
    return bool((values == values[0]).all() if values.dtype == torch.bool else (values.diff() > 0).all())


def keeps_many_apart(model: nn.Module, loss: Loss, x: Inputs, y: Tensor) -> bool:
    """Does what `keeps_records_apart` does for a large batch, in which a model may behave otherwise."""
    kept = torch.from_numpy(np.random.default_rng(0).random(len(x)) < 0.5).to(x.device)
    others = x[[0] * len(x)]

    return _is_apart(model, x, partial(_reach_in_gradients, model, loss, x, y, kept, others))


def _is_apart(model: nn.Module, x: Inputs, measure: Callable[[], Reach]) -> bool:
    if (reach := measure()) == Reach.MIXES:
        with evaluating(model):  # How much a random layer draws may depend on all records.
            _refuse_if(measure())
    if reach != Reach.NONE or not x.is_floating_point():
        return reach == Reach.NONE
    # Another record's overflow may pass through a weight of zero, or set off a guard for the whole batch.
    evens = torch.arange(len(x), device=x.device) % 2 == 0
    poisons = [with_fractions(partial(_near_overflow, power), x) for power in (math.nan, math.inf, 1, 0.6)]
    return _reach_in_outputs(model, x, list(zip(cycle([evens, ~evens]), poisons, strict=False))) == Reach.NONE


def _near_overflow(power: float, like: Tensor) -> Tensor:
    return torch.full_like(like, torch.finfo(like.dtype).max ** power)


def _require_replayable(model: nn.Module, x: Inputs) -> None:
    first, _, again = (_outputs(model, records) for records in (x, mapped(lambda each: each.flip(0), x), x))
    if _difference(first, again) == Reach.MIXES:
        raise InputError(
            "The model gives two answers for the same records and torch seed, so a run could not be replayed. "
            "Draw random numbers with torch, and keep no state between calls."
        )


def _refuse_if(reach: Reach) -> None:
    if reach == Reach.MIXES:
        raise MixingError(
            "The model mixes records: one record's outputs or gradient changed when the others in its batch did. "
            "Look for a statistic over dimension 0, padding cut to the batch's longest record, or a recurrent or "
            "attention layer without batch_first=True."
        )


def _reach(model: nn.Module, loss: Loss, x: Inputs, y: Tensor) -> Reach:
    rows = torch.arange(len(x), device=x.device)
    among_copies = [(rows == row, x[[row] * len(x)]) for row in range(len(x))]
    halves = rows % 2 == 0, rows % 2 == 1
    scaled = [with_fractions(partial(torch.mul, other=scale), x) for scale in _SCALES] if x.is_floating_point() else []
    among_extremes = list(product(halves, scaled))
    in_outputs = _reach_in_outputs(model, x, among_copies + among_extremes)
    for_gradients = [*zip(halves, [x[rows.roll(1)]] * 2, strict=True), *zip(halves, scaled[1:], strict=False)]
    return max(in_outputs, *(_reach_in_gradients(model, loss, x, y, *change) for change in for_gradients))


def _reach_in_outputs(model: nn.Module, x: Inputs, changes: Sequence[tuple[Tensor, Inputs]]) -> Reach:
    """Each change is a mask of the records to keep, and stand-ins for the others."""
    usual, found = _outputs(model, x), [Reach.NONE]
    for kept, others in changes:
        with suppress(Exception):  # A model may refuse records that no run would give it.
            changed = _outputs(model, _spliced(x, kept, others))
            found.append(_difference(*([each[kept] for each in outputs] for outputs in (usual, changed))))
    return max(found)


def _reach_in_gradients(model: nn.Module, loss: Loss, x: Inputs, y: Tensor, kept: Tensor, others: Inputs) -> Reach:
    """Measures how far the other records reach into the kept ones' gradients, and into their outputs in the same
    passes.
    """
    # An embedding that counts the batch's tokens has no per-sample rule.
    modules = (each for each in model.modules() if not getattr(each, "scale_grad_by_freq", False))
    parameters = [each for module in modules for each in module.parameters(recurse=False) if each.requires_grad]

    def one_pass(records: Inputs, wanted: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        seed_torch(0, x.device)
        outputs = model(records.clone(memory_format=torch.contiguous_format))
        losses, own = loss(outputs, y), [each[kept] for each in _by_record(outputs, len(x))]
        if not (losses.requires_grad and wanted):
            return own, []
        found = torch.autograd.grad((losses * kept).sum(), wanted, materialize_grads=True)
        return own, [each.to_dense() for each in found]

    (outputs, usual), reach = one_pass(x, parameters), Reach.NONE
    with suppress(Exception):  # A model may refuse records that no run would give it.
        other_outputs, changed = one_pass(_spliced(x, kept, others), parameters)
        reach = _difference(outputs, other_outputs)
        # Another record's overflow would show as 0 times infinity, which the real pass never multiplies.
        if all(each.isfinite().all() for each in usual + changed):
            reach = max(reach, _difference(usual, changed))
    leaves = with_fractions(lambda each: each.clone().requires_grad_(), x)
    with suppress(RuntimeError):  # A model need not allow a gradient of its inputs.
        wanted = [each for each in tensors_of(leaves) if each.requires_grad]
        if wanted and any(each[~kept].nan_to_num(0, 0, 0).any() for each in one_pass(leaves, wanted)[1]):
            return Reach.MIXES
    return reach


def _spliced(x: Inputs, kept: Tensor, others: Inputs) -> Inputs:
    return mapped(lambda own, other: torch.where(kept.reshape(-1, *[1] * (own.ndim - 1)), own, other), x, others)


def _outputs(model: nn.Module, x: Inputs, seed: int = 0) -> list[Tensor]:
    seed_torch(seed, x.device)
    return _by_record(model(x.clone(memory_format=torch.contiguous_format)), len(x))


def _by_record(outputs: object, records: int) -> list[Tensor]:
    """Returns the outputs that have a row per record, which are all that a loss can read."""
    leaves = tree_leaves(outputs)
    return [each.detach() for each in leaves if isinstance(each, Tensor) and each.shape[:1] == (records,)]


def _difference(usual: list[Tensor], changed: list[Tensor]) -> Reach:
    if [each.shape for each in usual] != [each.shape for each in changed]:
        return Reach.MIXES
    pairs = [pair for pair in zip(usual, changed, strict=True) if not _is_identical(*pair)]
    if not pairs:
        return Reach.NONE
    if not all(one.is_floating_point() and torch.equal(one.isfinite(), other.isfinite()) for one, other in pairs):
        return Reach.MIXES
    # A gradient that is zero but for rounding has no scale of its own, so all are measured by the largest.
    size = max(_largest(each) for each in usual + changed if each.is_floating_point())
    rounding = min(_LARGEST_ROUNDING, _ROUNDING_UNITS * max(torch.finfo(one.dtype).eps for one, _ in pairs))
    return Reach.ROUNDING if max(_largest(one - other) for one, other in pairs) <= rounding * size else Reach.MIXES


def _is_identical(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def _largest(values: Tensor) -> float:
    return float(values.nan_to_num(0, 0, 0).abs().max()) if values.numel() else 0.0


def refuse_unsafe_layers(model: nn.Module, claims_epsilon: bool = True) -> None:
    for path, layer in model.named_modules():
        name = f"Layer {path or 'model'!r} ({type(layer).__name__})"
        if isinstance(layer, _BatchNorm) and (layer.training or layer.running_mean is None):
            raise InputError(
                f"{name} normalises over the batch, so one record changes the others' gradients. "
                + batch_norm_advice(model)
            )
        if layer.training and _has_spectral_norm(layer):
            raise InputError(
                f"{name} is a spectral norm, whose estimate is state that changes as it runs, so a run could not be "
                "replayed. Call its layer's .eval() to fix the estimate, or use "
                "torch.nn.utils.parametrizations.weight_norm in its place."
            )
        if claims_epsilon and isinstance(layer, _InstanceNorm) and layer.training and layer.track_running_stats:
            raise InputError(f"{name} keeps statistics of private records. Set track_running_stats=False.")
        if claims_epsilon and isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
            raise InputError(f"{name} rewrites the rows that records look up, without noise. Remove max_norm.")


def _has_spectral_norm(layer: nn.Module) -> bool:
    is_hooked = any(isinstance(hook, SpectralNorm) for hook in layer._forward_pre_hooks.values())
    return is_hooked or (isinstance(layer, _SpectralNorm) and hasattr(layer, "_u"))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode
