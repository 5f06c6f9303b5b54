"""A batch of records as a model gets it, and what adapts a user's model to such records."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import register_pytree_node

from ddpsa_actors.learning.data.records import NESTED, Array, parts_of
from ddpsa_actors.learning.layout import copy_of

_SURVEYED_RECORDS = 4096


class Fields:
    """These are several tensors, with those of a tensor's methods that treat records whole.

    Numbered ones go by position.
    """

    def __init__(self, named: Iterable[tuple[str, Tensor]]) -> None:
        self.named = dict(named)

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        nested: dict[str, Any] = {}
        for path, tensor in self.named.items():
            *outer, name = path.split(NESTED)
            reduce(lambda table, key: table.setdefault(key, {}), outer, nested)[name] = tensor
        by_position = sorted(filter(str.isdigit, nested), key=int)
        return tuple(map(nested.pop, by_position)), nested

    def __len__(self) -> int:
        return len(tensors_of(self)[0])

    def __getitem__(self, rows: Any) -> "Fields":
        return mapped(lambda each: each[rows], self)

    @property
    def device(self) -> torch.device:
        return tensors_of(self)[0].device

    def clone(self, **options: Any) -> "Fields":
        return mapped(lambda each: each.clone(**options), self)

    def is_floating_point(self) -> bool:
        """Says whether any of the tensors is."""
        return any(each.is_floating_point() for each in self.named.values())


register_pytree_node(
    Fields,
    lambda fields: (tensors_of(fields), list(fields.named)),
    lambda values, names: Fields(zip(names, values, strict=True)),
)

Inputs = Tensor | Fields
Like = TypeVar("Like", bound=Inputs)


def tensors_of(x: Inputs) -> list[Tensor]:
    return list(x.named.values()) if isinstance(x, Fields) else [x]


def mapped(function: Callable[..., Tensor], x: Like, *others: Inputs) -> Like:
    """Applies the function to each tensor, with its counterparts in the others."""
    found = [function(*each) for each in zip(*map(tensors_of, (x, *others)), strict=True)]
    result: Any = Fields(zip(x.named, found, strict=True)) if isinstance(x, Fields) else found[0]
    return result


def joined(batches: Iterable[Like]) -> Like:
    return mapped(lambda *parts: torch.cat(parts), *batches)


def rows_of_values(x: Inputs) -> Tensor:
    """Returns [records, values], with all of a record's tensors end to end."""
    rows = [each.reshape(len(each), -1) for each in tensors_of(x)]
    return rows[0] if len(rows) == 1 else torch.cat([each.double() for each in rows], dim=1)


def varied_rows(x: Inputs) -> list[int]:
    """Returns seven rows that differ as much as any in padding and in size."""
    surveyed = torch.arange(0, len(x), -(-len(x) // _SURVEYED_RECORDS), device=x.device)
    parts = [rows_of_values(each[surveyed]).float() for each in tensors_of(x)]
    padding = torch.stack([(each == each[:, -1:]).sum(1) for each in parts]).sum(0)
    size = torch.stack([each.abs().sum(1) for each in parts]).sum(0)
    extremes = [int(surveyed[pick(measure)]) for measure in (padding, size) for pick in (torch.argmax, torch.argmin)]
    return [*extremes, 0, len(x) // 2, len(x) - 1]


def with_values(like: Like, rows: Tensor) -> Like:
    """Undoes `rows_of_values`."""
    parts = iter(rows.split([each[0].numel() for each in tensors_of(like)], dim=1))
    return mapped(lambda each: next(parts).reshape(len(rows), *each.shape[1:]).to(each.dtype), like)


def working_dtype(model: nn.Module) -> torch.dtype:
    """Returns the type of the first trainable parameter, or failing that of any floating-point tensor in the model."""
    held = [*(each for each in model.parameters() if each.requires_grad), *model.parameters(), *model.buffers()]
    return next((each.dtype for each in held if each.is_floating_point()), torch.float32)


def as_inputs(x: Array, model: nn.Module, device: torch.device, record_shape: tuple[int, ...] | None = None) -> Inputs:
    if parts := parts_of(x):
        return Fields((name, as_input(each.copy(), model, device)) for name, each in parts.items())
    return as_input(x, model, device, record_shape)


def as_input(
    array: Array, model: nn.Module, device: torch.device, record_shape: tuple[int, ...] | None = None
) -> Tensor:
    """Fractions take the model's type. Whole numbers keep theirs, unless the model is a built-in one."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # Nothing writes to a read-only array.
        values = torch.from_numpy(np.ascontiguousarray(array))
    if record_shape is not None:
        values = values.reshape(len(values), *record_shape)
    return values.to(device, working_dtype(model) if values.is_floating_point() or record_shape else values.dtype)


def take_fields(model: nn.Module) -> None:
    model.register_forward_pre_hook(_unpacked, with_kwargs=True, prepend=True)


def answer_with_logits(model: nn.Module) -> None:
    model.register_forward_hook(_logits)


def answers_with_logits(model: nn.Module) -> bool:
    return _logits in model._forward_hooks.values()


def as_given(model: nn.Module) -> nn.Module:
    """Returns a copy that is called as the user's own is."""
    model = copy_of(model)
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_unpacked, _logits)]:
            del hooks[key]
            model._forward_pre_hooks_with_kwargs.pop(key, None)
    return model


def _unpacked(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """A `forward` that cannot take the tensors one by one gets them in one dict or tuple."""
    if not (arguments and isinstance(arguments[0], Fields)):
        return None
    by_position, by_name = arguments[0].arguments()
    forms = [(by_position, by_name)]
    if len(by_name) == 1 and isinstance(inner := next(iter(by_name.values())), dict):
        forms += [((), inner), ((inner,), {})]
    for form in [*forms, ((by_name or by_position,), {})]:
        with suppress(TypeError, ValueError):
            inspect.signature(model.forward).bind(*form[0], **form[1])
            return form
    return forms[0]


def _logits(model: nn.Module, arguments: object, outputs: Any) -> Any:
    return getattr(outputs, "logits", outputs)
