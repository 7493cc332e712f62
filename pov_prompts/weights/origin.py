"""Where a backbone came from, which lets an adapter name its base and hold only what changed."""

from dataclasses import dataclass

from torch import nn

from pov_prompts.adapters.config import Base
from pov_prompts.hosts.registry import without_peft
from pov_prompts.preprocessing import Preprocessing
from pov_prompts.weights.snapshot import Snapshot

ATTRIBUTE = "pov_prompts_origin"


@dataclass(frozen=True)
class Origin:
    """What `load_backbone` notes on a model. `snapshot` is of the weights that `base` gives."""

    base: Base
    preprocessing: Preprocessing
    classes: list[str] | None
    snapshot: Snapshot


def origin_of(backbone: nn.Module) -> Origin | None:
    return getattr(without_peft(backbone), ATTRIBUTE, None)
