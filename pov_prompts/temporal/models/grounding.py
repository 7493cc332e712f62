"""What HiERO does with no further training: procedure learning, and matching steps with text.

Text arrives as sentence embeddings, `[E]` or `[Q, E]`, from the encoder that training used.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError
from pov_prompts.temporal.clustering import spectral
from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.models.model import TemporalModel
from pov_prompts.temporal.segments import Segment, runs
from pov_prompts.temporal.steps.finding import find_steps
from pov_prompts.temporal.tasks.narration import Narration

CANDIDATE_CLUSTERS = 8
SHORT_RUN = 4


class Candidates(NamedTuple):
    """Segments that may be steps of a video, and a unit embedding for each, `[N, C]`."""

    segments: list[Segment]
    vectors: Tensor


@torch.no_grad()
@cpu_by_default()
def node_features(model: TemporalModel, features: Features, task: str = "narration") -> Tensor:
    """The backbone's finest level after the neck of `task`, `[T, C]`."""
    model.check(features)
    neck, batch = model.task(task).neck, model.batch([{"x": model.nodes(features)}])
    return neck(model.eval().encode(batch, threads=True)[0].x[0]).cpu()


@torch.no_grad()
def _projected(model: TemporalModel, text: Tensor) -> Tensor:
    task = cast(Narration, model.task("narration"))
    if text.shape[-1] != model.config.text_size:
        raise InputError(
            f"The sentence embeddings have {text.shape[-1]} channels, and the model takes "
            f"{model.config.text_size}. Use the text encoder that it was trained with."
        )
    return normalize(task.text(text.to(model.centre)), dim=-1).cpu()


@cpu_by_default()
def enriched(model: TemporalModel, features: Features) -> Features:
    """The video's features concatenated with the model's, scaled to equal variance.

    This is for finding steps. The model's features separate the actions that it was trained on, and
    the raw features still separate the others.
    """
    tasks, seconds = model.config.tasks, model.config.node_seconds
    learned = node_features(model, features, "narration" if "narration" in tasks else tasks[0])
    halves = []
    for x in (learned, features.resampled(seconds, len(learned))):
        unit = normalize(x, dim=1)
        halves.append(unit / unit.var(0, correction=0).sum().sqrt().clamp(min=1e-6))
    edges = np.r_[seconds * np.arange(len(learned)), features.end]
    first = min(int(features.start / seconds), len(learned) - 1)
    values, times = torch.cat(halves, 1).numpy(), (edges[1:] + edges[:-1]) / 2
    return replace(features, values=values[first:], times=times[first:])


@cpu_by_default()
def learn_procedure(
    model: TemporalModel, features: Features, num_steps: int | None = None, *, seed: int = 0
) -> list[Segment]:
    """`find_steps` on the `enriched` features."""
    return find_steps(enriched(model, features), num_steps, seed=seed)


@torch.no_grad()
@cpu_by_default()
def candidates(model: TemporalModel, features: Features) -> Candidates:
    """Propose segments for `ground` and `localise`, by clustering the video's nodes.

    Each unbroken run of one cluster is a candidate. Runs of four nodes or fewer are dropped, unless
    no run is longer.
    """
    x = node_features(model, features)
    found = runs(spectral(x, CANDIDATE_CLUSTERS, 0.05))
    found = [run for run in found if run.end - run.start > SHORT_RUN] or found
    vectors = torch.stack([x[int(run.start) : int(run.end)].mean(0) for run in found])
    seconds = model.config.node_seconds
    timed = [Segment(r.start * seconds, min(r.end * seconds, features.end), r.label) for r in found]
    return Candidates(timed, normalize(vectors, dim=1))


@cpu_by_default()
def ground(model: TemporalModel, found: Candidates, query: Tensor, top: int = 5) -> list[Segment]:
    """The candidates that best match one sentence, best first, scored by cosine."""
    cosines = found.vectors @ _projected(model, query)
    order = cosines.argsort(descending=True, stable=True)[:top].tolist()
    return [found.segments[index]._replace(score=cosines[index].item()) for index in order]


@cpu_by_default()
def localise(model: TemporalModel, found: Candidates, steps: Tensor) -> list[Segment]:
    """Label each candidate with the index of the nearest of the sentences `steps: [Q, E]`."""
    scores, labels = (found.vectors @ _projected(model, steps).T).max(1)
    rows = zip(found.segments, labels.tolist(), scores.tolist(), strict=True)
    return [segment._replace(label=label, score=score) for segment, label, score in rows]


@torch.no_grad()
@cpu_by_default()
def match_clips(model: TemporalModel, clips: Sequence[Features], sentences: Tensor) -> Tensor:
    """The cosine of each sentence with each clip, `[..., clips]`. The highest is the match."""
    vectors = torch.stack([node_features(model, clip).mean(0) for clip in clips])
    return _projected(model, sentences) @ normalize(vectors, dim=1).T
