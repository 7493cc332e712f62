"""Depthwise convolution with a fast backward pass on the CPU.

PyTorch's CPU gradient for it costs 10 to 600 times the forward pass. Both gradients can be written
with operations that have fast kernels.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight

from pov_prompts.kernels import machine

Sizes = Sequence[int]


def _convolve(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> Tensor:
    convolve = F.conv3d if x.ndim == 5 else F.conv2d
    return convolve(x, weight, None, tuple(stride), tuple(padding), 1, weight.shape[0])


def _input_gradient(
    grad: Tensor, weight: Tensor, size: Sizes, stride: Sizes, padding: Sizes
) -> Tensor:
    """Spread the gradient to where an unstrided output would be; convolve with a flipped kernel."""
    kernel = weight.shape[2:]
    if max(stride) > 1:
        unstrided = [n + 2 * p - k + 1 for n, p, k in zip(size, padding, kernel, strict=True)]
        spread = grad.new_zeros(grad.shape[0], *unstrided, grad.shape[1]).movedim(-1, 1)
        every: Any = (..., *(slice(None, None, s) for s in stride))
        spread[every] = grad
        grad = spread
    flipped = weight.flip(list(range(2, weight.ndim)))
    rest = [k - 1 - p for k, p in zip(kernel, padding, strict=True)]
    return _convolve(grad, flipped, [1] * len(stride), rest)


def _weight_gradient(
    grad: Tensor, x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes
) -> Tensor:
    shape = (x.shape[1], 1, *kernel)
    if max(stride) > 2:  # Few outputs, so one product for each kernel position is cheapest.
        x = F.pad(x, [p for p in reversed(padding) for _ in "ab"])
        axes = [0, *range(2, x.ndim)]
        sums = []
        for corner in product(*map(range, kernel)):
            steps = zip(corner, stride, grad.shape[2:], strict=True)
            window: Any = (..., *(slice(c, c + s * (n - 1) + 1, s) for c, s, n in steps))
            sums.append((x[window] * grad).sum(axes))
        return torch.stack(sums, 1).view(shape)
    if x.ndim == 4:
        return conv2d_weight(x, shape, grad, stride, padding, groups=shape[0])
    # Only the 2-D kernel is fast, so frames go into the batch, once for each offset in time.
    frames = F.pad(x.movedim(1, -1), [0] * 6 + [padding[0]] * 2)
    flat = grad.movedim(1, -1).flatten(0, 1).movedim(-1, 1)
    planes = []
    for offset in range(kernel[0]):
        shifted = frames[:, offset :: stride[0]][:, : grad.shape[2]].flatten(0, 1).movedim(-1, 1)
        planes.append(_weight_gradient(flat, shifted, kernel[1:], stride[1:], padding[1:]))
    return torch.stack(planes, 2)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.geometry = (x.shape[2:], stride, padding)
        return _convolve(x, weight, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        size, stride, padding = ctx.geometry
        grad = grad.movedim(1, -1).contiguous().movedim(-1, 1)
        for_x = for_weight = None
        if ctx.needs_input_grad[0]:
            for_x = _input_gradient(grad, weight, size, stride, padding)
        if ctx.needs_input_grad[1]:
            for_weight = _weight_gradient(grad, x, weight.shape[2:], stride, padding)
        return for_x, for_weight, None, None


def depthwise_conv(x: Tensor, weight: Tensor, stride: Sizes, padding: Sizes) -> Tensor:
    """Convolve `x: [B, C, (T,) H, W]`, best given channels last, with `weight: [C, 1, ...]`."""
    # torch.compile can trace this custom backward pass and gains from it. Other tracers cannot.
    compiling = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    if not torch.is_grad_enabled() or (machine.is_traced() and not compiling):
        return _convolve(x, weight, stride, padding)
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    return _Depthwise.apply(x.to(dtype), weight.to(dtype), stride, padding)
