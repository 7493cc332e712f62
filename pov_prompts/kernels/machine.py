"""The switch for every kernel, and what this machine has.

Kernels are chosen from the processor's features and never by timing them, so that the same seed
always gives the same result.
"""

import os
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

ENABLED = os.environ.get("POV_PROMPTS_KERNELS", "").lower() not in ("off", "0", "false")


def cpu_features() -> frozenset[str]:
    """Linux's names for the processor's features, less those that `ATEN_CPU_CAPABILITY` hides."""
    names: set[str] = set()
    if hasattr(torch.cpu, "get_capabilities"):
        names = {name for name, value in torch.cpu.get_capabilities().items() if value is True}
    else:
        with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
            names = set(next((line for line in lines if line.startswith("flags")), "").split())
    if torch.backends.cpu.get_cpu_capability() == "AVX512":
        return frozenset(names | {"avx512"})
    return frozenset(name for name in names if not name.startswith(("avx512", "amx")))


FEATURES = cpu_features()


def tuned_for(x: Tensor) -> bool:
    """Whether to use the CPU's kernels on `x`. Other devices get stock operations and layouts."""
    return ENABLED and x.is_cpu


def is_traced() -> bool:
    """Whether a compiler, an exporter or `torch.func` is tracing. They need stock operations."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    return getattr(torch._C, "_are_functorch_transforms_active", lambda: True)()
