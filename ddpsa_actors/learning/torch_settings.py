"""Torch's settings and generators during a run, and what else decides the last bits of its arithmetic."""

import hashlib
import os
import platform
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from ddpsa_actors.runtime.threads import SettingsScope

_TWISTER_START, _TWISTER_WORDS = 24, 624
"""Where the Mersenne Twister's words lie in the state of torch's CPU generator."""


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any]
    wanted: Any


@dataclass(frozen=True)
class TorchSettings:
    device: torch.device
    threads: int = 1
    default_dtype: torch.dtype = torch.float32
    uses_cudnn: bool = True
    """It cannot differentiate a recurrent layer in evaluation mode, or any such layer twice."""

    @cached_property
    def _settings(self) -> list[_Setting]:
        return _settings_for(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # A worker finds its own torch's functions.
        return TorchSettings, (self.device, self.threads, self.default_dtype, self.uses_cudnn)

    def scoped(self, seed: int = 0) -> SettingsScope:
        """Inside it torch has these settings, its defaults for all others, and generators that start from `seed`."""
        return _TorchScope(self._settings, self.device, seed)


class _TorchScope(SettingsScope):
    def __init__(self, settings: list[_Setting], device: torch.device, seed: int) -> None:
        self._settings, self._seed = settings, seed
        self._generators = _generators_of(device)
        self._own_states: list[Tensor] = []
        self._callers_states: list[Tensor] = []
        self._callers_values: list[Any] = []
        self._modes: list[AbstractContextManager[Any]] = []

    def apply(self) -> None:
        self._callers_states = [generator.get_state() for generator in self._generators]
        for generator in self._generators:
            _start(generator, self._seed)
        for generator, state in zip(self._generators, self._own_states, strict=False):
            generator.set_state(state)
        if torch.is_inference_mode_enabled():
            self._enter(torch.inference_mode(False))
        if has_torch_function_unary(None):  # A default device is one of these modes.
            self._enter(torch.device("cpu"))
        # One by one, since a precision that is not set reads as the one above it.
        for read, write, wanted in self._settings:
            self._callers_values.append(value := read())
            if value != wanted:
                write(wanted)

    def hand_back(self) -> None:
        for (read, write, _), value in reversed(list(zip(self._settings, self._callers_values, strict=False))):
            if read() != value:
                write(value)
        self._callers_values.clear()
        while self._modes:
            self._modes.pop().__exit__(None, None, None)
        self._own_states = [generator.get_state() for generator in self._generators]
        for generator, state in zip(self._generators, self._callers_states, strict=False):
            generator.set_state(state)

    def _enter(self, mode: AbstractContextManager[Any]) -> None:
        mode.__enter__()
        self._modes.append(mode)


def _settings_for(state: TorchSettings) -> list[_Setting]:
    backends, on_cuda = torch.backends, state.device.type == "cuda"
    settings = [
        _Setting(torch.get_num_threads, torch.set_num_threads, state.threads),
        _Setting(torch.get_default_dtype, torch.set_default_dtype, state.default_dtype),
        _Setting(torch.is_grad_enabled, torch.set_grad_enabled, True),
        _Setting(torch.is_anomaly_enabled, _detect_anomalies, False),
        _Setting(flushes_denormals, torch.set_flush_denormal, False),
        _Setting(_determinism, _set_determinism, (on_cuda, on_cuda)),
        _Setting(backends.cuda.flash_sdp_enabled, backends.cuda.enable_flash_sdp, not on_cuda),
        _Setting(backends.cuda.math_sdp_enabled, backends.cuda.enable_math_sdp, True),
        _Setting(backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled, True),
        _keyed(torch.is_autocast_enabled, torch.set_autocast_enabled, state.device.type, wanted=False),
        _keyed(getattr, setattr, backends.mkldnn, "enabled", wanted=True),
        # A product of ten bits or fewer would also let a clipped norm pass its bound.
        _Setting(_matmul_precision, torch.set_float32_matmul_precision, "highest"),
    ]
    if on_cuda:
        # The fused attention kernels have a backward pass that does not repeat, unless every such operation may raise.
        settings += [
            _Setting(backends.cuda.mem_efficient_sdp_enabled, backends.cuda.enable_mem_efficient_sdp, False),
            _Setting(backends.cuda.cudnn_sdp_enabled, backends.cuda.enable_cudnn_sdp, False),
        ]
        flags = {"enabled": state.uses_cudnn, "deterministic": True, "benchmark": False}
        flags |= {} if hasattr(backends, "fp32_precision") else {"allow_tf32": False}
        settings += [_keyed(getattr, setattr, backends.cudnn, name, wanted=value) for name, value in flags.items()]
    if hasattr(backends, "fp32_precision"):  # From torch 2.9, each kind of operation has a precision of its own.
        access = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
        kinds = [("generic", "all"), *(("mkldnn", each) for each in ("all", "matmul", "conv", "rnn"))]
        kinds += [("cuda", "all"), ("cuda", "matmul")] * on_cuda
        settings += [_keyed(*access, *kind, wanted="none") for kind in kinds]
        settings += [_keyed(*access, "cuda", each, wanted="ieee") for each in ("conv", "rnn") if on_cuda]
    return settings


def _keyed(read: Callable[..., Any], write: Callable[..., Any], *key: Any, wanted: Any) -> _Setting:
    return _Setting(partial(read, *key), partial(write, *key), wanted)


def _detect_anomalies(is_enabled: bool) -> None:
    torch.set_anomaly_enabled(is_enabled, torch.is_anomaly_check_nan_enabled())


def flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0  # It is a flag of the processor, which torch only sets.


def _determinism() -> tuple[bool, bool]:
    return torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()


def _set_determinism(flags: tuple[bool, bool]) -> None:
    torch.use_deterministic_algorithms(flags[0], warn_only=flags[1])


def _matmul_precision() -> str:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # It has no answer once single operations are set, and those have their own settings here.
        return "highest"


def _generators_of(device: torch.device) -> list[torch.Generator]:
    if device.type != "cuda":
        return [torch.default_generator]
    index = torch.cuda.current_device()  # This also starts CUDA, and with it the generators.
    return [torch.default_generator, torch.cuda.default_generators[index]]


def seed_torch(seed: int, device: torch.device) -> None:
    for generator in _generators_of(device):
        _start(generator, seed)


def random_state(device: torch.device) -> Tensor:
    return torch.cat([generator.get_state() for generator in _generators_of(device)])


def _start(generator: torch.Generator, seed: int) -> None:
    """Torch keeps only 32 bits of a seed on the CPU, which could all be tried. A longer one fills the whole state."""
    generator.manual_seed(seed % 2**64)
    if seed >> 64 and generator.device.type == "cpu":
        state = generator.get_state()
        words = np.frombuffer(hashlib.shake_256(seed.to_bytes(32)).digest(4 * _TWISTER_WORDS), np.uint32)
        state.numpy()[_TWISTER_START:].view(np.uint64)[:_TWISTER_WORDS] = words
        generator.set_state(state)


Platform = dict[str, str]

_VARIABLES = (
    "GLIBC_TUNABLES",
    *("MKL_CBWR", "MKL_ENABLE_INSTRUCTIONS", "MKL_DEBUG_CPU_TYPE"),
    *("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE"),
    *("OPENBLAS_CORETYPE", "NPY_DISABLE_CPU_FEATURES", "NPY_ENABLE_CPU_FEATURES"),
)


def platform_for(model: nn.Module, device: torch.device) -> Platform:
    """Returns a description that is equal in two places only if the model computes the same bits in both."""
    libraries = {"numpy", "torch", *(type(each).__module__.partition(".")[0] for each in model.modules())}
    versions = {name: getattr(sys.modules.get(name), "__version__", None) for name in sorted(libraries)}
    return {
        **_machine(),
        **({"gpu": torch.cuda.get_device_name(device)} if device.type == "cuda" else {}),
        **{name: str(version) for name, version in versions.items() if version},
        **{name: os.environ[name] for name in _VARIABLES if name in os.environ},
    }


@cache
def _machine() -> Platform:
    cpu: dict[str, str] = {}
    with suppress(OSError):  # Only Linux has it.
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        cpu = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    kind = [cpu.get(name) for name in ("cpu family", "model", "flags", "CPU part", "Features")]
    code = [path.read_bytes().splitlines() for path in sorted(Path(__file__).parents[1].rglob("*.py"))]
    return {
        "system": " ".join([platform.system(), platform.machine(), *platform.libc_ver()]).strip(),
        "cpu": f"{cpu.get('model name') or platform.processor()} ({_short_hash(kind)})",
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "scipy": metadata.version("scipy"),
        "ddpsa-actors": _short_hash(code),
    }


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
