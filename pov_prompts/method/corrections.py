"""The parts of a view that are computed in closed form, and never train by gradient.

To add a tensor to a part, name it in `SHAPES`. To add a part, subclass `Part` and list it in
`PARTS`. Saving, loading, validation and merging follow from those two tables.
Axes: `B` clips, `D` features, `F` values of a descriptor, `A` values of its appearance,
`K` outputs.
"""

from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.method import motion

MAX_INPUTS = 7_200
"""The largest `F`, not counting optical flow. With 100 classes, such a head takes 3 MB."""


class Part(nn.Module):
    """Float32 buffers, given by name or in the order of `SHAPES`.

    Attributes:
        SHAPES: For each tensor, a letter for each of its axes.
        DEFAULTS: Values that may be left out, by a caller or by an older file.
        sizes: The length of each axis, by its letter.
    """

    SHAPES: ClassVar[Mapping[str, str]]
    DEFAULTS: ClassVar[Mapping[str, Tensor | float]] = {}

    def __init__(self, /, *ordered: Tensor | float, **named: Tensor | float) -> None:
        super().__init__()
        given = {**self.DEFAULTS, **dict(zip(self.SHAPES, ordered, strict=False)), **named}
        if given.keys() != self.SHAPES.keys() or len(ordered) > len(self.SHAPES):
            raise InputError(f"It needs {listed(self.SHAPES)}, but has {listed(given)}.")
        self.sizes: dict[str, int] = {}
        for name, axes in self.SHAPES.items():
            tensor = torch.as_tensor(given[name]).detach()
            self.sizes = dict(zip(axes, tensor.shape, strict=False)) | self.sizes
            if (wanted := [self.sizes.get(axis, axis) for axis in axes]) != list(tensor.shape):
                raise InputError(f"Its {name} has shape {list(tensor.shape)}, not {wanted}.")
            self.register_buffer(name, tensor.float().contiguous().clone())

    def check(self, **sizes: int) -> None:
        """Raise unless this part fits a model whose axes have these sizes."""
        for axis, size in sizes.items():
            if self.sizes.get(axis, size) != size:
                what = {"D": "features", "K": "outputs"}.get(axis, "descriptor values")
                raise InputError(
                    f"This view's {type(self).__name__} is for {self.sizes[axis]} {what}, but the "
                    f"model gives {size}."
                )


class Statistics(Part):
    """The mean and standard deviation of a camera's features. They change no output."""

    SHAPES: ClassVar = {"mean": "D", "deviation": "D"}
    mean: Tensor
    deviation: Tensor


class Appearance(Part):
    """A Gaussian over what a camera's pictures look like, to recognise the camera by.

    Attributes:
        components: `[C, A]`, the main principal components, each times its standard deviation.
        limit: The `reconstruction_error` that nearly all of the camera's own clips stay under.
    """

    SHAPES: ClassVar = {"mean": "A", "deviation": "A", "components": "CA", "limit": ""}
    mean: Tensor
    deviation: Tensor
    components: Tensor
    limit: Tensor

    def reconstruction_error(self, looks: Tensor) -> Tensor:
        """`[B]`: the mean squared z-score that the principal components leave unexplained."""
        scores = (looks - self.mean) / self.deviation
        basis = torch.linalg.qr((self.components / self.deviation).T.cpu()).Q.to(scores.device)
        return (scores - scores @ basis @ basis.T).square().mean(1)

    def deviation_along(self, direction: Tensor) -> Tensor:
        """The standard deviation of `looks @ direction`."""
        rest = (self.deviation.square() - self.components.square().sum(0)).clamp_min(0)
        return ((self.components @ direction).square().sum() + direction.square() @ rest).sqrt()


class Rejection(Part):
    """A clip whose `familiarity` is below the threshold is answered with "none of these"."""

    SHAPES: ClassVar = {"threshold": ""}
    threshold: Tensor


class Alignment(Part):
    """The classifier reads `features * scale + shift`."""

    SHAPES: ClassVar = {"scale": "D", "shift": "D"}
    scale: Tensor
    shift: Tensor

    def forward(self, features: Tensor) -> Tensor:
        self.check(D=features.shape[1])
        return features * self.scale.float() + self.shift.float()


class ViewHead(Part):
    """The outputs become `gain * outputs + weight @ descriptor + bias`.

    Attributes:
        missing: The bias for a class that is added later, of which the head knows nothing.
        seen: `[M, S]`, a random projection of the descriptor of each clip that it was fitted to.
        guesses: `[M]`, each one's cross-validated prediction. The head has memorised those clips,
            so adapting again scores it by these.
    """

    SHAPES: ClassVar = {
        **{"weight": "KF", "bias": "K", "gain": "", "missing": ""},
        **{"seen": "MS", "guesses": "M"},
    }
    DEFAULTS: ClassVar = {
        "missing": 0.0,
        "seen": torch.zeros(1, 12, device="cpu"),
        "guesses": torch.zeros(1, device="cpu"),
    }
    weight: Tensor
    bias: Tensor
    gain: Tensor
    missing: Tensor
    seen: Tensor
    guesses: Tensor

    def check(self, **sizes: int) -> None:
        """Heads of adapter format 3 do not read the motion at the end of the descriptor."""
        if sizes.get("F") == self.sizes["F"] + motion.SIZE:
            del sizes["F"]
        super().check(**sizes)

    def forward(self, outputs: Tensor, descriptors: Tensor) -> Tensor:
        self.check(F=descriptors.shape[1])
        descriptors = descriptors[:, : self.sizes["F"]]
        with torch.autocast(outputs.device.type, enabled=False):
            correction = descriptors @ self.weight.float().T + self.bias
        return add_rows(self.gain * outputs, correction).to(outputs.dtype)


PARTS: Mapping[str, type[Part]] = {
    "statistics": Statistics,
    "appearance": Appearance,
    "alignment": Alignment,
    "head": ViewHead,
    "rejection": Rejection,
}
"""By the name of the view's attribute that holds each."""


def add_rows(outputs: Tensor, rows: Tensor) -> Tensor:
    """Add `rows: [B, K]` to `outputs` of `K` values for each clip, or for each of its tokens."""
    count = rows.shape[1]
    if outputs.shape[1:].numel() == count:
        return outputs + rows.view(-1, *outputs.shape[1:])
    if outputs.shape[-1] != count:
        raise InputError(
            f"This view corrects {count} outputs, but the model gives {tuple(outputs.shape[1:])}."
        )
    return outputs + rows.view(-1, *[1] * (outputs.ndim - 2), count)
