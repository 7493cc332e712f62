"""The long-video model: a backbone, its task heads, and perhaps an earlier model's backpack."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike
from pov_prompts.temporal.config import Config, parts
from pov_prompts.temporal.features.extractors import Signature, difference
from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.graph import Nodes, span_mean
from pov_prompts.temporal.models.backbones import BACKBONES
from pov_prompts.temporal.models.backpack import Backpack
from pov_prompts.temporal.models.baselines import Baselines
from pov_prompts.temporal.models.folder import push_files, write_folder
from pov_prompts.temporal.tasks.classification import (
    Action,
    Activity,
    Boundary,
    History,
    Next,
    Order,
    Segmentation,
    Task,
)
from pov_prompts.temporal.tasks.moments import Moments
from pov_prompts.temporal.tasks.narration import Narration
from pov_prompts.temporal.tasks.samples import Sample, Video, collate

TASKS: dict[str, type[Task]] = {
    "segmentation": Segmentation,
    "action": Action,
    "boundary": Boundary,
    "activity": Activity,
    "next": Next,
    "order": Order,
    "moments": Moments,
    "narration": Narration,
}


class TemporalModel(nn.Module):
    """EgoPack, Hier-EgoPack or HiERO, as `config.system` says.

    Attributes:
        centre, spread: The training features' mean and overall deviation, which scale the input.
        prototypes: Each task's mean feature for each action, `[tasks, P, C]`, which `pack` fills.
            They are the backpack that later models can learn from.
        backpack: The earlier model's necks and prototypes, if this one came from `for_new_task`.
        baselines: Simple baselines, fitted to the same videos.
        any_extractor: Set it to take features that seem to come from another extractor.
    """

    centre: Tensor
    spread: Tensor
    prototypes: Tensor
    any_extractor = False

    def __init__(self, config: Config) -> None:
        super().__init__()
        for names in (config.tasks, config.support):
            if unknown := [name for name in names if name not in TASKS]:
                raise InputError(f"Unknown task {listed(unknown)}. Choose from {listed(TASKS)}.")
            if len(set(names)) < len(names):
                raise InputError(f"A task is named twice among {listed(names)}.")
        self.config = config
        self.backbone = BACKBONES[config.system](config)
        kinds = TASKS | {"next": History} if config.scripts else TASKS
        self.tasks = nn.ModuleDict({name: kinds[name](config) for name in config.tasks})
        self.backpack = Backpack(config, self.task(config.tasks[0])) if config.support else None
        self.baselines = Baselines(config)
        self.signature = Signature(config.input_size) if config.signature else None
        self.register_buffer("centre", torch.zeros(config.input_size))
        self.register_buffer("spread", torch.ones(()))
        shape = (len(self.tasks), config.num_prototypes, config.width)
        self.register_buffer("prototypes", torch.zeros(shape))

    def task(self, name: str) -> Task:
        if name not in self.tasks:
            raise InputError(f"The model has no {name!r} task. It learned {listed(self.tasks)}.")
        return cast(Task, self.tasks[name])

    @cpu_by_default()
    def check(self, features: Features) -> None:
        """Raise if `features` are not of the kind that the model was trained with."""
        config, subject = self.config, f"{features.name}: the" if features.name else "The"
        if features.values.shape[1] != config.input_size:
            raise InputError(
                f"{subject} features have {features.values.shape[1]} channels, and the model takes "
                f"{config.input_size}. Use the extractor that it was trained with."
            )
        if self.any_extractor:
            return
        cause = difference(features, config.extractor, config.window)
        if not cause and self.signature and not (config.extractor and features.extractor):
            cause = self.signature.difference(features, self.centre.cpu(), self.spread.cpu())
        if cause:
            raise InputError(
                f"{subject} features {cause}. Use the extractor and window that the model was "
                "trained with, or insist with --any-extractor (model.any_extractor = True)."
            )

    @cpu_by_default()
    def nodes(self, features: Features) -> Tensor:
        """A video as the model's input: normalised features of each node, `[T, C]`, on the CPU."""
        config = self.config
        count = features.count(config.node_seconds)
        clips = config.clips_per_node
        x = features.resampled(config.node_seconds / clips, count * clips)
        return ((x - self.centre.cpu()) / self.spread.cpu()).view(count, -1)

    def _appends_nodes(self, task: str | None) -> bool:
        return self.config.system == "egopack" and task == "next" and not self.config.scripts

    def encode(self, batch: Sample, task: str | None = None, threads: bool = False) -> list[Nodes]:
        """The backbone's levels, as `task` needs them."""
        options: dict[str, Any] = {}
        if self._appends_nodes(task):
            options["future"] = self.config.future
        if self.config.system == "hiero":
            options["threads"] = threads or task == "narration"
        x = batch["x"].where(batch["mask"][..., None], 0)
        return self.backbone(Nodes.regular(x, batch["mask"], self.config.node_seconds), **options)

    def forward(self, name: str, batch: Sample) -> tuple[Tensor, list[Nodes]]:
        """A task's output, `[B, Q, outputs]`, and the backbone's levels."""
        task, levels = self.task(name), self.encode(batch, name)
        used = levels if task.all_levels else levels[:1]
        rows = task.align([nodes.with_x(task.neck(nodes.x)) for nodes in used], batch)
        if self.backpack is None:
            return task.score(task.head, rows, used), levels
        return self.backpack(task, rows, used, batch), levels

    def batch(self, samples: Sequence[Sample]) -> Sample:
        return {key: value.to(self.centre.device) for key, value in collate(samples).items()}

    @torch.no_grad()
    def pack(self, videos: Iterable[Video]) -> None:
        """Set the prototypes: each neck's mean output for each action, in each activity."""
        self.eval()
        groups = defaultdict(list)
        for video in videos:
            batch = self.batch([Action.question(self.nodes(video.features), video.actions)])
            nodes = self.encode(batch)[0]
            outputs = [nodes.with_x(self.task(name).neck(nodes.x)) for name in self.tasks]
            rows = torch.cat([span_mean(output, batch["spans"]) for output in outputs])
            for action, row in zip(video.actions, rows.unbind(1), strict=True):
                groups[parts(action), video.activity].append(row)
        self.prototypes = torch.stack([torch.stack(rows).mean(0) for rows in groups.values()], 1)
        self.config = replace(self.config, num_prototypes=len(groups))

    def for_new_task(self, task: str, *, backpack: bool = True, **changes: Any) -> TemporalModel:
        """A new model for `task`, with a copy of this backbone and, if `backpack`, its prototypes.

        `changes` are fields of the new model's config, such as its `actions`.
        """
        if backpack and not self.config.num_prototypes:
            raise InputError("This model has no prototypes yet. Train it, or call pack, first.")
        support = list(self.tasks) if backpack else []
        changes = {"scripts": []} | changes
        changes |= {"support": support, "support_prototypes": self.config.num_prototypes}
        model = TemporalModel(replace(self.config, tasks=[task], num_prototypes=0, **changes))
        model.backbone.load_state_dict(self.backbone.state_dict())
        model.signature = deepcopy(self.signature)
        model.centre.copy_(self.centre)
        model.spread.copy_(self.spread)
        if model.backpack is not None:
            model.backpack.prototypes.copy_(self.prototypes)
            for neck, name in zip(model.backpack.necks, support, strict=True):
                neck.load_state_dict(self.task(name).neck.state_dict())
            model.backbone.requires_grad_(not model._appends_nodes(task))
        return model

    def save_pretrained(
        self,
        folder: PathLike,
        *,
        training: dict[str, Any] | None = None,
        footprint: Mapping[str, Sequence[str]] | None = None,
        overwrite: bool = False,
    ) -> None:
        """Write the weights, the config and a model card, for `temporal.load` to read.

        Args:
            training: The training settings, kept in the config file as a record.
            footprint: Hashes of the training videos, by which evaluation finds leaked test videos.
        """
        write_folder(
            self.config,
            self.state_dict(),
            folder,
            training=training,
            footprint=footprint,
            overwrite=overwrite,
        )

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        """Upload the model with its prototypes, and return the commit's URL.

        Takes `private` (true by default, for a new repository), `token`, `revision`, `subfolder`.
        """
        return push_files(self.config, self.state_dict(), repo_id, **options)
