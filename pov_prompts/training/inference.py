"""Running a model over a data set, on every process."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from accelerate.utils import gather_object
from torch import Tensor
from torch.utils.data import DataLoader

from pov_prompts.data.dataset import ClipDataset
from pov_prompts.errors import InputError
from pov_prompts.progress import track
from pov_prompts.training.runtime import Runtime
from pov_prompts.wrapper import PromptedModel

BATCH_PIXELS = 2**21
"""About how many pixels go through the model at once."""


@dataclass
class Outputs:
    """A row for each clip, in the data set's order, on the CPU.

    Attributes:
        features: `[N, D]`, the classifier's input.
        probabilities: `[N, K]`.
        unprompted: The same from the backbone alone, if asked for.
    """

    features: Tensor
    probabilities: Tensor
    unprompted: Tensor | None = None


def model_input(model: PromptedModel, clips: Tensor) -> Tensor:
    """Normalise uint8 `[B, T, 3, H, W]` clips as the model's backbone expects."""
    if model.preprocessing is None:
        raise InputError("This adapter has no preprocessing. Wrap with preprocessing=.")
    return model.preprocessing(clips)


def classify(model: PromptedModel, features: Tensor) -> Tensor:
    """Logits, in float32 even under autocast, where close classes would tie."""
    classifier = model.host.classifier
    with torch.autocast(features.device.type, enabled=False):
        return features.float() if classifier is None else classifier(features.float())


@torch.no_grad()
def infer(
    model: PromptedModel,
    clips: ClipDataset,
    views: Sequence[str | None],
    runtime: Runtime,
    *,
    unprompted: bool = False,
) -> Outputs:
    """Run each clip once, with its view's prompts, and leave the model in eval mode."""
    model.to(runtime.device).eval()
    pixels = clips.num_frames * clips.size[0] * clips.size[1]
    # Whole batches are dealt out, so that results do not depend on the number of processes.
    batches = torch.arange(len(clips)).split(min(64, max(1, BATCH_PIXELS // pixels)))
    mine = [batch.tolist() for batch in batches[runtime.rank :: runtime.world]]
    loader = DataLoader(clips, batch_sampler=mine, num_workers=runtime.workers)
    results = []
    for batch in track(loader, "predicting", len(mine)) if runtime.rank == 0 else loader:
        inputs = model_input(model, batch["clip"].to(runtime.device))
        with runtime.autocast():
            features = model.features(inputs, [views[index] for index in batch["index"]])
            columns = [features.float(), classify(model, features).softmax(1)]
            if unprompted:
                with model.prompts_disabled():
                    columns.append(classify(model, model.features(inputs)).softmax(1))
        results.append([batch["index"], *(column.cpu() for column in columns)])
    indices, *columns = (torch.cat(parts) for parts in zip(*gather_object(results), strict=True))
    return Outputs(*(column[indices.argsort()] for column in columns))
