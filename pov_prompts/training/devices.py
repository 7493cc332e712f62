"""Which devices there are, and what each does well."""

import os
import re

import torch

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.kernels import machine

_KINDS = ("cuda", "xpu", "mps")
BATCH_PIXELS = {"cpu": 2**19, "mps": 2**22, "cuda": 2**24, "xpu": 2**24}
"""About how many pixels go through a model at once in inference; on a CPU, through each core.

That is 20 of the default backbone's clips on a GPU. A Mac takes fewer, since it swaps to disk
instead of raising an out-of-memory error.
"""


def available_devices() -> list[torch.device]:
    """The best comes first, and the CPU last."""
    found = [
        torch.device(kind, index)
        for kind in _KINDS
        if (torch.backends.mps if kind == "mps" else getattr(torch, kind)).is_available()
        for index in range(1 if kind == "mps" else getattr(torch, kind).device_count())
    ]
    return [*found, torch.device("cpu")]


def find_device(wanted: str | torch.device) -> torch.device:
    """The device of that name, such as `auto`, `cuda` or `cuda:1`, if this machine has it.

    `POV_PROMPTS_DEVICE` in the environment says what `auto` means.
    """
    if (name := str(wanted).strip().lower()) == "auto":
        name = wanted = os.environ.get("POV_PROMPTS_DEVICE", "").lower() or "auto"
    if name in ("cpu", "cpu:0"):
        return torch.device("cpu")
    devices = available_devices()
    for device in devices:
        if name in ("auto", device.type, str(device)):
            return device
    raise InputError(
        f"PyTorch {torch.__version__} finds no device {str(wanted)!r} here. Choose from "
        f"{listed(['auto', *map(str, devices)])}."
    )


def fastest_precision(device: torch.device) -> str:
    """A 16-bit type where it runs in hardware. Emulated, it is slower than float32."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return "bfloat16" if major >= 8 else "float16" if major == 7 else "float32"
    native = device.type == "cpu" and {"avx512_bf16", "amx_bf16"} & machine.FEATURES
    return "bfloat16" if native else "float32"


def missing_kernels(device: torch.device) -> str | None:
    """An error message if this build of PyTorch does not support this NVIDIA card, or None."""
    if device.type != "cuda" or torch.version.hip:
        return None
    major, minor = torch.cuda.get_device_capability(device)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    for kind, *digits in built:  # Machine code (sm) runs only within its own major version.
        needed = tuple(map(int, digits))
        if needed <= (major, minor) and (kind == "compute" or needed[0] == major):
            return None
    return (
        f"PyTorch {torch.__version__} was not built for the {torch.cuda.get_device_name(device)}, "
        f"whose compute capability is {major}.{minor}. Install a build that supports it, from "
        "https://pytorch.org/get-started/locally/, or use --device cpu."
    )


def clips_per_batch(device: torch.device, pixels: int) -> int:
    """The batch size for inference on clips that have this many pixels."""
    most = 16 if device.type == "cpu" else 128
    return max(1, min(most, BATCH_PIXELS[device.type] // max(1, pixels)))


def free_bytes(device: torch.device) -> int | None:
    """The CUDA memory still available to this process, or None for other devices."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
