"""Linear layers in eight bits, on oneDNN's kernels. They change results, and only run when asked.

Weights get a scale for each output, and inputs one for each call.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch
from torch import Tensor, nn

from pov_prompts.kernels import machine

_FEWEST_OUTPUTS = 256  # Below this, rounding the input takes longer than the product saves.

_Packer = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
_packer: ContextVar[_Packer | None] = ContextVar("packer", default=None)


def has_int8(device: torch.device) -> bool:
    """Whether the device sums eight-bit products in 32 bits. Without VNNI, the sums overflow."""
    return device.type == "cpu" and bool({"avx512_vnni", "avx_vnni"} & machine.FEATURES)


def _pack(weight: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    scales = weight.abs().amax(1).float().clamp_min(1e-30) / 127
    packed = torch.ops.onednn.qlinear_prepack((weight / scales[:, None]).round().char(), None)
    return packed, scales, torch.zeros_like(scales, dtype=torch.long)


@contextmanager
def int8_layers() -> Iterator[None]:
    """Run the blocks' wide linear layers in eight bits, without gradients and in this thread.

    Each weight is converted once, so none may change inside the `with` block.
    """
    token = _packer.set(cache(_pack))
    try:
        with torch.no_grad():
            yield
    finally:
        _packer.reset(token)


def int8_linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """The layer's output, or None if it is not to run in eight bits."""
    pack = _packer.get()
    if pack is None or not isinstance(weight, nn.Parameter) or len(weight) < _FEWEST_OUTPUTS:
        return None
    low, high = map(float, x.aminmax())
    scale = (max(high, 0) - min(low, 0)) / 254
    if not 1e-30 < scale < math.inf:
        return None
    zero = math.ceil(-min(low, 0) / scale)
    levels = torch.add(torch.tensor([zero + 0.5], dtype=torch.float32), x, alpha=1 / scale).byte()
    bias = None if bias is None else bias.float()
    return torch.ops.onednn.qlinear_pointwise(
        levels, scale, zero, *pack(weight), bias, 1.0, 0, dtype, "none", [], ""
    )
