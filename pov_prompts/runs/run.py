"""A run: a wrapped model that labels clips, with a record of how it was trained."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.files import PathLike, new_files, read_json
from pov_prompts.adapters.folder import FILES
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.manifest import Row
from pov_prompts.data.transforms import Augmentation
from pov_prompts.model.load import load_pretrained
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.model.save import write_model
from pov_prompts.runs.settings import Settings
from pov_prompts.training.reading import Inputs
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.stages import Stages

RECORDS = ("settings", "metrics", "footprint")
RUN_FILES = (*(f"{record}.json" for record in RECORDS), *FILES)


def read_record(folder: Path, record: str) -> dict[str, Any]:
    """One of a run's `RECORDS`, which is empty if the folder has none."""
    path = folder / f"{record}.json"
    entries = read_json(path) if path.is_file() else {}
    for name, entry in entries.items():
        if record == "footprint":
            sound = isinstance(entry, list) and all(isinstance(item, str) for item in entry)
        else:
            sound = isinstance(entry, dict) or name not in ("train", "scores")
        if not sound:
            raise InputError(f"{path} is not a run's {record}: see {name!r}. Mend or delete it.")
    return entries


@dataclass
class Run:
    """The records stay in the local folder; a run from the Hub has none.

    Attributes:
        settings: Those of `train`, and of `adapt` for each added view.
        metrics: Each stage's losses, and any scores.
        footprint: Hashes of the clips, events and recordings that it learned from, to find leaks.
    """

    model: PromptedModel
    settings: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    footprint: dict[str, list[str]] = field(default_factory=dict)

    @classmethod
    def load(cls, source: PathLike, **hub_options: Any) -> Run:
        model = load_pretrained(source, **hub_options)
        folder = Path(source, hub_options.get("subfolder") or "")
        run = cls(model, **{record: read_record(folder, record) for record in RECORDS})
        if run.settings.get("train", {}).get("flip") is True:  # Older configs do not hold it.
            model.preprocessing = replace(run.preprocessing, flip=True)
        return run

    def save(self, folder: PathLike, *, overwrite: bool = False) -> None:
        with new_files(folder, RUN_FILES, overwrite=overwrite) as staging:
            write_model(self.model, staging, self.metrics.get("scores"))
            for record in RECORDS:
                text = json.dumps(getattr(self, record), indent=1)
                (staging / f"{record}.json").write_text(text + "\n", encoding="utf-8")

    @property
    def preprocessing(self) -> Preprocessing:
        assert self.model.preprocessing is not None  # Loading and training both give it one.
        return self.model.preprocessing

    @property
    def classes(self) -> list[str]:
        if not self.model.classes:
            raise InputError("This adapter has no class names. Wrap with classes= before saving.")
        return self.model.classes

    def clips(self, rows: Sequence[Row], **options: Any) -> ClipDataset:
        return ClipDataset(
            rows,
            self.preprocessing.num_frames,
            self.preprocessing.size,
            crop=self.preprocessing.crop,
            rate=self.preprocessing.rate,
            **options,
        )

    def inputs(self, rows: Sequence[Row], **options: Any) -> Inputs:
        """The rows' clips as the model takes them. `options` go to `ClipDataset`."""
        return Inputs(self.clips(rows, **options), self.preprocessing)

    def augmentation(self, settings: Settings) -> Augmentation:
        return Augmentation(
            flip=self.preprocessing.flip if settings.flip is None else settings.flip,
            min_scale=settings.min_scale,
            rotation=180,
            foreshortening=0.5,
            warp_share=settings.simulated_views,
            close_up_share=0.5,
        )

    def stages(self, settings: Settings, runtime: Runtime, checkpoints: Path | None) -> Stages:
        """Training stages with these settings. Each writes its losses into `metrics`."""
        self.model.gradient_checkpointing = settings.checkpointing
        return Stages(runtime, settings.tuning(), checkpoints, self.metrics)

    def remember(self, learned: Mapping[str, Sequence[str]]) -> None:
        """Add these hashes to the record of what the run has learned from."""
        for kind, hashes in learned.items():
            self.footprint[kind] = sorted({*self.footprint.get(kind, ()), *hashes})

    def views_of(self, rows: Sequence[Row]) -> list[str | None]:
        """Each row's prompts: its own view's, or None (the joint prompt) for an unseen camera."""
        known = set(self.model.views)
        return [row.view if row.view in known else None for row in rows]
