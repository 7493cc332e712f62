"""What is known of a new camera's clips. Axes: `N` clips, `K` outputs, `D` and `F` features."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import Items
from pov_prompts.training.reading import Chosen, count_items, read
from pov_prompts.training.ridge import MOST_ROWS, random_parts
from pov_prompts.training.runtime import Runtime

UNLABELLED = -1


@dataclass
class Footage:
    """A new camera's clips, with whatever comes with them.

    Attributes:
        augmented: The same clips, changed at random on each read.
        teachers: For each known view, its clips of the same moments. A mapping may lack some.
        labels: Class indices, by the index of a clip.
    """

    view: str
    clips: Items
    augmented: Items
    teachers: Mapping[str, Items] = field(default_factory=dict)
    labels: Mapping[int, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        count = count_items(self.clips, "clips")
        others = {f"The teacher {view!r}": clips for view, clips in self.teachers.items()}
        for name, clips in (others | {"augmented": self.augmented}).items():
            if count_items(clips, name) != count and not isinstance(clips, Mapping):
                raise InputError(
                    f"{name} has {len(clips):,} clips and the new camera has {count:,}. Item i of "
                    "each must show the same moment."
                )
        try:
            self.labels = {operator.index(i): operator.index(k) for i, k in self.labels.items()}
        except (AttributeError, TypeError):
            raise InputError("labels must map a clip's index to its class index.") from None
        if outside := [i for i, k in self.labels.items() if not 0 <= i < count or k < 0]:
            raise InputError(
                f"labels[{outside[0]}] = {self.labels[outside[0]]} is outside the {count:,} clips, "
                "or below 0."
            )

    def paired(self) -> set[int]:
        """The clips that some teacher saw too."""
        return {i for clips in self.teachers.values() for i in _indices(clips, len(self.clips))}

    def parts(self, seed: int) -> list[Tensor]:
        """The clips' indices in parts that fit in memory.

        A few labels, or a few synchronised clips, join every part.
        """
        count = len(self.clips)
        few = set(self.labels) if len(self.labels) <= MOST_ROWS // 4 else set()
        few |= paired if len(paired := self.paired()) <= MOST_ROWS // 4 else set()
        shared = torch.tensor(sorted(few), dtype=torch.long)
        return [torch.cat([part, shared]).unique() for part in random_parts(count, seed)]


def _indices(clips: Any, count: int) -> Any:
    return clips.keys() if isinstance(clips, Mapping) else range(count)


@dataclass
class Evidence:
    """One pass over some of the footage.

    Attributes:
        indices: `[N]`, into the footage.
        start: `[N, K]`, the view's outputs as it is.
        descriptors: `[N, F]`, what its head would read.
        labels: `[N]`, or `UNLABELLED`.
        taught: `[N]`, whether any teacher saw the moment.
        teachers: `[N, K]`, their mean outputs there.
        teacher_features: `[N, D]`, their mean input to the classifier.
    """

    indices: Tensor
    start: Tensor
    descriptors: Tensor
    labels: Tensor
    taught: Tensor
    teachers: Tensor
    teacher_features: Tensor

    @property
    def labelled(self) -> Tensor:
        return self.labels != UNLABELLED

    @property
    def known(self) -> Tensor:
        """The rows that have a label or a teacher."""
        return (self.labelled | self.taught).nonzero()[:, 0]

    @property
    def classes(self) -> Tensor:
        """Each known row's label, or else its teachers' choice."""
        return torch.where(self.labelled, self.labels, self.teachers.argmax(1))[self.known]


def gather(model: PromptedModel, footage: Footage, indices: Tensor, runtime: Runtime) -> Evidence:
    items = indices.tolist()
    own = read(model, Chosen(footage.clips, items), footage.view, runtime, describe=True)
    assert own.descriptors is not None
    labels = torch.tensor([footage.labels.get(index, UNLABELLED) for index in items])
    if labels.max() >= own.outputs.shape[1]:
        raise InputError(f"There is no class {labels.max()}: the model has {own.outputs.shape[1]}.")
    outputs, features = torch.zeros_like(own.outputs), torch.zeros_like(own.features)
    counts = torch.zeros(len(items), 1)
    for view, clips in footage.teachers.items():
        held = _indices(clips, len(footage.clips))
        if rows := [row for row, index in enumerate(items) if index in held]:
            theirs = read(model, Chosen(clips, [items[row] for row in rows]), view, runtime)
            outputs[rows] += theirs.outputs
            features[rows] += theirs.features
            counts[rows] += 1
    taught, counts = counts[:, 0] > 0, counts.clamp_min(1)
    return Evidence(
        indices, own.outputs, own.descriptors, labels, taught, outputs / counts, features / counts
    )
