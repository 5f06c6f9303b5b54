"""What decides the last bits of a run's arithmetic, besides its scenario and its inputs."""

import hashlib
import os
import platform
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from torch import nn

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
