"""Running a model over a data set, on every process."""

from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.progress import track
from pov_prompts.kernels.int8 import Int8Layers
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import feed
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.streams import side_by_side

if TYPE_CHECKING:
    from pov_prompts.data.dataset import ClipDataset

BATCH_PIXELS = 2**21
"""About how many pixels go through the model at once. A CPU's core takes a quarter of that."""


@dataclass
class Outputs:
    """A row for each clip, in the data set's order, on the CPU.

    Attributes:
        indices: `[N]`, the clips that were read.
        features: `[N, D]`, the classifier's input.
        probabilities: `[N, K]`.
        unprompted: The same from the backbone alone, if asked for.
    """

    indices: Tensor
    features: Tensor
    probabilities: Tensor
    unprompted: Tensor | None = None


def model_input(model: PromptedModel, clips: Tensor) -> Tensor:
    """Normalise uint8 `[B, T, 3, H, W]` clips as the model's backbone expects."""
    if model.preprocessing is None:
        raise InputError("This adapter has no preprocessing. Wrap with preprocessing=.")
    return model.preprocessing(clips)


def infer(
    model: PromptedModel,
    clips: "ClipDataset",
    views: Sequence[str | None],
    runtime: Runtime,
    *,
    unprompted: bool = False,
    skip_bad: bool = False,
) -> Outputs:
    """Run each clip once, with its view's prompts, and leave the model in eval mode."""
    place(model, runtime).eval()
    on_cpu = runtime.device.type == "cpu"
    size = min(64, BATCH_PIXELS // (clips.num_frames * clips.size[0] * clips.size[1]))
    # Whole batches are dealt out, so that results do not depend on the number of processes.
    batches = torch.tensor(clips.decoding_order()).split(max(1, size // 4 if on_cpu else size))
    mine = [[(i, 0) for i in batch.tolist()] for batch in batches[runtime.rank :: runtime.world]]
    kernels = Int8Layers() if runtime.int8 else nullcontext()
    switch = nullcontext if model._prompts_on() else model.prompts_disabled  # For other threads.

    def run(batch: dict[str, Any]) -> list[Tensor]:
        # A copy: each tensor that is kept from a worker holds a file descriptor.
        inputs, indices = model_input(model, batch["clip"]), batch["index"].tolist()
        with torch.no_grad(), runtime.autocast(), kernels, switch():
            features, logits = model.features_and_logits(inputs, [views[i] for i in indices])
            columns = [features, logits.softmax(1)]
            if unprompted:
                with model.prompts_disabled():
                    columns.append(model.features_and_logits(inputs)[1].softmax(1))
        return [torch.tensor(indices), *(column.cpu() for column in columns)]

    # With few batches, cores would idle while the last ones finish; but int8 has no other threads.
    streams = len(mine) if runtime.int8 else len(mine) // 4 if on_cpu else 1
    with closing(side_by_side(run, feed(clips, mine, runtime, skip_bad=skip_bad), streams)) as done:
        results = list(track(done, "predicting", len(mine)) if runtime.rank == 0 else done)
    if not (results := runtime.gather(results)):
        raise InputError("None of the clips can be read.")
    columns = [torch.cat(parts) for parts in zip(*results, strict=True)]
    order = columns[0].argsort()
    return Outputs(*(column[order] for column in columns))
