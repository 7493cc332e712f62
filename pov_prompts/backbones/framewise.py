"""Making a video model of an image model by running it on each frame separately."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.family import MAX_CLIP_TOKENS, Built, check_tokens, tubelet_grid
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.hosts import Host, host_of
from pov_prompts.hosts.base import replace_module
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.hosts.layers import Layers
from pov_prompts.method.pooling import COSINES

DEFAULT_FRAMES = 8
DEFAULT_PATCHES = 8
"""Patches along each side of a frame, unless a size is given."""

_AFTER_THE_LAYERS = re.compile(
    r"(vision_model\.)?(norm|fc_norm|layernorm|post_layernorm|attn_pool|pooler|head)"
)


def shaped(patch: int, aspect: float) -> tuple[int, int]:
    """A frame size of about the default number of patches, `aspect` times as high as it is wide."""
    root = min(max(aspect**0.5, 0.5), 2)
    return patch * round(DEFAULT_PATCHES * root), patch * round(DEFAULT_PATCHES / root)


def _cut_after(image_model: Any, last: int) -> None:
    """Remove all that follows layer `last`, since DDP fails on trainable weights that never run."""
    blocks: Any = host_of(image_model).blocks
    del blocks[last + 1 :]
    for path, module in list(image_model.named_modules()):
        if _AFTER_THE_LAYERS.fullmatch(path):
            replace_module(image_model, path, nn.Identity())
        if hasattr(module, "mask_token"):
            module.mask_token = None


class FramewiseVideo(nn.Module):
    """Takes `[B, C, T, H, W]`, and gives logits, or pooled features if it has no `head`."""

    def __init__(self, image_model: nn.Module) -> None:
        super().__init__()
        whole = host_of(image_model)
        self.tapped_layers = whole.tapped_layers
        self.stage_starts = [i for i in whole.stage_starts() if i <= self.tapped_layers[-1]]
        _cut_after(image_model, self.tapped_layers[-1])
        self.image_model = image_model
        self.head: nn.Module = nn.Identity()
        self.clip_shape = (1, 1, 1)

    @property
    def image_host(self) -> Host:
        return host_of(self.image_model)

    def forward(self, clips: Tensor) -> Tensor:
        return Framewise(self).call(Layers(), clips)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        own = {name.removeprefix(prefix): t for name, t in state.items() if name.startswith(prefix)}
        if len(own.get("head.weight", ())) == getattr(self.head, "out_features", None):
            Framewise(self).make_room(own)
        super()._load_from_state_dict(state, prefix, *others)


def framewise(
    image_model: Any,
    architecture: str,
    statistics: tuple[Any, Any],
    patch: int,
    resize_image_model: Callable[[Any, tuple[int, int]], None] | None,
    options: dict[str, Any] | None = None,
) -> Built:
    """Wrap a supported image model so that it runs on each frame, followed by a temporal head.

    Args:
        patch: The side of a patch. Frames must be a whole number of them.
        resize_image_model: Refits it, in place, to a height and width; None if it takes any.
    """

    def resize(video: FramewiseVideo, shape: tuple[int, int, int]) -> None:
        if shape[0] < COSINES:
            raise InputError(f"The temporal head needs {COSINES} frames or more, not {shape[0]}.")
        check_tokens(tubelet_grid(shape, (1, patch, patch)), 16 * MAX_CLIP_TOKENS)
        if resize_image_model is not None:
            resize_image_model(video.image_model, shape[1:])
        video.clip_shape = shape

    size = (DEFAULT_PATCHES * patch,) * 2
    preprocessing = Preprocessing(DEFAULT_FRAMES, size, *statistics)
    options = (options or {}) | {"framewise": True}
    return Built(FramewiseVideo(image_model), architecture, preprocessing, resize, None, options)
