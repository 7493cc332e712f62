"""Telling whether features come from the extractor that a model was trained with.

Files from `pov-prompts features` name their extractor. Other files do not, so their statistics are
compared: most of the variance lies in a few principal components, which differ from one extractor
to another.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pov_prompts._utils.errors import InputError
from pov_prompts.temporal.clustering import SAMPLE, even_indices
from pov_prompts.temporal.features.rows import Features

MOST_DIRECTIONS = 32
MOST_RESCALING = 5
CLEAR_LEAD = 0.2


def difference(features: Features, extractor: str | None, window: float | None) -> str | None:
    """How the features' recorded origin differs from the given one, where both are known."""
    if extractor and features.extractor and features.extractor != extractor:
        return f"come from another run's backbone ({features.extractor}, not {extractor})"
    if window and features.window and features.window != window:
        return f"were extracted with --window {features.window:g}, not {window:g}"
    return None


def shared_origin(videos: Sequence[Features]) -> tuple[str | None, float | None]:
    """The extractor and window of videos that are to be used together. Raises if they differ."""
    extractor, window = None, None
    for number, features in enumerate(videos, 1):
        found, wanted = features.values.shape[1], videos[0].values.shape[1]
        cause = difference(features, extractor, window)
        if cause or found != wanted:
            cause = cause or f"have {found} channels, not {wanted}"
            raise InputError(
                f"The features of {features.name or f'video {number}'} {cause}, unlike those "
                "before. Extract all videos in the same way."
            )
        extractor, window = extractor or features.extractor, window or features.window
    return extractor, window


def _sample(features: Features, most: int = SAMPLE) -> Tensor:
    return features.rows(even_indices(len(features.times), most).numpy())


class Signature(nn.Module):
    """The principal components of the training features, for recognising another extractor's.

    Attributes:
        directions: Their principal directions, `[C, count]`.
        usual: The share of a new video's variance that lies in those.
    """

    directions: Tensor
    usual: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        count = min(MOST_DIRECTIONS, (channels + 1) // 2)
        self.register_buffer("directions", torch.zeros(channels, count))
        self.register_buffer("usual", torch.zeros(()))

    def fit(self, videos: Sequence[Features], centre: Tensor) -> None:
        rows = torch.cat([_sample(video, SAMPLE // len(videos) + 2) for video in videos]) - centre
        first, second = rows.tensor_split(2)
        self._fit_directions(first)
        # Measured on held-out rows, since the rows that were fitted would overestimate it.
        self.usual.fill_(self._share(second))
        self._fit_directions(rows)

    def _fit_directions(self, rows: Tensor) -> None:
        found = torch.svd_lowrank(rows, min(self.directions.shape[1], len(rows)), niter=4)[2]
        self.directions[:, : found.shape[1]] = found

    def _share(self, rows: Tensor) -> float:
        inside = (rows @ self.directions.cpu()).square().sum()
        return float(inside / rows.square().sum().clamp(min=1e-30))

    def difference(self, features: Features, centre: Tensor, deviation: Tensor) -> str | None:
        """How `features` differ from training's, which had that mean and overall deviation."""
        rows = _sample(features)
        scale = float(rows.square().mean() / (centre.square().mean() + deviation**2)) ** 0.5
        if not 1 / MOST_RESCALING < scale < MOST_RESCALING:
            return f"are {scale:.2g} times the size of the training features"
        # Centre both ways and keep the better fit. A new camera shifts the features from the
        # training mean, and a short clip hardly varies around its own mean.
        share = max(self._share(rows - centre), self._share(rows - rows.mean(0)))
        chance = self.directions.shape[1] / len(self.directions)
        lead = float(self.usual) - chance
        if lead > CLEAR_LEAD and share < chance + lead / 3:
            return (
                f"vary in other directions than the training features ({share:.0%} of their "
                f"variance is in the main ones, where {float(self.usual):.0%} is usual and "
                f"{chance:.0%} is chance)"
            )
        return None
