"""The architecture, tasks and labels of a long-video model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.temporal.segments import Segment

MAX_ACTIONS = 5000
SYSTEMS: dict[str, dict[str, Any]] = {
    "egopack": {"levels": 1, "depth": 3, "reach": 1, "clips_per_node": 3},
    "hier-egopack": {},
    "hiero": {"levels": 4, "depth": 3, "reach": 1, "dropout": 0.1},
}
_CHOICES = {
    "system": tuple(SYSTEMS),
    "convolution": ("gated", "sage"),
    "pooling": ("mean", "max"),
    "fusion": ("features", "logits"),
}
_LIMITS = {
    "width": (2, 4096),
    "levels": (1, 12),
    "depth": (1, 12),
    "reach": (1, 64),
    "clips_per_node": (1, 16),
    "future": (1, 100),
    "node_seconds": (0.02, 600),
    "dropout": (0, 0.95),
}


@dataclass(frozen=True)
class Config:
    """A temporal model. `Config.of` starts from a system's own defaults.

    Attributes:
        input_size: Channels of the clip features.
        actions: Each action as `[label]` or `[verb, noun]`. Action i has id i + 1; 0 is background.
        activities: The names of whole videos' classes.
        node_seconds: The time that one node of the temporal graph covers.
        clips_per_node: How many successive clip features a node concatenates.
        levels: Levels of the pyramid, counting the finest.
        depth: Convolutions in each stage; for EgoPack, in all.
        reach: Neighbours on each side of a node.
        top_down: Whether Hier-EgoPack adds coarse levels back into fine ones.
        threads: How many functional threads (clusters of nodes with similar features) HiERO's
            decoder looks for; 1 turns them off.
        thread_weight: The weight of HiERO's thread loss.
        future: How many future actions the `next` task predicts.
        scripts: Each training video's sequence of action ids, from which the `next` task predicts.
            If empty, it classifies nodes appended after the video, as the papers do.
        text_size: Channels of the sentence embeddings.
        text_encoder: What made those embeddings, for embedding queries the same way.
        num_prototypes: How many prototypes (mean features of an action) each task keeps. They are
            this model's backpack, from which later models can learn.
        support: The tasks of the backpack that this model learned from, if any.
        support_prototypes: How many prototypes each task of that backpack has.
        fusion: Whether Hier-EgoPack joins the backpack's `"features"` or its `"logits"`.
        extractor, window, stride: How the training features were made, where their files say.
        signature: Whether the model stores statistics of its training features, by which it
            recognises features from another extractor.
    """

    input_size: int
    tasks: list[str]
    actions: list[list[str]]
    activities: list[str] = field(default_factory=list)
    system: str = "hier-egopack"
    node_seconds: float = 4 / 15
    clips_per_node: int = 1
    width: int = 64
    levels: int = 5
    depth: int = 2
    reach: int = 3
    dropout: float = 0.3
    convolution: str = "gated"
    pooling: str = "mean"
    top_down: bool = True
    threads: int = 4
    thread_weight: float = 1.0
    future: int = 5
    text_size: int = 0
    text_encoder: str | None = None
    num_prototypes: int = 0
    support: list[str] = field(default_factory=list)
    support_prototypes: int = 0
    fusion: str = "features"
    extractor: str | None = None
    window: float | None = None
    stride: float | None = None
    signature: bool = False
    scripts: list[list[int]] = field(default_factory=list)

    @classmethod
    def of(cls, system: str = "hier-egopack", **settings: Any) -> Config:
        return cls(system=system, **SYSTEMS.get(system, {}) | settings)

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise InputError(f"Unknown {name} {value!r}. Choose from {listed(choices)}.")
        for name, (low, high) in _LIMITS.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"{name} must be from {low} to {high}, not {value}.")
        if self.system == "hiero" and self.threads < 1:
            raise InputError(f"threads must be 1 or more, not {self.threads}.")
        if any(not 0 < min(s, default=0) <= max(s) <= len(self.actions) for s in self.scripts):
            raise InputError("Each of the scripts must list ids of the model's actions.")
        if len(self.actions) > MAX_ACTIONS:
            raise InputError(
                f"There are {len(self.actions):,} different labels, and the limit is "
                f"{MAX_ACTIONS:,}. Sentences belong in a 'text' column."
            )

    @cached_property
    def label_sets(self) -> list[list[str]]:
        """Each classifier's class names: one list of labels, or one of verbs and one of nouns."""
        return [sorted(set(column)) for column in zip(*self.actions, strict=True)]

    @cached_property
    def _ids(self) -> dict[tuple[str, ...], int]:
        return {tuple(action): index for index, action in enumerate(self.actions, 1)}

    def numbered(self, actions: Sequence[Segment]) -> list[Segment]:
        """Replace names with action ids. Unknown actions share the id after the last."""
        return [a._replace(label=self._ids.get(parts(a), len(self._ids) + 1)) for a in actions]

    def named(self, actions: Sequence[Segment]) -> list[Segment]:
        return [a._replace(label=" ".join(self.actions[a.label - 1])) for a in actions]


def parts(action: Segment) -> tuple[str, ...]:
    """An action's name as `(label,)` or `(verb, noun)`."""
    return (action.label,) if isinstance(action.label, str) else tuple(action.label)
