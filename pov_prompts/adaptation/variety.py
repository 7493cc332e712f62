"""Augmenting synchronised footage, so that prompts trained on it also suit unfilmed actions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import ConcatDataset

from pov_prompts.adaptation.evidence import Evidence, Footage, Teacher, gather
from pov_prompts.hosts.framewise import Framewise
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.appearance import spread_over
from pov_prompts.training.feed import Items
from pov_prompts.training.jitter import Jittered
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.ridge import moments
from pov_prompts.training.runtime import Runtime


@dataclass
class _Changed:
    clips: Items
    change: Callable[[Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Tensor:
        return self.change(self.clips[index])


def _survives_recolouring(
    model: PromptedModel, footage: Footage, evidence: Evidence, runtime: Runtime
) -> bool:
    """Whether most of a sample of clips, recoloured, still have the features nearest their own.

    If so, colour is only a shortcut for telling takes apart. If not, the backbone relies on it.
    """
    rows = spread_over(len(evidence.indices), 16)
    rolled = partial(torch.roll, shifts=1, dims=model.host.layout.index("C") - 1)
    sample = Chosen(_Changed(footage.clips, rolled), evidence.indices[rows].tolist())
    changed = read(model, sample, footage.view, runtime, raw=True).features
    mean, deviation = moments(evidence.raw.features)
    queries, keys = (F.normalize((f - mean) / deviation) for f in (changed, evidence.raw.features))
    nearest = (queries @ keys.T).argmax(1)
    return bool((nearest == nearest.new_tensor(rows)).float().mean() > 0.5)


def training_pairs(
    model: PromptedModel, footage: Footage, evidence: Evidence, rows: Tensor, runtime: Runtime
) -> tuple[Chosen, Tensor]:
    """The augmented clips of these rows, and the teachers' features of each.

    A video model also gets each moment played backwards, which is often another action, such as
    closing for opening. A frame-by-frame model would learn nothing new from that.
    """
    clips, indices, host = footage.augmented, evidence.indices[rows], model.host
    if isinstance(clips, Jittered):
        clips = replace(clips, recolour=_survives_recolouring(model, footage, evidence, runtime))
    targets = evidence.teacher_features[rows]
    if isinstance(host, Framewise) or "T" not in host.layout:
        return Chosen(clips, indices.tolist()), targets

    def backwards(items: Items) -> _Changed:
        return _Changed(items, partial(torch.flip, dims=[host.layout.index("T") - 1]))

    teachers = {v: Teacher(backwards(t.clips), t.places) for v, t in footage.teachers.items()}
    seen = gather(model, replace(footage, teachers=teachers), indices, runtime)
    both: Items = ConcatDataset([clips, backwards(clips)])  # type: ignore[list-item]
    chosen = Chosen(both, torch.cat([indices, indices + len(clips)]).tolist())
    return chosen, torch.cat([targets, seen.teacher_features])
