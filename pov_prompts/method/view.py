"""A view: everything that was learned for one camera. Axes are as in `corrections.py`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.method.bottlenecks import Bottleneck
from pov_prompts.method.corrections import (
    PARTS,
    Alignment,
    Appearance,
    Part,
    Rejection,
    Statistics,
    ViewHead,
    add_rows,
)
from pov_prompts.method.idle import drop_zero_gradients

START_VALUES = 16


class View(nn.Module):
    """One camera's tokens and parts. Assign a part to set it, on the view's device, or None.

    Only the head and the rejection threshold depend on the classes.

    Attributes:
        tokens: For each layer that gets new prompts, by its index as text, `[P, D]`.
        start: A few of the tokens' initial values, to tell whether they were trained; or zeros.
    """

    bottleneck: Bottleneck | None
    statistics: Statistics | None
    appearance: Appearance | None
    alignment: Alignment | None
    head: ViewHead | None
    rejection: Rejection | None
    start: Tensor

    def __init__(self, tokens: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.register_buffer("start", torch.zeros(START_VALUES))
        self.register_module("tokens", nn.ParameterDict())
        self.tokens: nn.ParameterDict
        for layer, values in tokens.items():
            self.tokens[layer] = nn.Parameter(values.detach().clone())
        self.start = self._sample()
        for name in ("bottleneck", *PARTS):
            self.register_module(name, None)
        drop_zero_gradients(self)
        self.register_load_state_dict_post_hook(drop_zero_gradients)  # For `assign=True`.

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            drop_zero_gradients(value.to(self.start))
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        drop_zero_gradients(self)

    def _sample(self) -> Tensor:
        values = torch.cat([t.detach().flatten() for t in self.tokens.values()] or [self.start])
        return values[[n * len(values) // START_VALUES for n in range(START_VALUES)]]

    @property
    def tokens_moved(self) -> bool | None:
        """Whether the tokens differ from their start by more than rounding. None if unknown."""
        if not self.start.any():
            return None
        return not torch.allclose(self._sample(), self.start, rtol=1e-3, atol=1e-6)

    @property
    def parts(self) -> dict[str, Part]:
        """The closed-form parts that it has, by name."""
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    @property
    def corrects(self) -> bool:
        """Whether `correct` changes anything."""
        return self.alignment is not None or self.head is not None

    def correct(
        self,
        outputs: Tensor,
        features: Tensor | None,
        descriptors: Tensor | None,
        classify: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Apply the alignment and then the head. `classify` maps features to outputs `[B, K]`."""
        if self.alignment is not None:
            assert features is not None
            # A difference, so that it also fits outputs that have a row for each token.
            change = classify(self.alignment(features)) - classify(features)
            outputs = add_rows(outputs, change).to(outputs.dtype)
        if self.head is None:
            return outputs
        if descriptors is None:
            raise InputError("A view's head needs descriptors. Read with describe=True.")
        return self.head(outputs, descriptors)
