"""Long-video models over clip features: EgoPack, Hier-EgoPack and HiERO (Peirone et al.)."""

from pov_prompts.temporal.config import Config
from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.models.answers import predict
from pov_prompts.temporal.models.grounding import (
    candidates,
    enriched,
    ground,
    learn_procedure,
    localise,
    match_clips,
)
from pov_prompts.temporal.models.model import TemporalModel
from pov_prompts.temporal.models.storage import load, push_to_hub, save
from pov_prompts.temporal.segments import Segment
from pov_prompts.temporal.steps.finding import find_shared_steps, find_steps
from pov_prompts.temporal.tasks.samples import Video

__all__ = [
    "Config",
    "Features",
    "Segment",
    "TemporalModel",
    "Video",
    "candidates",
    "enriched",
    "find_shared_steps",
    "find_steps",
    "ground",
    "learn_procedure",
    "load",
    "localise",
    "match_clips",
    "predict",
    "push_to_hub",
    "save",
]
