"""Class probabilities for a manifest's clips."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.method.familiarity import familiarity
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.appearance import looks_of
from pov_prompts.training.reading import Chosen, Inputs, read
from pov_prompts.training.runtime import Runtime

if TYPE_CHECKING:
    from pov_prompts.data.dataset import ClipDataset


@dataclass
class Outputs:
    """A row for each clip, in the data set's order, on the CPU.

    Attributes:
        indices: `[N]`, the clips that were read.
        features: `[N, D]`, the classifier's input.
        probabilities: `[N, K]`.
        familiarity: `[N]`, how far each clip looks like one known class.
        unprompted: The same from the backbone alone, if asked for.
        looks: `[N, A]`, what tells cameras apart, if asked for.
    """

    indices: Tensor
    features: Tensor
    probabilities: Tensor
    familiarity: Tensor
    unprompted: Tensor | None = None
    looks: Tensor | None = None


def _preprocessing(model: PromptedModel) -> Preprocessing:
    if model.preprocessing is None:
        raise InputError("This adapter has no preprocessing. Wrap with preprocessing=.")
    return model.preprocessing


def model_input(model: PromptedModel, clips: Tensor) -> Tensor:
    """Normalise uint8 `[B, T, 3, H, W]` clips as the model's backbone expects."""
    return _preprocessing(model)(clips)


def infer(
    model: PromptedModel,
    clips: ClipDataset,
    views: Sequence[str | None],
    runtime: Runtime,
    *,
    unprompted: bool = False,
    looks: bool = False,
    skip_bad: bool = False,
) -> Outputs:
    """Run each clip once, with its view's prompts, and leave the model in eval mode."""
    every = Chosen(Inputs(clips, _preprocessing(model)), range(len(clips)))
    found = read(
        model, every, views, runtime, describe=looks, unprompted=unprompted, skip_bad=skip_bad
    )
    plain = None if found.unprompted is None else found.unprompted.softmax(1)
    seen = looks_of(found.descriptors) if looks and found.descriptors is not None else None
    logits = found.outputs
    return Outputs(
        found.indices, found.features, logits.softmax(1), familiarity(logits), plain, seen
    )
