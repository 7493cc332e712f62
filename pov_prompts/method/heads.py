"""Heads that a view may own: `gain * outputs + weight @ descriptor + bias`.

A head corrects the model's outputs for one camera. It is solved in closed form, and never trains.
"""

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError

MAX_INPUTS = 7_200
"""With 100 classes, a head of this many inputs and a bottleneck adapter fit in 4 MB."""


class ViewHead(nn.Module):
    """`weight: [K, F]` and `bias: [K]` for `K` outputs and descriptors of `F` values.

    Attributes:
        support: The labelled or taught clips behind it, times the share of classes that they cover.
    """

    PARTS = ("weight", "bias", "gain", "support")

    weight: Tensor
    bias: Tensor
    gain: Tensor
    support: Tensor

    def __init__(
        self, weight: Tensor, bias: Tensor, gain: Tensor, support: Tensor | float = 0.0
    ) -> None:
        super().__init__()
        support = torch.as_tensor(support)
        if weight.ndim != 2 or bias.shape != weight.shape[:1] or gain.ndim or support.ndim:
            raise InputError("A view's head needs a matrix, a bias for each row, and one gain.")
        for name, tensor in zip(self.PARTS, (weight, bias, gain, support), strict=True):
            self.register_buffer(name, tensor.float().contiguous().clone())

    def forward(self, outputs: Tensor, descriptors: Tensor) -> Tensor:
        """Correct `outputs` that hold `K` values for each clip, or for each of its tokens."""
        count, inputs = self.weight.shape
        whole = outputs.shape[1:].numel() == count
        if descriptors.shape[1] != inputs or not (whole or outputs.shape[-1] == count):
            raise InputError(
                f"This view's head maps {inputs} features to {count} outputs, but the model gives "
                f"{descriptors.shape[1]} and {tuple(outputs.shape[1:])}."
            )
        with torch.autocast(outputs.device.type, enabled=False):
            correction = descriptors @ self.weight.float().T + self.bias
        shape = outputs.shape[1:] if whole else (*[1] * (outputs.ndim - 2), count)
        return (self.gain * outputs + correction.view(-1, *shape)).to(outputs.dtype)
