"""Encoding each frame once, however many overlapping clips show it."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import torch
from torch import Tensor

from pov_prompts.hosts.framewise import Framewise
from pov_prompts.hosts.layers import Layers
from pov_prompts.model.prompted import PromptedModel, Reading, _descriptors

Digests = Sequence[Sequence[bytes]]
"""For each clip, a hash of each of its frames."""


def digests_of(pixels: Tensor) -> Digests:
    """The hashes of uint8 `[B, T, C, H, W]` clips on the CPU."""
    clips = pixels.contiguous().numpy()
    return [[hashlib.sha256(frame.data).digest() for frame in clip] for clip in clips]


class TokenCache:
    """Keeps the tokens of the `capacity` frames that were used last. It serves one thread.

    Only a frame-by-frame model encodes a frame the same way in every clip. Others run whole.
    """

    def __init__(self, model: PromptedModel, capacity: int) -> None:
        self.model, self.capacity = model, capacity
        self._tokens: OrderedDict[tuple[str | None, bytes], Tensor] = OrderedDict()

    def read_raw(
        self, clips: Tensor, views: Sequence[str | None], digests: Digests, *, describe: bool
    ) -> Reading:
        """`model.read_raw(clips, views)`, for the clips whose pixels have these `digests`."""
        model, host, known = self.model, self.model.host, self._tokens
        if not isinstance(host, Framewise):
            return model.read_raw(clips, views, describe=describe)
        host.check(clips)
        keys = [(view, one) for view, clip in zip(views, digests, strict=True) for one in clip]
        if new := {key: divmod(n, host.steps) for n, key in enumerate(keys) if key not in known}:
            frames = torch.stack([clips[clip, :, step, None] for clip, step in new.values()])
            layers, _ = model._layers(host, [view for view, _ in new], frames)
            layers.tapped = host.tapped_layers
            layers(host, *host.embed(frames))
            for key, *taps in zip(new, *layers.taps, strict=True):
                known[key] = torch.stack(taps)  # A copy, so that the batch's memory is freed.
        taps = list(torch.stack([known[key] for key in keys], 1))
        for key in keys:
            known.move_to_end(key)
        while len(known) > self.capacity:
            known.popitem(last=False)
        layers = Layers(tapped=host.tapped_layers, taps=taps)
        features = host.features_of_taps(layers, clips).float()
        return Reading(features, host.classify(features), _descriptors(host, layers, clips))
