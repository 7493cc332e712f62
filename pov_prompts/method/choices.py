"""Views' names and ids, and the ways in which a call can choose them. `B` is clips."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.method.precision import FullPrecision

ViewChoice = str | int | Sequence[str | int | None] | Tensor | None
"""One view for a batch, or one for each clip. None is the joint prompt."""

MAX_VIEWS = 4096


class Passes(NamedTuple):
    """Several views for each clip. Clips are on the first axis, which `nn.DataParallel` splits.

    `ids: [B, R]` holds the views, and `taken: [B, R]` says which of them to run (by default all).
    The output has a row for each that runs, ordered by clip.
    """

    ids: Tensor
    taken: Tensor | None = None


def check_names(views: Sequence[str]) -> None:
    if not 1 <= len(views) <= MAX_VIEWS:
        raise InputError(f"There must be 1 to {MAX_VIEWS} views, not {len(views)}.")
    if not all(isinstance(view, str) and view for view in views):
        raise InputError(f"View names must be text that is not empty, but got {listed(views)}.")
    if repeated := [view for view, count in Counter(views).items() if count > 1]:
        raise InputError(f"There is already a view named {listed(repeated)}.")


class NamedViews(FullPrecision):
    """Turns a caller's choice among `views`, the names in the order of their ids, into tensors."""

    def __init__(self, views: Sequence[str]) -> None:
        super().__init__()
        check_names(views)
        self.views = list(views)

    @property
    def device(self) -> torch.device:
        raise NotImplementedError

    def _unknown(self, view: object) -> InputError:
        return InputError(
            f"Unknown view {view!r}. The views are {listed(self.views, 50)} (ids 0 to "
            f"{len(self.views) - 1}). Choose one, add the view, or pass None for the joint prompt."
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

    def ids(self, view: ViewChoice, batch_size: int) -> Tensor:
        """Check `view`, and give its ids: `[1]` for a whole batch, `[B]`, or `[passes, B]`."""
        device = self.device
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
                f"one for each clip, from {listed(self.views, 50)}. nn.DataParallel can share "
                "them out only as a tensor of ids."
            )
        return ids

    def rows(self, view: ViewChoice | Passes, batch_size: int) -> tuple[Tensor, Tensor | None]:
        """Each output row's view id and, if clips run under several views, its clip's index."""
        ids = self.ids(view.ids.T if isinstance(view, Passes) else view, batch_size)
        if ids.ndim == 1:
            return ids, None
        clips = torch.arange(batch_size, device=ids.device).expand_as(ids)
        if not isinstance(view, Passes):
            return ids.flatten(), clips.flatten()
        if view.taken is None:
            return ids.T.flatten(), clips.T.flatten()
        return ids.T[view.taken], clips.T[view.taken]

    def _check_ids(self, ids: Tensor) -> None:
        if ids.is_floating_point() or ids.dtype == torch.bool:
            raise InputError(f"A tensor of views must hold integer ids, not {ids.dtype}.")
        known = (ids >= 0) & (ids < len(self.views))
        if torch.compiler.is_compiling():
            torch._assert_async(known.all(), "Unknown view id.")
        elif not known.all():
            raise self._unknown(ids[~known][0].item())
