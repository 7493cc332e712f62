"""Float32 linear layers on the CPU, through oneDNN.

PyTorch sends them to MKL, which leaves AVX-512 unused on AMD processors and so takes twice as long.
Only `F.linear` is redirected. The host's modules are still called, with their hooks and LoRA.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_AVAILABLE = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
_FEWEST_PRODUCTS = 2**22  # Below this, oneDNN's fixed cost outweighs the gain.


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        return (
            _Linear.apply(grad, weight.T, None) if for_x else None,
            _Linear.apply(rows.T, x.reshape(len(rows), -1).T, None) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and not kwargs:
            x, weight, bias = (*args, None)[:3]
            plain = all(
                type(t) in (Tensor, nn.Parameter) and t.dtype == torch.float32 for t in (x, weight)
            )
            if plain and x.numel() * len(weight) >= _FEWEST_PRODUCTS:
                return _Linear.apply(x, weight, bias)
        return func(*args, **(kwargs or {}))


def fast_linear(tokens: Tensor) -> AbstractContextManager[Any]:
    """A context for running layers on `tokens`. It does nothing where it would not help."""
    if torch.compiler.is_compiling() or not (_AVAILABLE and tokens.is_cpu):
        return nullcontext()
    traced = torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
    float32 = tokens.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return _Redirect() if float32 and torch.backends.mkldnn.enabled and not traced else nullcontext()
