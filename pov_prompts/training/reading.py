"""Running a model over inputs that are ready for it: a tensor of them, or a map-style data set."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.progress import track
from pov_prompts.model.prompted import PromptedModel, Reading
from pov_prompts.training.feed import Items, feed
from pov_prompts.training.inference import BATCH_PIXELS
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime


@dataclass
class Chosen:
    """Item i is `{"clip": clips[indices[i]], "index": i}`."""

    clips: Items
    indices: Sequence[int]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"clip": self.clips[self.indices[index]], "index": index}


def count_items(clips: Any, name: str) -> int:
    if not (hasattr(clips, "__len__") and hasattr(clips, "__getitem__")):
        raise InputError(
            f"{name} must be a tensor or a map-style Dataset, not a {type(clips).__name__}. "
            "For a DataLoader, pass its .dataset."
        )
    if not len(clips):
        raise InputError(f"{name} is empty.")
    return len(clips)


def runtime_for(model: PromptedModel, precision: str = "float32", workers: int = 0) -> Runtime:
    """A runtime that leaves the model on its device."""
    weight = next(model.parameters(), torch.empty(0))
    return Runtime(precision, workers, device=weight.device)


@torch.no_grad()
def read(
    model: PromptedModel,
    clips: Chosen,
    view: str | Sequence[str] | None,
    runtime: Runtime,
    *,
    describe: bool = False,
) -> Reading:
    """One row for each clip, on the CPU and on every process. The model is left in eval mode."""
    place(model, runtime).eval()
    first = clips[0]["clip"]
    if model.host.widths and not isinstance(first, Tensor):
        raise InputError(f"Each item must be one input of the model, not a {type(first).__name__}.")
    size = min(64, max(1, 3 * BATCH_PIXELS // first.numel())) if isinstance(first, Tensor) else 8
    batches = torch.arange(len(clips)).split(size)[runtime.rank :: runtime.world]
    loader = feed(clips, [[(i, 0) for i in batch.tolist()] for batch in batches], runtime)
    results = []
    for batch in track(loader, "reading", len(batches)) if runtime.rank == 0 else loader:
        indices = batch["index"].tolist()
        views = view if view is None or isinstance(view, str) else [view[i] for i in indices]
        with runtime.autocast():
            reading = model.read(batch["clip"], views, describe=describe)
        if len(broken := (~reading.outputs.isfinite().all(1)).nonzero()):
            number = clips.indices[indices[broken[0, 0]]]
            raise InputError(f"The model's output for item {number} is not finite.")
        results.append(
            (indices[0], [part.cpu() for part in reading[: 2 + describe] if part is not None])
        )
    ordered = [parts for _, parts in sorted(runtime.gather(results), key=lambda pair: pair[0])]
    features, outputs, *descriptors = (torch.cat(parts) for parts in zip(*ordered, strict=True))
    return Reading(features, outputs, descriptors[0] if describe else None)
