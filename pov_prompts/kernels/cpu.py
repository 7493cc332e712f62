"""Running layers faster on the CPU, above all on x86.

- PyTorch sends float32 linear layers to MKL, which leaves AVX-512 unused on AMD processors; oneDNN
  takes half the time there, but is the slower of the two with only AVX2. In bfloat16, calling
  oneDNN directly saves a pass over the output.
- Without AMX, fused attention in bfloat16 takes three times as long as two matrix products.

Only the functions are redirected. The host's modules are still called, with their hooks and LoRA.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pov_prompts.kernels import machine
from pov_prompts.kernels.int8 import in_int8

_X86 = torch.backends.mkl.is_available()
# With more attention scores than this, the slower fused kernel is used to save memory.
_MOST_SCORES = 2**26
# The most values in one piece of a batch. A block's activations are up to six times its input, and
# must total under about 64 MB for malloc to reuse their memory.
_MOST_VALUES = 650_000
_FEWEST_PRODUCTS = 2**22  # Below this, oneDNN's fixed cost outweighs the gain.


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


@cache
def _onednn_works() -> bool:
    """The operator is private, so a release of PyTorch may drop it or change its arguments."""
    x = torch.ones(2, 2, dtype=torch.float32, device="cpu")
    try:
        return _linear(x, x, x[0]).tolist() == [[3, 3], [3, 3]]
    except AttributeError, RuntimeError, TypeError:
        return False


def _onednn_types() -> list[torch.dtype]:
    """The dtypes in which oneDNN beats the stock linear layer here. SSE4a identifies AMD."""
    needs = {torch.float32: {"avx512", "sse4a"}, torch.bfloat16: {"avx512_bf16"}}
    return [dtype for dtype, features in needs.items() if features <= machine.FEATURES]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return _linear(x, weight, bias).detach()  # A view could not be changed in place later.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.reshape(-1, grad.shape[-1])
        linear: Any = _Linear.apply if grad.dtype == torch.float32 else F.linear
        return (
            linear(rows, weight.T, None).view(*grad.shape[:-1], -1) if for_x else None,
            linear(rows.T, x.reshape(len(rows), -1).T, None) if for_weight else None,
            rows.sum(0) if for_bias else None,
        )


def cpu_pieces(tokens: Tensor) -> Sequence[Tensor]:
    """Split a large batch into pieces whose memory malloc can reuse.

    malloc returns larger blocks to the system, and the page faults on getting them back are slow.
    """
    if (
        torch.compiler.is_compiling()
        or not machine.tuned_for(tokens)
        or tokens.numel() <= _MOST_VALUES
    ):
        return [tokens]
    return tokens.split(max(1, _MOST_VALUES // tokens[0].numel()))


def prefers_plain_attention(q: Tensor, k: Tensor) -> bool:
    slow = q.dtype == k.dtype == torch.bfloat16 and _X86 and "amx_bf16" not in machine.FEATURES
    slow = slow and machine.tuned_for(q)
    return slow and q.numel() // q.shape[-1] * k.shape[-2] <= _MOST_SCORES


def plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unscaled attention over `[B, heads, N, d]`."""
    return (q @ k.mT).softmax(-1) @ v


def _onednn_dtype(x: Tensor, weight: Tensor) -> torch.dtype | None:
    """The type that this linear layer computes in, if oneDNN should take it."""
    floats = (torch.float32, torch.bfloat16)
    if not all(type(t) in (Tensor, nn.Parameter) and t.dtype in floats for t in (x, weight)):
        return None
    if in_int8() or not torch.backends.mkldnn.enabled or x.numel() * len(weight) < _FEWEST_PRODUCTS:
        return None
    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
    elif (dtype := x.dtype) != weight.dtype:
        return None
    return dtype if dtype in _onednn_types() and _onednn_works() else None


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and not kwargs and (dtype := _onednn_dtype(*args[:2])):
            x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
            return _Linear.apply(*(t if t is None else t.to(dtype) for t in (x, weight, bias)))
        if func is F.scaled_dot_product_attention and len(args) == 3:
            q, k, v = args
            extras = (value for name, value in kwargs.items() if name != "scale")
            if prefers_plain_attention(q, k) and not any(
                isinstance(x, Tensor) or x for x in extras
            ):
                return plain_attention(q, k * (kwargs.get("scale") or q.shape[-1] ** -0.5), v)
        return func(*args, **kwargs)


def fast_kernels(tokens: Tensor) -> AbstractContextManager[Any]:
    """A context for running layers on `tokens`. It does nothing where it would not gain."""
    if not machine.tuned_for(tokens) or machine.is_traced():
        return nullcontext()
    half = tokens.dtype == torch.bfloat16 or torch.is_autocast_enabled("cpu")
    return _Redirect() if half or _onednn_types() else nullcontext()
