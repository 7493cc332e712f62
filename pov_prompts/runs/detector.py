"""An open-vocabulary detector from transformers, asked for hands and objects."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.hands import Candidates
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime

with naming_extras():
    from torchvision.ops import box_convert

FAMILIES = ("owlvit", "owlv2")
"""The supported detectors. They give every box a score for every text query."""


class Detector:
    """Loads `name`, a repository on the Hub or a folder, on the runtime's device.

    Attributes:
        size: The height and width at which it takes frames.
        version: The name of its folder, which for a model from the Hub is the commit.
    """

    @naming_extras()
    def __init__(self, name: str, runtime: Runtime) -> None:
        from transformers import AutoConfig, AutoModelForZeroShotObjectDetection, AutoProcessor
        from transformers.utils import cached_file

        try:
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"The detector {name!r} cannot be loaded: {error}") from None
        if config.model_type not in FAMILIES:
            raise InputError(
                f"{name} is a {config.model_type!r} model. Detectors are {listed(FAMILIES)}."
            )
        self._processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        self._model = AutoModelForZeroShotObjectDetection.from_pretrained(
            name, trust_remote_code=False, weights_only=True, dtype=torch.float32
        )
        self.size: tuple[int, int] = (config.vision_config.image_size,) * 2
        self.version = Path(cached_file(name, "config.json")).parent.name
        noise = np.random.default_rng(0).integers(0, 256, (*self.size, 3), np.uint8)
        place(self._model, runtime, lambda _: self._outputs(noise, ()).logits)

    def _outputs(self, pixels: np.ndarray, nouns: Sequence[str]) -> Any:
        queries = ["a hand", "an object", *(f"a {noun}" for noun in nouns)]
        inputs = self._processor(
            text=[queries], images=[pixels], truncation=True, return_tensors="pt"
        )
        return self._model(**inputs.to(self._model.device))

    @torch.inference_mode()
    def __call__(self, pixels: np.ndarray, nouns: Sequence[str]) -> Candidates:
        """Search uint8 `[H, W, 3]` pixels for hands, and for objects in general and by name."""
        outputs = self._outputs(pixels, nouns)
        corners = box_convert(outputs.pred_boxes[0], "cxcywh", "xyxy").clamp(0, 1)
        scores = outputs.logits[0].sigmoid().cpu().numpy()
        return Candidates(corners.cpu().numpy(), scores[:, 0], scores[:, 1:].max(1))
