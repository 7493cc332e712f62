"""Recognising which camera filmed some clips, from the look of its pictures.

Axes: `N` clips, `A` values of a clip's appearance.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.method import motion
from pov_prompts.method.corrections import Appearance
from pov_prompts.method.pooling import ROWS
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.cache import prompts_key
from pov_prompts.training.feed import Items
from pov_prompts.training.items import inputs_of
from pov_prompts.training.reading import Chosen, read, runtime_for
from pov_prompts.training.ridge import moments
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.stages import modes_kept

FEWEST_CLIPS, MOST_CLIPS, SAMPLE = 12, 64, 12
"""A camera's appearance is learned from this many clips, and footage is judged on a sample."""

COMPONENTS = 16

FOLDS, RECOGNISED = 4, 0.99
"""A camera's `limit` is cross-validated, so that this share of its held-out clips is within it."""

FAR = 4.0
"""The distance over which footage is surely not a camera's."""

SIGNIFICANT = 3.0
"""The standard deviations by which footage must lie towards another camera to be taken for it."""


def looks_of(descriptors: Tensor) -> Tensor:
    """`[N, A]`: the start of each descriptor, which is the mean patch token over the whole clip.

    It depends on the background and the angle far more than on the action.
    """
    return descriptors[:, : max(0, descriptors.shape[1] - motion.SIZE) // ROWS]


def spread_over(count: int, most: int) -> list[int]:
    """At most `most` indices below `count`, evenly spaced."""
    return [n * count // min(count, most) for n in range(min(count, most))]


def read_looks(model: PromptedModel, clips: Chosen, runtime: Runtime) -> Tensor:
    """Every camera is read under the joint prompt, so that one pass serves to compare them all."""
    descriptors = read(model, clips, None, runtime, describe=True, raw=True).descriptors
    assert descriptors is not None
    return looks_of(descriptors)


def appearance_of(
    model: PromptedModel, view: str, clips: Chosen, descriptors: Tensor | None, runtime: Runtime
) -> Appearance | None:
    """The look of a camera's clips. None if they are too few, or not of a known video model.

    Args:
        descriptors: Those of `clips` under the view's own prompts, which may save reading them.
    """
    if model.is_opaque or "T" not in model.host.layout or len(clips) < FEWEST_CLIPS:
        return None
    if descriptors is not None and prompts_key(model, view) == prompts_key(model, None):
        looks = looks_of(descriptors)
    else:
        some = [clips.indices[place] for place in spread_over(len(clips), MOST_CLIPS)]
        looks = read_looks(model, Chosen(clips.clips, some), runtime)
    return fitted_appearance(looks) if looks.shape[1] else None


def fitted_appearance(looks: Tensor) -> Appearance:
    # Neighbouring clips often share a take, so each fold is one stretch of them.
    folds = looks.tensor_split(FOLDS)
    errors = [
        _gaussian(torch.cat(folds[:n] + folds[n + 1 :])).reconstruction_error(held_out)
        for n, held_out in enumerate(folds)
    ]
    return _gaussian(looks, torch.cat(errors).quantile(RECOGNISED))


def _gaussian(looks: Tensor, limit: Tensor | float = 0.0) -> Appearance:
    mean, deviation = moments(looks)
    # A new clip lies this much further from a sample's mean than the sample's own clips do.
    inflation = ((len(looks) + 1) / (len(looks) - 3)) ** 0.5
    _, sizes, axes = torch.linalg.svd((looks - mean) / len(looks) ** 0.5, full_matrices=False)
    components = (sizes[:, None] * axes)[: min(COMPONENTS, len(looks) - 1, len(mean) // 2)]
    return Appearance(mean, deviation * inflation, components * inflation, limit)


def appearances(model: PromptedModel) -> dict[str, Appearance]:
    views = model.view_prompts.items()
    return {name: view.appearance for name, view in views if view.appearance is not None}


def _distance(looks: Tensor, camera: Appearance) -> float:
    return ((looks - camera.mean) / camera.deviation).square().mean(1).median().item()


def _favours(looks: Tensor, camera: Appearance, over: Appearance) -> bool:
    """Whether the median clip is clearly on `camera`'s side, along the line between the two.

    Cameras that stand somewhere else in each take overlap along that line, so neither is favoured.
    """
    line = (camera.mean - over.mean) / (camera.deviation.square() + over.deviation.square())
    place, start, end = (looks @ line).median(), over.mean @ line, camera.mean @ line
    near, far = over.deviation_along(line), camera.deviation_along(line)
    are_distinct = end - start > SIGNIFICANT * (near + far) / 2
    return bool(
        are_distinct and (place - start) / near > ((end - place) / far).clamp_min(SIGNIFICANT)
    )


@dataclass(frozen=True)
class CameraCheck:
    """Whether some footage is from the camera that it is said to be. `str()` gives it in words.

    Attributes:
        view: The name that it was given, if any.
        distances: To each known camera: the median clip's mean squared z-score. A camera's own
            footage is at about 1.
        looks_like: Another known camera that the footage looks like. With no `view`, the one known
            camera that it is clearly from. None if there is no such camera.
    """

    view: str | None
    distances: Mapping[str, float]
    looks_like: str | None

    @classmethod
    def of(cls, model: PromptedModel, looks: Tensor, view: str | None) -> CameraCheck:
        known = appearances(model)
        for camera in known.values():
            camera.check(A=looks.shape[1])
        looks = looks.to(model.view_prompts.device)
        distances = {name: _distance(looks, camera) for name, camera in known.items()}
        if view in known:
            rivals, near = [view], [name for name in known if distances[name] < FAR]
        else:  # The footage may be from an unknown camera, so being the nearest is not enough.
            rivals = list(known)
            near = [n for n, c in known.items() if c.reconstruction_error(looks).median() < c.limit]
        costs = {name: distances[name] + 2 * known[name].deviation.log().mean() for name in known}
        found = (
            name
            for name in sorted(near, key=lambda name: float(costs[name]))  # The likeliest first.
            if name != view
            and all(_favours(looks, known[name], known[r]) for r in rivals if r != name)
        )
        return cls(view, distances, next(found, None))

    @property
    def swapped(self) -> bool:
        """Whether the footage looks like another known camera's, and not like the named one's."""
        return self.view in self.distances and self.looks_like is not None

    @property
    def moved(self) -> bool:
        """Whether it looks neither like the named camera's nor like another known one's."""
        return not self.looks_like and self.distances.get(self.view or "", 0) >= FAR

    @property
    def ok(self) -> bool:
        return not (self.swapped or self.moved)

    def __str__(self) -> str:
        if self.swapped:
            return (
                f"The footage given as {self.view!r} looks like that of {self.looks_like!r}. Check "
                "whether the cameras' names are swapped."
            )
        if self.moved:
            return (
                f"The footage given as {self.view!r} looks unlike that of any known camera. It may "
                "have moved, or its scene or light may have changed. Put it back, or adapt to it "
                "as a new camera."
            )
        if self.looks_like:
            return f"The footage looks like that of {self.looks_like!r}."
        return "The footage is not clearly that of one known camera."


def check_sample(
    model: PromptedModel, clips: Chosen, view: str | None, runtime: Runtime
) -> CameraCheck:
    sample = [clips.indices[place] for place in spread_over(len(clips), SAMPLE)]
    return CameraCheck.of(model, read_looks(model, Chosen(clips.clips, sample), runtime), view)


def check_camera(
    model: PromptedModel, clips: Items, view: str | None = None, *, precision: str = "float32"
) -> CameraCheck:
    """Compare a sample of one camera's clips with the cameras that the model knows.

    Args:
        clips: A tensor `[N, ...]` of the model's inputs, or a map-style `Dataset` of them.
        view: The camera that they are said to be from.
    """
    model.view_prompts.index(view)
    if not appearances(model):
        raise InputError("This model has no record of its cameras. Train or adapt it to make one.")
    clips = inputs_of(model, clips, precision=precision)
    every = Chosen(clips, range(len(clips)))
    with modes_kept(model):
        return check_sample(model, every, view, runtime_for(model, precision))
