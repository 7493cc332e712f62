"""View prompts: a few learned tokens for each camera, at some of a model's layers.

Axes: `V` views, `P` tokens of a prompt, `D` width, `B` clips.
"""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from pov_prompts.errors import InputError, listed

View = str | int | Sequence[str | int | None] | Tensor | None
"""One view for a batch, or one for each clip. None is the joint prompt."""

MAX_VIEWS = 4096
MAX_TOKENS = 1024


class JointPrompt(nn.Module):
    """Combines the source views' prompts into one for a camera that has none of its own."""

    MODES = ("mean", "sum")

    def __init__(self, mode: str = "mean") -> None:
        super().__init__()
        if mode not in self.MODES:
            raise InputError(f"Unknown joint prompt {mode!r}. Choose from {listed(self.MODES)}.")
        self.mode = mode

    def forward(self, prompts: Tensor) -> Tensor:
        """`[V, P, D] -> [P, D]`"""
        return prompts.mean(0) if self.mode == "mean" else prompts.sum(0)

    def extra_repr(self) -> str:
        return self.mode


def _check_names(views: Sequence[str]) -> None:
    if not 1 <= len(views) <= MAX_VIEWS:
        raise InputError(f"There must be 1 to {MAX_VIEWS} views, not {len(views)}.")
    if not all(isinstance(view, str) and view for view in views):
        raise InputError(f"View names must be text that is not empty, but got {listed(views)}.")
    if repeated := [view for view, count in Counter(views).items() if count > 1]:
        raise InputError(f"There is already a view named {listed(repeated)}.")


class ViewPrompts(nn.Module):
    """Holds every view's prompts. The first axis of each of its parameters is the view.

    Adding or dropping a view makes new parameters, so create the optimiser afterwards.

    Attributes:
        views: The names, in the order of their ids.
        sources: The views that make up the joint prompt.
        widths: For each layer that gets new prompts, their width.
    """

    def __init__(
        self,
        views: Sequence[str],
        widths: Mapping[int, int],
        num_tokens: int = 2,
        joint: JointPrompt | str = "mean",
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        _check_names(views)
        if not 1 <= num_tokens <= MAX_TOKENS:
            raise InputError(f"num_tokens must be 1 to {MAX_TOKENS}, not {num_tokens}.")
        self.views = list(views)
        self.sources = list(views)
        self.widths = dict(widths)
        self.num_tokens = num_tokens
        self.joint = JointPrompt(joint) if isinstance(joint, str) else joint
        self.dropout = nn.Dropout(dropout)
        self.tokens = nn.ParameterDict()
        for layer, width in widths.items():
            # Views start close together: the mean of unrelated tokens would be like none of them.
            shared = 0.1 * torch.randn(num_tokens, width)
            self.tokens[str(layer)] = shared + 0.02 * torch.randn(len(views), num_tokens, width)

    def forward(self, view_ids: Tensor) -> dict[int, Tensor]:
        """Each layer's prompts, `[B, P, D]`, for `view_ids: [B]`. Id `V` is the joint prompt."""
        return {
            layer: self.dropout(self._with_joint(self.tokens[str(layer)]).index_select(0, view_ids))
            for layer in self.widths
        }

    def _with_joint(self, tokens: Tensor) -> Tensor:
        sources = tokens
        if self.sources != self.views:
            sources = torch.stack([tokens[self.views.index(view)] for view in self.sources])
        return torch.cat([tokens, self.joint(sources)[None]])

    def _unknown(self, view: object) -> InputError:
        return InputError(
            f"Unknown view {view!r}. The views are {listed(self.views, 50)} (ids 0 to "
            f"{len(self.views) - 1}). Choose one, add the view, or name none for the joint prompt."
        )

    def index(self, view: str | int | None) -> int:
        """The id of a view; that of None, the joint prompt, is the number of views."""
        if view is None:
            return len(self.views)
        if isinstance(view, str):
            if view in self.views:
                return self.views.index(view)
        elif view in range(len(self.views)) and not isinstance(view, bool):
            return int(view)
        raise self._unknown(view)

    def ids(self, view: View, batch_size: int) -> Tensor:
        """Check `view`, and give its ids: `[1]` for a whole batch, `[B]`, or `[passes, B]`."""
        device = self.tokens[str(min(self.widths))].device
        if isinstance(view, Tensor):
            self._check_ids(view)
            ids = view.to(device, torch.long)
        elif isinstance(view, str) or not hasattr(view, "__len__"):
            ids = torch.tensor(self.index(view), device=device)
        else:
            ids = torch.tensor([self.index(one) for one in view], device=device)  # type: ignore[union-attr]
        if ids.ndim == 0:
            return ids[None]
        if ids.ndim > 2 or ids.shape[-1] != batch_size:
            raise InputError(
                f"Got views of shape {tuple(ids.shape)} for {batch_size} clips. Give one view, or "
                f"one for each clip, from {listed(self.views, 50)}."
            )
        return ids

    def _check_ids(self, ids: Tensor) -> None:
        if ids.is_floating_point() or ids.dtype == torch.bool:
            raise InputError(f"A tensor of views must hold integer ids, not {ids.dtype}.")
        known = (ids >= 0) & (ids < len(self.views))
        if torch.compiler.is_compiling():
            torch._assert_async(known.all(), "Unknown view id.")
        elif not known.all():
            raise self._unknown(ids[~known][0].item())

    def owned_by(self, view: str) -> list[Tensor]:
        """One view's slice of each parameter, detached; writing to it changes the view."""
        return [parameter.detach()[self.index(view)] for parameter in self.parameters()]

    def add_view(self, name: str, like: str | None = None, *, source: bool = False) -> None:
        """Add a view that starts as a copy of `like`, or of the joint prompt.

        It stays out of the joint prompt unless `source` is set, so no other prediction changes.
        """
        _check_names([*self.views, name])
        self._keep([*range(len(self.views)), self.index(like)])
        self.views.append(name)
        self.sources += [name] * source

    def rename_view(self, old: str, new: str) -> None:
        old = self.views[self.index(old)]
        views = [new if view == old else view for view in self.views]
        _check_names(views)
        self.views = views
        self.sources = [new if view == old else view for view in self.sources]

    def drop_view(self, name: str) -> None:
        """Remove a view, from the joint prompt too. The ids of later views go down by one."""
        dropped = self.index(name)
        if self.sources == [self.views[dropped]]:
            raise InputError(f"{name!r} is the joint prompt's only source, so it has to stay.")
        self._keep([index for index in range(len(self.views)) if index != dropped])
        del self.views[dropped]
        self.sources = [view for view in self.sources if view in self.views]

    @torch.no_grad()
    def _keep(self, ids: list[int]) -> None:
        for layer, tokens in self.tokens.items():
            self.tokens[layer] = nn.Parameter(self._with_joint(tokens)[ids], tokens.requires_grad)

    def extra_repr(self) -> str:
        return f"views={self.views}, num_tokens={self.num_tokens}"
