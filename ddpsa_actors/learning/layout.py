"""A model's trainable parameters as one flat vector."""

from functools import reduce
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from ddpsa_actors.arrays import Floats
from ddpsa_actors.errors import InputError
from ddpsa_actors.privacy.clipping.clipper import Group, groups_of


def saved_tensors(model: nn.Module, with_frozen: bool = True) -> dict[str, Tensor]:
    """The state dict as safetensors takes it: dense tensors only, and tied weights as separate copies."""
    left_out = {} if with_frozen else frozen_parameters(model)
    tensors, storages = {}, set()
    for name, each in model.state_dict().items():
        if isinstance(each, Tensor) and name not in left_out:
            dense = each.to_dense().cpu().contiguous()
            is_tied = (storage := dense.untyped_storage().data_ptr()) in storages
            tensors[name] = dense.clone() if is_tied or dense.nbytes < dense.untyped_storage().nbytes() else dense
            storages.add(storage)
    return tensors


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
        return torch.cat([each.detach().reshape(-1).to("cpu", self.dtype) for each in self.parameters.values()]).numpy()

    def shaped(self, vector: Tensor) -> list[Tensor]:
        return [vector[self.spans[name]].view(each.shape) for name, each in self.parameters.items()]

    def load(self, weights: Floats) -> None:
        for name, parameter in self.parameters.items():
            source: Tensor = torch.from_numpy(weights[self.spans[name]].reshape(parameter.shape))
            parameter.detach().copy_(source)


def bytes_in(model: nn.Module) -> int:
    """Of all its parameters, frozen ones too."""
    return sum(each.numel() * each.element_size() for each in model.parameters())
