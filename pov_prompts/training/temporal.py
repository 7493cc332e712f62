"""Making a temporal model for some videos, and training it on all of its tasks at once."""

from collections.abc import Sequence
from copy import copy, deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError, listed
from pov_prompts.temporal.config import Config, parts
from pov_prompts.temporal.features.extractors import shared_origin
from pov_prompts.temporal.models.chunks import Chunks, collate_tasks
from pov_prompts.temporal.models.evaluation import evaluate
from pov_prompts.temporal.models.model import TemporalModel
from pov_prompts.temporal.tasks.samples import Sample, Video
from pov_prompts.training.loop import Objective, Schedule, fit
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime

__all__ = ["SCHEDULE", "evaluate", "new_model", "train"]

SCHEDULE = Schedule(epochs=120, batch_size=4, learning_rate=3e-3, weight_decay=0.05)

_NEEDS = {
    "activity": "an activity for the videos",
    "narration": "sentence embeddings",
    "next": "videos with two actions or more",
    "order": "videos with two actions or more",
    "boundary": "actions that start at least two nodes apart",
}
# The settings that a new task may change. The backbone that it inherits fixes the others.
_OWN = {"future", "fusion", "scripts", "text_encoder", "thread_weight"}


class MultiTask(Objective):
    """The sum of the tasks' losses, each on its own batch."""

    def __init__(self, model: TemporalModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, batches: dict[str, Sample]) -> Tensor:
        losses = []
        for name, batch in batches.items():
            output, levels = self.model(name, batch)
            losses.append(self.model.task(name).loss(output, levels, batch))
        # Distributed training needs a gradient for every parameter, even if its task has no samples
        # in this batch.
        if len(batches) < len(self.model.tasks):
            losses += [0 * p.sum() for p in self.parameters() if p.requires_grad]
        return torch.stack([loss.float() for loss in losses]).sum()


@cpu_by_default()
def new_model(
    videos: Sequence[Video],
    tasks: Sequence[str] = ("segmentation",),
    *,
    source: TemporalModel | None = None,
    backpack: bool = True,
    seed: int = 0,
    **settings: Any,
) -> TemporalModel:
    """An untrained model for the labels in `videos`, with its baselines fitted.

    With `source`, it learns one new task from that model's backbone and, unless `backpack` is
    off, its prototypes. `settings` are fields of `Config`.
    """
    tasks = list(dict.fromkeys(tasks))
    actions = sorted({parts(action) for video in videos for action in video.actions})
    if not tasks or not actions:
        raise InputError("Training needs at least one task and one labelled segment.")
    labels: dict[str, Any] = {
        "actions": [list(action) for action in actions],
        "activities": sorted({video.activity for video in videos if video.activity is not None}),
        "text_size": max(0 if v.narrations is None else v.narrations.shape[1] for v in videos),
    }
    if "next" in tasks:
        ids = {action: index for index, action in enumerate(actions, 1)}
        scripts = [[ids[parts(action)] for action in video.actions] for video in videos]
        labels["scripts"] = [script for script in scripts if len(script) > 1]
    for name, known in (
        ("activity", "activities"),
        ("narration", "text_size"),
        ("next", "scripts"),
    ):
        if name in tasks and not labels[known]:
            raise InputError(f"The {name} task needs {_NEEDS[name]}.")
    extractor, window = shared_origin([video.features for video in videos])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        if source is None:
            stride = round(min(v.features.spacing for v in videos), 6) if window else None
            origin = {"extractor": extractor, "window": window, "stride": stride, "signature": True}
            model = _fresh(videos, tasks, labels | origin | settings)
        elif len(tasks) > 1:
            raise InputError(f"A backpack serves one new task at a time, not {listed(tasks)}.")
        elif fixed := [
            k for k in settings.keys() - _OWN if settings[k] != getattr(source.config, k)
        ]:
            raise InputError(f"The backpack's model fixes {listed(sorted(fixed))}. Leave that out.")
        else:
            for video in videos:
                source.check(video.features)
            model = source.for_new_task(tasks[0], backpack=backpack, **labels | settings)
        for name in tasks:
            if not any(model.task(name).samples(model.nodes(v.features), v) for v in videos):
                raise InputError(f"The {name} task needs {_NEEDS[name]}.")
    model.baselines.fit(videos, model.config)
    return model


def _fresh(videos: Sequence[Video], tasks: list[str], settings: dict[str, Any]) -> TemporalModel:
    settings.setdefault("system", "hiero" if "narration" in tasks else "hier-egopack")
    unread = not settings.get("top_down", True) and "moments" not in tasks
    if settings["system"] == "egopack" or (settings["system"] == "hier-egopack" and unread):
        settings["levels"] = 1
    size = videos[0].features.values.shape[1]
    model = TemporalModel(Config.of(input_size=size, tasks=tasks, **settings))
    rows = torch.cat([model.nodes(video.features).view(-1, size) for video in videos])
    model.centre.copy_(rows.mean(0))
    model.spread.copy_(rows.var(0, correction=0).mean().sqrt().clamp(min=1e-12))
    if model.signature:
        model.signature.fit([video.features for video in videos], model.centre)
    return model


@cpu_by_default()
def placed(model: TemporalModel, runtime: Runtime) -> TemporalModel:
    """Move `model` to the runtime's device. Raises if its outputs there differ from the CPU's."""
    size = model.config.input_size * model.config.clips_per_node
    x = torch.randn(1, 32, size, generator=torch.Generator().manual_seed(0))

    def trial(device: torch.device) -> Tensor:
        mask = torch.ones(x.shape[:2], dtype=torch.bool, device=device)
        return model.encode({"x": x.to(device), "mask": mask})[0].x

    return place(model, runtime, trial)


@cpu_by_default()
def train(
    model: TemporalModel,
    videos: Sequence[Video],
    schedule: Schedule = SCHEDULE,
    runtime: Runtime | None = None,
    *,
    augment: bool = True,
    checkpoint: Path | None = None,
) -> list[float]:
    """Train `model` in place, compute its prototypes, and return each epoch's mean loss.

    With `checkpoint`, that file holds the state after the latest epoch, and training goes on from
    it if it is there.
    """
    # Loading data must not touch the accelerator, so samples are cut by a copy on the CPU.
    items = Chunks(deepcopy(model).cpu(), videos, augment)
    runtime = copy(runtime or Runtime("float32"))
    runtime.workers = 0  # The features are in memory, and each worker would need all of them.
    title = "+".join(model.config.tasks)
    losses = fit(
        MultiTask(placed(model, runtime)),
        items,
        schedule,
        runtime,
        title=title,
        collate=collate_tasks,
        checkpoint=checkpoint,
    )
    model.pack(items.chunks)
    return losses
