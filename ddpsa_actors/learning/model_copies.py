"""Copies of a model that share its frozen parameters, so that those exist once in memory."""

import copy
import hashlib
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

# A smaller one costs nothing to copy, and is what a model that keeps state would write into.
_FEWEST_SHARED_VALUES = 1024

Holder = TypeVar("Holder")


def is_shared(value: object) -> bool:
    if type(value) is not nn.Parameter or value.requires_grad or value.layout != torch.strided:
        return False
    return value.numel() >= _FEWEST_SHARED_VALUES


def copy_of(holder: Holder, *modules: object) -> Holder:
    """A deep copy of a model, or of something that holds `modules`."""
    copies: dict[int, Any] = {}
    for module in (each for each in (holder, *modules) if isinstance(each, nn.Module)):
        for parameter in filter(is_shared, module.parameters()):
            # A parameter of its own, so that moving or converting the copy leaves the original alone.
            copies[id(parameter)] = twin = nn.Parameter(parameter.detach(), requires_grad=False)
            vars(twin).update(vars(parameter))
    return copy.deepcopy(holder, copies)


def tensors_hash(tensors: dict[str, Any]) -> str:
    """Of a state dict, without a copy of it."""
    digest = hashlib.sha256()
    for name, each in sorted(tensors.items()):
        if isinstance(each, Tensor):
            digest.update(f"{name}{each.dtype}{list(each.shape)}".encode())
            digest.update(bytes_of(each).data)
    return digest.hexdigest()


def bytes_of(tensor: Tensor) -> Any:
    return tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()
