"""Saving memory by storing fewer activations for the backward pass than autograd would."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pov_prompts.kernels import machine
from pov_prompts.kernels.cpu import fast_kernels


def _runs_eager_backward(x: Tensor) -> bool:
    wanted = machine.ENABLED and torch.is_grad_enabled() and x.requires_grad
    return wanted and not machine.is_traced()


def checkpointed(function: Callable[..., Any], device: torch.device, *inputs: Any) -> Any:
    """PyTorch's `checkpoint`, with the same random draws in both calls on any device.

    PyTorch replays them only on devices whose module has `_initialized`, which MPS's lacks.
    """
    rng: Any = None if torch.compiler.is_compiling() else getattr(torch, device.type, None)
    if not hasattr(rng, "get_rng_state") or hasattr(rng, "_initialized"):
        return checkpoint(function, *inputs, use_reentrant=False)
    first: list[Tensor] = []

    def replayed(*inputs: Any) -> Any:
        now = rng.get_rng_state(device)
        if not first:
            first.append(now)
            return function(*inputs)
        rng.set_rng_state(first[0], device)
        try:
            return function(*inputs)
        finally:
            rng.set_rng_state(now, device)

    return checkpoint(replayed, *inputs, use_reentrant=False)


def recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Call `function`, keep only its inputs, and call it again in the backward pass."""
    if not _runs_eager_backward(inputs[0]):
        return function(*inputs)

    def run(*inputs: Tensor) -> Tensor:
        with fast_kernels(inputs[0]):  # The second call must take the same kernels as the first.
            return function(*inputs)

    return checkpointed(run, inputs[0].device, *inputs)


class _MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, pool: Any) -> Tensor:
        function: Any = F.max_pool3d if x.ndim == 5 else F.max_pool2d
        geometry = (pool.kernel_size, pool.stride, pool.padding, pool.dilation, pool.ceil_mode)
        pooled, chosen = function(x, *geometry, return_indices=True)
        ctx.grid = x.shape[2:]
        ctx.save_for_backward(chosen.to(torch.int16 if ctx.grid.numel() <= 2**15 else torch.int32))
        return pooled

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        chosen, grad = (x.flatten(2).mT for x in (*ctx.saved_tensors, grad))
        spread = grad.new_zeros(len(grad), ctx.grid.numel(), grad.shape[2])
        return spread.scatter_add_(1, chosen.long(), grad).mT.unflatten(2, ctx.grid), None


def max_pool(x: Tensor, pool: nn.MaxPool2d | nn.MaxPool3d) -> Tensor:
    """`pool(x)`, keeping neither `x: [B, C, (T,) H, W]` nor 64-bit indices."""
    return _MaxPool.apply(x, pool) if _runs_eager_backward(x) else pool(x)
