"""View prompts: a few learned tokens for each camera, at some of a model's layers.

Axes: `V` views, `P` tokens of a prompt, `D` width, `B` clips.
"""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.method import stored_views
from pov_prompts.method.bottlenecks import Bottlenecks
from pov_prompts.method.heads import ViewHead
from pov_prompts.method.views import NamedViews, check_names

MAX_TOKENS = 1024
MAX_RANK = 1024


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


class ViewPrompts(NamedViews):
    """Holds what each view owns: its prompts, and perhaps a bottleneck adapter and a head.

    Adding or dropping a view makes new parameters, so create the optimiser afterwards.

    Attributes:
        sources: The views that make up the joint prompt.
        widths: For each layer that gets new prompts, their width.
        tokens: For each of those layers, `[V, P, D]`.
        placeholder: With no tokens, a zero that marks the device and is stored in their place.
        updates: The bottleneck adapters, if any view has one.
        starter: If any, a frozen bottleneck that no view applies: a warm start for new ones.
        heads: The heads of the views in `head_views`, in that order.
    """

    def __init__(
        self,
        views: Sequence[str],
        widths: Mapping[int, int],
        num_tokens: int = 2,
        joint: JointPrompt | str = "mean",
        dropout: float = 0.0,
    ) -> None:
        super().__init__(views)
        if not 0 <= num_tokens <= MAX_TOKENS:
            raise InputError(f"num_tokens must be 0 to {MAX_TOKENS}, not {num_tokens}.")
        if not 0 <= dropout < 1:
            raise InputError(f"dropout must be from 0 to below 1, not {dropout}.")
        self.sources = list(views)
        self.widths = dict(widths) if num_tokens else {}
        self.num_tokens = num_tokens
        self.joint = JointPrompt(joint) if isinstance(joint, str) else joint
        self.dropout = nn.Dropout(dropout)
        self.updates: Bottlenecks | None = None
        self.starter: Bottlenecks | None = None
        self.heads = nn.ModuleList()
        self.head_views: list[str] = []
        self.tokens = nn.ParameterDict()
        self.placeholder: Tensor
        self.register_buffer("placeholder", None if self.widths else torch.zeros(()))
        for layer, width in self.widths.items():
            # Views start close together: the mean of unrelated tokens would be like none of them.
            shared = 0.1 * torch.randn(num_tokens, width)
            self.tokens[str(layer)] = shared + 0.02 * torch.randn(len(views), num_tokens, width)

    def forward(
        self, view_ids: Tensor, clips: Tensor | None = None
    ) -> tuple[dict[int, Tensor], list[tuple[Tensor, Tensor]]]:
        """Each layer's prompts `[B, P, D]` and bottleneck, for `view_ids: [B]`. Id `V` is joint.

        Rows with the same index in `clips: [B]` share their dropout, so only their views differ.
        """
        prompts = {}
        for layer in self.widths:
            tokens = self._with_joint(self.tokens[str(layer)]).index_select(0, view_ids)
            if clips is None or not self.dropout.p:
                prompts[layer] = self.dropout(tokens)
            else:
                prompts[layer] = tokens * self.dropout(torch.ones_like(tokens))[clips]
        if self.updates is None:
            return prompts, []
        owners = self.updates.owners
        slots = [owners.index(v) if v in owners else len(owners) for v in (*self.views, "")]
        chosen = view_ids.new_tensor(slots).index_select(0, view_ids)
        # Looking at the slots would stall a GPU or a compiler, and DDP wants every table used.
        may_skip = chosen.is_cpu and not (torch.is_grad_enabled() or torch.compiler.is_compiling())
        return prompts, [] if may_skip and (chosen == len(owners)).all() else self.updates(chosen)

    @property
    def owners(self) -> list[str]:
        """The views that have a bottleneck adapter."""
        return [] if self.updates is None else self.updates.owners

    @property
    def _any_tensor(self) -> Tensor:
        return self.tokens[str(min(self.widths))] if self.widths else self.placeholder

    def tables(self) -> list[nn.Parameter]:
        """The parameters in which each row belongs to one view."""
        return [*self.tokens.values(), *(self.updates.parameters() if self.updates else ())]

    def head_of(self, view: str) -> ViewHead | None:
        head = self.heads[self.head_views.index(view)] if view in self.head_views else None
        return cast("ViewHead | None", head)

    def set_head(self, view: str, head: ViewHead | None) -> None:
        """Give a view this head in place of any that it has."""
        view = self.views[self.index(view)]
        if view in self.head_views:
            del self.heads[self.head_views.index(view)]
            self.head_views.remove(view)
        if head is not None:
            self.heads.append(head.to(self._any_tensor.device))
            self.head_views.append(view)

    def needs_heads(self, view_ids: Tensor) -> bool:
        """False only if none of these views has a head, and that is cheap to tell."""
        if not self.head_views or not view_ids.is_cpu or torch.compiler.is_compiling():
            return bool(self.head_views)
        return any(self.index(view) in view_ids for view in self.head_views)

    def apply_heads(self, outputs: Tensor, descriptors: Tensor, view_ids: Tensor) -> Tensor:
        """Correct the rows of views that own a head. `view_ids` is `[1]` or `[B]`."""
        view_ids, corrected = view_ids.view(-1, *[1] * (outputs.ndim - 1)), outputs
        for view, head in zip(self.head_views, self.heads, strict=True):
            own = view_ids == self.index(view)
            corrected = torch.where(own, head(outputs, descriptors), corrected)
        return corrected

    def _with_joint(self, tokens: Tensor) -> Tensor:
        sources = tokens
        if self.sources != self.views:
            sources = torch.stack([tokens[self.views.index(view)] for view in self.sources])
        return torch.cat([tokens, self.joint(sources)[None]])

    def owned_by(self, view: str) -> list[Tensor]:
        """One view's slice of each parameter, detached; writing to it changes the view."""
        owned = [tokens.detach()[self.index(view)] for tokens in self.tokens.values()]
        if self.updates is not None and view in self.owners:
            owned += [p.detach()[self.owners.index(view)] for p in self.updates.parameters()]
        if (head := self.head_of(view)) is not None:
            owned += head.buffers()
        return owned

    def add_view(self, name: str, *, source: bool = False) -> None:
        check_names([*self.views, name])
        self._keep(list(range(len(self.views) + 1)))
        self.views.append(name)
        self.sources += [name] * source

    def add_bottleneck(self, view: str, widths: Sequence[int], rank: int) -> None:
        """Give a view a bottleneck adapter at each layer, whose inputs have `widths`."""
        view = self.views[self.index(view)]
        if not widths:
            raise InputError("A bottleneck adapter needs a known host. This model runs whole.")
        if not 1 <= rank <= MAX_RANK or view in self.owners:
            raise InputError(f"A view can have one bottleneck adapter, of rank 1 to {MAX_RANK}.")
        if self.updates is None:
            self.updates = Bottlenecks(widths, rank).to(self._any_tensor)
        if rank != self.updates.rank:
            raise InputError(f"This model's bottlenecks have rank {self.updates.rank}, not {rank}.")
        self.updates.add(view)

    def keep_as_warm_start(self, view: str) -> None:
        """Drop the only view that owns a bottleneck adapter, and keep that as the warm start."""
        assert self.updates is not None and self.owners == [view]
        self.starter, self.updates = self.updates.requires_grad_(False), None
        self.drop_view(view)

    @torch.no_grad()
    def start_warm(self, view: str, strength: float) -> bool:
        """Make a view's bottleneck `strength` times the warm start, if there is one of its rank."""
        if not (self.starter and self.updates and view in self.owners):
            return False
        if self.starter.rank != self.updates.rank:
            return False
        slot = self.owners.index(view)
        for own, given in zip(self.updates.down, self.starter.down, strict=True):
            own[slot] = given[0]
        for own, given in zip(self.updates.up, self.starter.up, strict=True):
            own[slot] = strength * given[0]
        return True

    def rename_view(self, old: str, new: str) -> None:
        old = self.views[self.index(old)]
        check_names([new if view == old else view for view in self.views])
        for names in (self.views, self.sources, self.owners, self.head_views):
            names[:] = [new if view == old else view for view in names]

    def drop_view(self, name: str) -> None:
        dropped = self.index(name)
        if self.sources == [self.views[dropped]]:
            raise InputError(f"{name!r} is the joint prompt's only source, so it has to stay.")
        self.set_head(name, None)
        self._keep([index for index in range(len(self.views)) if index != dropped])
        name = self.views.pop(dropped)
        if self.updates is not None and name in self.owners:
            self.updates.drop(name)
            self.updates = self.updates if self.owners else None
        self.sources = [view for view in self.sources if view in self.views]

    @torch.no_grad()
    def _keep(self, ids: list[int]) -> None:
        for layer, tokens in self.tokens.items():
            self.tokens[layer] = nn.Parameter(self._with_joint(tokens)[ids], tokens.requires_grad)

    def get_extra_state(self) -> Tensor:
        names = ("views", "sources", "owners", "head_views")
        joint = {"joint": getattr(self.joint, "mode", None)}
        return stored_views.encode({name: getattr(self, name) for name in names} | joint)

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has used it."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Load views by name, with their heads. A `state_dict` with no names loads row by row."""
        if prefix + stored_views.KEY in state:
            self._follow(stored_views.decode(state[prefix + stored_views.KEY]), state, prefix)
        state[prefix + stored_views.KEY] = None
        super()._load_from_state_dict(state, prefix, *others)

    def _follow(self, stored: dict[str, Any], state: dict[str, Any], prefix: str) -> None:
        own = stored_views.decode(self.get_extra_state())
        for name, what in (("views", "views"), ("owners", "views with a bottleneck adapter")):
            if set(stored[name]) != set(own[name]):
                raise InputError(
                    f"The state_dict's {what} are {listed(stored[name])}, but the model's are "
                    f"{listed(own[name])}. Make them the same with add_view(name, rank=) first."
                )
        if stored["joint"] != own["joint"]:
            raise InputError(
                f"The state_dict is of a model wrapped with joint={stored['joint']!r}."
            )
        stored_views.reorder(state, f"{prefix}tokens.", stored["views"], self.views)
        stored_views.reorder(state, f"{prefix}updates.", stored["owners"], self.owners)
        self.sources = [view for view in self.views if view in stored["sources"]]
        heads = {view: self.head_of(view) for view in self.head_views}
        for view in heads:
            self.set_head(view, None)
        for index, view in enumerate(stored["head_views"]):
            parts = [state.get(f"{prefix}heads.{index}.{n}") for n in ViewHead.PARTS]
            whole = all(part is not None for part in parts)
            self.set_head(view, ViewHead(*parts) if whole else heads.get(view))  # type: ignore[arg-type]

    def extra_repr(self) -> str:
        return f"views={self.views}, num_tokens={self.num_tokens}"
