"""Keeping what is learned in full precision beside a half-precision host."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


class FullPrecision(nn.Module):
    """Follows `.to()`, but never into half precision, where small optimiser steps round to zero."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            narrowed = result.dtype != tensor.dtype and result.element_size() < 4
            return tensor.to(result.device) if narrowed else result

        return super()._apply(convert, recurse)
