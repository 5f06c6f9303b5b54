"""A model's parameters: the trainable ones as one flat vector, and copies that share the frozen ones."""

import copy
import hashlib
from collections.abc import Iterable
from functools import cache, reduce
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.learning.reachable import items, reachable
from ddpsa_actors.privacy.clipping import Group, groups_of

# A smaller one costs nothing to copy, and is what a model that keeps state would write into.
_FEWEST_SHARED_VALUES = 1024

Holder = TypeVar("Holder")


def is_shared(value: object) -> bool:
    if type(value) is not nn.Parameter or value.requires_grad or value.layout != torch.strided:
        return False
    return value.numel() >= _FEWEST_SHARED_VALUES


def copy_of(holder: Holder, *modules: object) -> Holder:
    """Returns a deep copy of a model, or of something that holds `modules`."""
    copies: dict[int, Any] = {}
    for module in (each for each in (holder, *modules) if isinstance(each, nn.Module)):
        for parameter in filter(is_shared, module.parameters()):
            # A parameter of its own, so that moving or converting the copy leaves the original alone.
            copies[id(parameter)] = twin = nn.Parameter(parameter.detach(), requires_grad=False)
            vars(twin).update(vars(parameter))
        # Pruning and the older weight_norm leave a computed weight behind, which deepcopy refuses.
        held = tree_leaves([list(vars(layer).values()) for layer in module.modules()])
        copies |= {id(each): each.detach().clone() for each in held if isinstance(each, Tensor) and not each.is_leaf}
    return copy.deepcopy(holder, copies)


def thawed(model: nn.Module, names: Iterable[str]) -> nn.Module:
    """Returns a copy of the model in which these parameters are trainable."""
    model = copy_of(model)
    for parameter in map(model.get_parameter, names):
        parameter.data = parameter.data.clone()  # Copies share what is frozen.
        parameter.requires_grad_()
    return model


def tensors_hash(tensors: dict[str, Any]) -> str:
    """Returns the hash of a state dict, without making a copy of it."""
    digest = hashlib.sha256()
    for name, each in sorted(tensors.items()):
        if isinstance(each, Tensor):
            digest.update(f"{name}{each.dtype}{list(each.shape)}".encode())
            dense = each.detach().to_dense().cpu().resolve_conj().contiguous()
            digest.update(dense.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def saved_tensors(model: nn.Module, with_frozen: bool = True) -> dict[str, Tensor]:
    """Returns the state dict as safetensors takes it: dense tensors only, and tied weights as separate copies.

    A tensor of a type that safetensors lacks, such as complex128, is saved as its bytes.
    """
    left_out = {} if with_frozen else frozen_parameters(model)
    tensors, storages = {}, set()
    for name, each in model.state_dict().items():
        if isinstance(each, Tensor) and name not in left_out:
            dense = each.to_dense().cpu().resolve_conj().contiguous()
            dense = dense if _can_be_saved(dense.dtype) else dense.flatten().view(torch.uint8)
            is_tied = (storage := dense.untyped_storage().data_ptr()) in storages
            tensors[name] = dense.clone() if is_tied or dense.nbytes < dense.untyped_storage().nbytes() else dense
            storages.add(storage)
    return tensors


def state_from(saved: dict[str, Tensor], model: nn.Module) -> dict[str, Any]:
    """Undoes `saved_tensors`. Extra state that is no tensor was not saved, and stays as the model has it."""
    own = model.state_dict()
    state = {name: each for name, each in own.items() if not isinstance(each, Tensor)} | saved
    for name, each in own.items():
        if name in saved and isinstance(each, Tensor) and not _can_be_saved(each.dtype):
            state[name] = saved[name].clone().view(each.dtype).view(each.shape)  # The copy is aligned for its type.
    for path, module in model.named_modules(remove_duplicate=False):
        if type(module).set_extra_state is nn.Module.set_extra_state:  # It may give extra state, and take none.
            state.pop(f"{path}._extra_state".lstrip("."), None)
    return state


@cache
def _can_be_saved(dtype: torch.dtype) -> bool:
    import safetensors.torch

    try:
        safetensors.torch.load(safetensors.torch.save({"trial": torch.empty(1, dtype=dtype)}))
    except (KeyError, safetensors.SafetensorError):
        return False
    return True


def frozen_parameters(model: nn.Module) -> dict[str, Tensor]:
    return {name: each for name, each in model.named_parameters(remove_duplicate=False) if not each.requires_grad}


class Layout:
    """Frozen parameters are left out. A tied parameter is in once, with the first layer that owns it."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = {name: each for name, each in model.named_parameters() if each.requires_grad}
        for name, parameter in self.parameters.items():
            if nn.parameter.is_lazy(parameter):
                raise InputError(f"Parameter {name!r} has no shape yet. Call the model once before handing it over.")
            if parameter.layout != torch.strided or parameter.is_meta:
                raise InputError(f"Parameter {name!r} is sparse or has no values; only dense ones can be trained.")
            if not parameter.is_floating_point():
                raise InputError(f"Parameter {name!r} is {parameter.dtype}; only real numbers can be shared.")
        ends = [0, *accumulate(parameter.numel() for parameter in self.parameters.values())]
        if not ends[-1]:
            raise InputError("The model has no trainable parameters.")
        self.spans = dict(zip(self.parameters, (slice(*pair) for pair in pairwise(ends)), strict=True))
        self.size = ends[-1]
        self.dtype = reduce(torch.promote_types, (each.dtype for each in self.parameters.values()), torch.float32)

    def groups(self, per: str) -> list[Group]:
        return groups_of({name: each.numel() for name, each in self.parameters.items()}, per)

    def weights(self) -> Floats:
        return flat(each.detach().to("cpu", self.dtype) for each in self.parameters.values())

    def shaped(self, vector: Tensor) -> list[Tensor]:
        return [vector[self.spans[name]].view(each.shape) for name, each in self.parameters.items()]

    def load(self, weights: Floats) -> None:
        for name, parameter in self.parameters.items():
            parameter.detach().copy_(torch.from_numpy(weights[self.spans[name]].reshape(parameter.shape)))


def flat(tensors: Iterable[Tensor]) -> Floats:
    """Lays a tensor for each parameter end to end."""
    return torch.cat([each.reshape(-1) for each in tensors]).numpy(force=True)


def bytes_in(model: nn.Module) -> int:
    """Returns the size of all its parameters, frozen ones too."""
    return sum(each.numel() * each.element_size() for each in model.parameters())


def marks_in(value: object) -> list[str]:
    """Returns a mark for each number, text and array that the value leads to, by which a change is noticed."""
    return [mark for holder in reachable([value]) for each in items(holder) if (mark := _mark_of(each))]


def _mark_of(value: object) -> str | None:
    if isinstance(value, Tensor):
        return tensors_hash({"": value})
    if isinstance(value, np.ndarray):
        return hashlib.sha256(repr(value.tolist()).encode() if value.dtype == object else value.tobytes()).hexdigest()
    return repr(value) if isinstance(value, int | float | complex | str | bytes | np.generic) else None
