"""A model's views, and the prompts that they give for a batch.

Axes: `V` views, `P` tokens of a prompt, `D` width, `B` clips.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.method import stored_views
from pov_prompts.method.bottlenecks import Bottleneck, Matrices, choose_matrices
from pov_prompts.method.choices import NamedViews, check_names
from pov_prompts.method.corrections import PARTS
from pov_prompts.method.view import View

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


class ViewPrompts(NamedViews):
    """`prompts[name]` is a `View`, and `prompts[name] = other` puts another in its place.

    Adding or replacing a view makes new parameters, so create the optimiser afterwards.

    Attributes:
        sources: The views that make up the joint prompt.
        widths: For each layer that gets new prompts, their width.
        by_id: The `View` of each name in `views`.
        starter: If any, a frozen bottleneck that no view applies: a warm start for new ones.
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
        self.starter: Bottleneck | None = None
        drawn = {}
        for layer, width in self.widths.items():
            # Views start close together: the mean of unrelated tokens would be like none of them.
            shared = 0.1 * torch.randn(num_tokens, width)
            drawn[str(layer)] = shared + 0.02 * torch.randn(len(views), num_tokens, width)
        self.by_id = nn.ModuleList(
            View({layer: table[index] for layer, table in drawn.items()})
            for index in range(len(views))
        )

    def get(self, name: str | int) -> View:
        """The same as indexing, which peft's stand-in for this module does not pass on."""
        return cast(View, self.by_id[self.index(name)])

    def put(self, name: str | int, view: View) -> None:
        shapes = {layer: tuple(tokens.shape) for layer, tokens in view.tokens.items()}
        if shapes != {str(layer): (self.num_tokens, d) for layer, d in self.widths.items()}:
            raise InputError(f"A view with tokens of shapes {shapes} does not fit this model.")
        self.by_id[self.index(name)] = view.to(self.get(name).start).train(self.training)

    __getitem__, __setitem__ = get, put

    def __iter__(self) -> Iterator[str]:
        return iter(self.views)

    def items(self) -> list[tuple[str, View]]:
        return [(name, self.get(index)) for index, name in enumerate(self.views)]

    @property
    def device(self) -> torch.device:
        return self.get(0).start.device

    @property
    def tokens(self) -> dict[str, Tensor]:
        """For each layer, a copy of all views' tokens, `[V, P, D]`."""
        views = [view for _, view in self.items()]
        return {str(n): torch.stack([view.tokens[str(n)] for view in views]) for n in self.widths}

    @property
    def ranks(self) -> dict[str, int]:
        """The views that have a bottleneck adapter, and its rank."""
        return {name: v.bottleneck.rank for name, v in self.items() if v.bottleneck is not None}

    @property
    def parts(self) -> dict[str, list[str]]:
        """The views that have closed-form parts, and the names of those."""
        return {name: list(view.parts) for name, view in self.items() if view.parts}

    def forward(
        self, view_ids: Tensor, clips: Tensor | None = None
    ) -> tuple[dict[int, Tensor], list[Matrices]]:
        """For `view_ids: [B]`, each layer's prompts `[B, P, D]`, and the bottlenecks of each rank.

        Id `V` is the joint prompt. Rows with the same index in `clips: [B]` share their dropout, so
        that only their views differ.
        """
        prompts = {}
        for layer, table in self.tokens.items():
            tokens = torch.cat([table, self._joint_of(table)[None]]).index_select(0, view_ids)
            if clips is None or not self.dropout.p:
                prompts[int(layer)] = self.dropout(tokens)
            else:
                prompts[int(layer)] = tokens * self.dropout(torch.ones_like(tokens))[clips]
        return prompts, self._bottlenecks(view_ids)

    def _joint_of(self, table: Tensor) -> Tensor:
        if self.sources != self.views:
            table = torch.stack([table[self.views.index(name)] for name in self.sources])
        return self.joint(table)

    def _bottlenecks(self, view_ids: Tensor) -> list[Matrices]:
        """One batch for each rank. Padding to one rank would change other views' rounding."""
        by_rank: dict[int, dict[int, Bottleneck]] = {}
        # DDP wants a gradient for every parameter, even those of views that the batch lacks.
        for index, view in self.among(None if torch.is_grad_enabled() else view_ids).items():
            if view.bottleneck is not None:
                by_rank.setdefault(view.bottleneck.rank, {})[index] = view.bottleneck
        chosen = []
        for group in by_rank.values():
            owners = list(group)
            slots = [owners.index(n) if n in group else len(group) for n in range(len(self.views))]
            rows = view_ids.new_tensor([*slots, len(group)]).index_select(0, view_ids)
            chosen.append(choose_matrices(list(group.values()), rows))
        return chosen

    def among(self, view_ids: Tensor | None) -> dict[int, View]:
        """The views with these ids, by id; all views if looking would stall a GPU or a compiler."""
        every = range(len(self.views))
        if view_ids is None or not view_ids.is_cpu or torch.compiler.is_compiling():
            return {index: self.get(index) for index in every}
        return {index: self.get(index) for index in set(view_ids.tolist()) if index in every}

    @torch.no_grad()
    def add_view(self, name: str, *, source: bool = False) -> None:
        """Add a view whose tokens start as the joint prompt, and train if the first view's do."""
        check_names([*self.views, name])
        first = self.get(0)
        view = View({layer: self._joint_of(table) for layer, table in self.tokens.items()})
        for layer, tokens in view.tokens.items():
            tokens.requires_grad_(first.tokens[layer].requires_grad)
        self.by_id.append(view.to(first.start).train(self.training))
        self.views.append(name)
        self.sources += [name] * source

    def rename_view(self, old: str, new: str) -> None:
        old = self.views[self.index(old)]
        check_names([new if view == old else view for view in self.views])
        for names in (self.views, self.sources):
            names[:] = [new if view == old else view for view in names]

    def drop_view(self, name: str) -> None:
        dropped = self.index(name)
        if self.sources == [self.views[dropped]]:
            raise InputError(f"{name!r} is the joint prompt's only source, so it has to stay.")
        del self.by_id[dropped], self.views[dropped]
        self.sources = [view for view in self.sources if view in self.views]

    def get_extra_state(self) -> Tensor:
        names = {"views": self.views, "sources": self.sources, "owners": list(self.ranks)}
        joint = getattr(self.joint, "mode", None)
        return stored_views.encode(names | {"parts": self.parts, "joint": joint})

    def set_extra_state(self, state: Tensor) -> None:
        """`_load_from_state_dict` has used it."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Load views by name, with their parts. A `state_dict` with no names loads in order."""
        own, names = (
            stored_views.decode(self.get_extra_state()),
            state.get(prefix + stored_views.KEY),
        )
        stored = own if names is None else stored_views.decode(names)
        for key, what in (("views", "views"), ("owners", "views with a bottleneck adapter")):
            if set(stored[key]) != set(own[key]):
                raise InputError(
                    f"The state_dict's {what} are {listed(stored[key])}, but the model's are "
                    f"{listed(own[key])}. Make them the same with add_view(name, rank=) first."
                )
        if stored["joint"] != own["joint"]:
            raise InputError(
                f"The state_dict is of a model wrapped with joint={stored['joint']!r}."
            )
        if "parts" not in stored:  # Written before adapter format 4.
            stored["parts"] = {name: ["head"] for name in stored["head_views"]}
        stored_views.upgrade(state, prefix, stored["views"], stored["owners"], [*stored["parts"]])
        self.sources = [name for name in self.views if name in stored["sources"]]
        by_name = {
            name: stored_views.take(state, f"{prefix}by_id.{index}.")
            for index, name in enumerate(stored["views"])
        }
        for index, (name, view) in enumerate(self.items()):
            tensors = {"start": view.start} | by_name[name]
            for kind, part in PARTS.items():
                if given := stored_views.take(tensors, f"{kind}."):
                    setattr(view, kind, part(**given))
                    tensors |= getattr(view, kind).state_dict(prefix=f"{kind}.")
                elif kind not in stored["parts"].get(name, ()):
                    setattr(view, kind, None)
            state |= {f"{prefix}by_id.{index}.{key}": value for key, value in tensors.items()}
        state[prefix + stored_views.KEY] = None
        super()._load_from_state_dict(state, prefix, *others)

    def extra_repr(self) -> str:
        return f"views={self.views}, num_tokens={self.num_tokens}"
