"""What is known of a new camera's clips. Axes: `N` clips, `K` outputs, `D` and `F` features."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.adaptation.similarity import class_similarities
from pov_prompts.method import motion
from pov_prompts.model.prompted import PromptedModel, Reading
from pov_prompts.training.feed import Items
from pov_prompts.training.items import UNLABELLED
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.ridge import (
    MOST_ROWS,
    PENALTY,
    Ridge,
    Standardised,
    moments,
    random_parts,
)
from pov_prompts.training.runtime import Runtime


class Teacher(NamedTuple):
    """A known camera's clips. `places` maps a new camera's clip to the one of the same moment."""

    clips: Items
    places: Mapping[int, int]


@dataclass
class Footage:
    """A new camera's clips, with whatever comes with them.

    Attributes:
        augmented: The same clips, changed at random on each read.
        labels: `[N]`, class indices or `UNLABELLED`.
        groups: `[N]`, a number for each clip's take, if those are known.
    """

    view: str
    clips: Items
    augmented: Items
    labels: Tensor
    teachers: Mapping[str, Teacher] = field(default_factory=dict)
    groups: Tensor | None = None

    def labelled(self) -> list[int]:
        return (self.labels != UNLABELLED).nonzero()[:, 0].tolist()

    def paired(self) -> set[int]:
        return {index for teacher in self.teachers.values() for index in teacher.places}

    def parts(self, seed: int) -> list[Tensor]:
        """The clips' indices in parts that fit in memory. A few labels or pairs join every part."""
        few = [i for s in (self.labelled(), self.paired()) if len(s) <= MOST_ROWS // 4 for i in s]
        shared = torch.tensor(few, dtype=torch.long, device="cpu")
        return [torch.cat([part, shared]).unique() for part in random_parts(len(self.clips), seed)]


@dataclass
class Evidence:
    """One pass over some of the footage, on the CPU.

    Attributes:
        indices: `[N]`, into the footage, in ascending order.
        raw: What the backbone gives for the view, before its alignment and head.
        taught: `[N]`, whether any teacher saw the moment.
        teacher_outputs: `[N, K]`, the teachers' mean outputs there.
        teacher_features: `[N, D]`, their mean input to the classifier.
        teacher_deviation: `[D]`, the standard deviation of that input within one teacher.
        emphasis: `[F]`, how much each value of the descriptor counts.
        similarities: Estimates of how alike the classes are, from the classifier.
    """

    indices: Tensor
    raw: Reading
    labels: Tensor
    groups: Tensor | None
    taught: Tensor
    teacher_outputs: Tensor
    teacher_features: Tensor
    teacher_deviation: Tensor
    emphasis: Tensor
    similarities: Tensor | None

    @cached_property
    def inputs(self) -> Standardised:
        assert self.raw.descriptors is not None
        return Standardised(self.raw.descriptors, self.emphasis)

    @cached_property
    def known(self) -> Tensor:
        """The rows that have a label or a teacher."""
        return ((self.labels != UNLABELLED) | self.taught).nonzero()[:, 0]

    def ridge(self, targets: Tensor, penalty: float = PENALTY) -> Ridge:
        """The fit of targets for the `known` rows."""
        return Ridge(self.inputs.gram[self.known[:, None], self.known], targets, None, penalty)

    def unlabelled(self) -> Evidence:
        return replace(self, labels=torch.full_like(self.labels, UNLABELLED))

    def untaught(self) -> Evidence:
        return replace(self, taught=torch.zeros_like(self.taught))


def emphasis_of(model: PromptedModel, clips: Items, width: int) -> Tensor:
    """The weights of the `width` values that a head reads from these clips."""
    if model.is_opaque:
        example = clips[0][None] if isinstance(clips[0], Tensor) else None
    else:
        example = torch.empty(0, *model.host.input_shape, device="cpu")
    return motion.emphasis(width, model.host.video(example) is not None)


def read_own(model: PromptedModel, footage: Footage, indices: Tensor, runtime: Runtime) -> Reading:
    chosen = Chosen(footage.clips, indices.tolist())
    return Reading(*read(model, chosen, footage.view, runtime, describe=True, raw=True))


@torch.no_grad()
def gather(model: PromptedModel, footage: Footage, indices: Tensor, runtime: Runtime) -> Evidence:
    raw, labels = read_own(model, footage, indices, runtime), footage.labels[indices]
    assert raw.descriptors is not None
    if labels.max() >= raw.outputs.shape[1]:
        raise InputError(f"There is no class {labels.max()}: the model has {raw.outputs.shape[1]}.")
    outputs, features = torch.zeros_like(raw.outputs), torch.zeros_like(raw.features)
    counts, squares = outputs.new_zeros(len(indices), 1), torch.zeros_like(features[0])
    for view, (clips, places) in footage.teachers.items():
        if pairs := {row: places[i] for row, i in enumerate(indices.tolist()) if i in places}:
            theirs, rows = read(model, Chosen(clips, [*pairs.values()]), view, runtime), [*pairs]
            own, alignment = theirs.features, model.view_prompts[view].alignment
            own = own if alignment is None else alignment(own.to(runtime.device)).cpu()
            outputs[rows] += theirs.outputs
            features[rows] += own
            counts[rows] += 1
            squares += (own - own.mean(0)).square_().sum(0)
    deviation = (squares / counts.sum().clamp_min(1)).sqrt()
    return Evidence(
        indices,
        raw,
        labels,
        None if footage.groups is None else footage.groups[indices],
        counts[:, 0] > 0,
        outputs / counts.clamp_min(1),
        features.div_(counts.clamp_min(1)),
        deviation + 0.01 * deviation.mean() + 1e-12,
        emphasis_of(model, footage.clips, raw.descriptors.shape[1]),
        class_similarities(model, moments(raw.features)[1], raw.outputs.shape[1]),
    )
