"""Running a host's layers with extra tokens in front."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from pov_prompts.kernels.cpu import fast_kernels
from pov_prompts.kernels.recompute import checkpointed
from pov_prompts.method.bottlenecks import Matrices, apply_bottleneck
from pov_prompts.method.motion import describe_motion


class Blocks(Protocol):
    """What `Layers` needs of a host."""

    checkpointed: bool

    @property
    def blocks(self) -> Sequence[Any]: ...
    @property
    def num_prefix_tokens(self) -> int: ...
    @property
    def takes_any_patches(self) -> bool: ...
    def run_block(
        self, index: int, tokens: Tensor, context: Any, num_prompts: int
    ) -> tuple[Tensor, Any]: ...


def _thinned(tokens: Tensor, num_prefix: int, share: float) -> Tensor:
    """The `num_prefix` tokens of each clip, and a random `1 - share` of the others."""
    patches = tokens[:, num_prefix:]
    count = max(1, round((1 - share) * patches.shape[1]))
    kept = torch.rand(patches.shape[:2], device=tokens.device).topk(count).indices
    return torch.cat([tokens[:, :num_prefix], patches.take_along_dim(kept[..., None], 1)], 1)


def _for_each_row(prompts: Tensor, tokens: Tensor) -> Tensor:
    """Repeat each clip's prompts for its rows of `tokens`: one row, or one for each frame."""
    rows = tokens.shape[0] // prompts.shape[0]
    return prompts[:, None].expand(-1, rows, -1, -1).flatten(0, 1)


@dataclass
class Layers:
    """Runs a host's layers for one forward pass, and holds that pass's inputs and results.

    Attributes:
        prompts: For each layer that gets new prompts, `[1, P, D]` or `[rows, P, D]`.
        bottlenecks: The rows' bottleneck adapters, in one batch for each rank.
        rows: For each row of the output, the index of its clip. A clip has several rows when it
            runs under several views, and they share the work before the first prompt.
        checkpointing: Whether to recompute each layer in the backward pass.
        token_dropout: The share of each clip's tokens to leave out, if the host allows that.
        tapped: The layers whose tokens are recorded for a view's head. Token dropout is off if
            there are any.
        taps: After the call, those layers' tokens, without prompts.
        motion: After the call, each row's motion descriptor, if anything has needed it.
        pooled: After the call, the pooled `taps`, if the host caches them.
        last: After the call, the last layer's tokens, without prompts.
    """

    prompts: Mapping[int, Tensor] = field(default_factory=dict)
    bottlenecks: Sequence[Matrices] = ()
    checkpointing: bool = False
    token_dropout: float = 0.0
    tapped: Collection[int] = ()
    taps: list[Tensor] = field(default_factory=list)
    rows: Tensor | None = None
    batch_size: int = 1
    last: Tensor | None = None
    motion: Tensor | None = None
    pooled: Tensor | None = None

    def motion_of(self, video: Tensor) -> Tensor:
        """The motion descriptor of each row, from the call's grey clips `[B, T, H, W]`."""
        if self.motion is None:
            motion = describe_motion(video)
            self.motion = motion if self.rows is None else motion[self.rows]
        return self.motion

    def __call__(
        self, host: Blocks, tokens: Tensor, context: Any, trace: list[Tensor] | None = None
    ) -> Tensor:
        """Give the last layer's tokens, and add every layer's to `trace`; all without prompts."""
        if self.token_dropout and host.takes_any_patches and not self.tapped:
            tokens = _thinned(tokens, host.num_prefix_tokens, self.token_dropout)
        # A clip's rows are identical up to the first prompt, so they are duplicated only there.
        # Bottleneck adapters and recorded tokens need separate rows from the start.
        apart = self.bottlenecks or self.tapped or trace is not None
        shared = 0 if apart else min(self.prompts, default=0)
        num_prompts, host.checkpointed = 0, self.checkpointing
        for index in range(len(host.blocks)):
            if index == shared and self.rows is not None:
                by_clip = tokens.unflatten(0, (self.batch_size, -1))
                tokens = by_clip.index_select(0, self.rows).flatten(0, 1)
            if index in self.prompts:
                new = _for_each_row(self.prompts[index].to(tokens.dtype), tokens)
                tokens, num_prompts = torch.cat([new, tokens[:, num_prompts:]], 1), new.shape[1]
            step = (host, index, tokens, context, num_prompts)
            if self.checkpointing and torch.is_grad_enabled():
                tokens, context = checkpointed(self._run_block, tokens.device, *step)
            else:
                tokens, context = self._run_block(*step)
            if trace is not None:
                trace.append(tokens[:, num_prompts:])
            if index in self.tapped:
                self.taps.append(tokens[:, num_prompts:])
        self.last = tokens[:, num_prompts:]
        return self.last

    def _run_block(
        self, host: Blocks, index: int, tokens: Tensor, context: Any, num_prompts: int
    ) -> Any:
        for matrices in self.bottlenecks:
            down, up = matrices[index]
            by_clip = tokens.reshape(down.shape[0], -1, tokens.shape[-1])
            tokens = apply_bottleneck(by_clip, down, up).view(tokens.shape)
        with fast_kernels(tokens):
            return host.run_block(index, tokens, context, num_prompts)
