"""Lets a model take records of several tensors and answer with `.logits`, under its own class and names."""

from typing import Any

from torch import nn

from ddpsa_actors.learning.inputs import Fields
from ddpsa_actors.learning.model_copies import copy_of


def take_fields(model: nn.Module) -> None:
    model.register_forward_pre_hook(_unpacked, with_kwargs=True, prepend=True)


def answer_with_logits(model: nn.Module) -> None:
    model.register_forward_hook(_logits)


def answers_with_logits(model: nn.Module) -> bool:
    return _logits in model._forward_hooks.values()


def as_given(model: nn.Module) -> nn.Module:
    """A copy that is called as the user's own is."""
    model = copy_of(model)
    for hooks in (model._forward_pre_hooks, model._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in (_unpacked, _logits)]:
            del hooks[key]
            model._forward_pre_hooks_with_kwargs.pop(key, None)
    return model


def _unpacked(model: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return arguments[0].arguments() if arguments and isinstance(arguments[0], Fields) else None


def _logits(model: nn.Module, arguments: object, outputs: Any) -> Any:
    return getattr(outputs, "logits", outputs)
