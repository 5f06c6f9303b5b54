"""Torch's process-wide settings: fixed while a run computes, and handed back afterwards."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from ddpsa_actors.errors import InputError
from ddpsa_actors.scenario.tables import Training


def device_for(settings: Training) -> torch.device:
    if settings.device == "cuda" and not torch.cuda.is_available():
        raise InputError(f'training.device is "cuda", but torch {torch.__version__} finds no CUDA device.')
    return torch.device(settings.device)


@contextmanager
def reproducible(settings: Training) -> Iterator[None]:
    on_cuda = device_for(settings).type == "cuda"
    with ExitStack() as restore:
        restore.enter_context(torch.random.fork_rng(devices=[torch.cuda.current_device()] if on_cuda else []))
        restore.enter_context(torch.enable_grad())
        restore.enter_context(torch.autocast(settings.device, enabled=False))
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(settings.threads)
        if on_cuda:
            # TF32 keeps only ten bits of a product, which would let a clipped norm pass its bound.
            restore.enter_context(torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False))
            if not torch.are_deterministic_algorithms_enabled():
                restore.callback(torch.use_deterministic_algorithms, False)
                torch.use_deterministic_algorithms(True, warn_only=True)
        yield


def seed_torch(seed: int, device: torch.device) -> None:
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)


def random_state(device: torch.device) -> torch.Tensor:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device.type == "cuda" else [])]
    return torch.cat(states)
