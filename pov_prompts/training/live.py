"""Labelling a camera's frames as they arrive."""

import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.data.video.still import shows_nothing
from pov_prompts.data.video.timing import ROUNDING, on_screen
from pov_prompts.method.familiarity import familiarity
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.frames import TokenCache, digests_of
from pov_prompts.training.reading import runtime_for

ASSUMED_WINDOW = 3.0
"""Seconds, for a model that does not record how long its training clips were."""

SMOOTHING = 1 / 8
"""The time constant over which probabilities are averaged, as a share of the window."""


@dataclass(frozen=True)
class Answer:
    """What a `Stream` sees in its latest window.

    Attributes:
        time: The time of the frame that was pushed.
        label: The likeliest class, or None for "none of these".
        probability: That class's probability, smoothed over recent windows. 0 if there is no label.
        familiarity: From 0 to 1, how far the window looks like one known class, smoothed likewise.
        logits: `[K]`, the model's output for this window alone.
        clip: The window's frames, uint8 `[T, 3, H, W]`.
    """

    time: float
    label: str | None
    probability: float
    familiarity: float
    logits: Tensor = field(repr=False, compare=False)
    clip: Tensor = field(repr=False, compare=False)


class Stream:
    """Labels one camera's frames as they arrive, each time from a window of the latest ones.

    It holds one window of frames, and a frame-by-frame model encodes each of them once. The model
    stays on its device, and is put in eval mode. Several streams may share it.

    Args:
        view: The camera's name. None is a camera that the model has not seen.
        rate: Labels a second. A frame gets at most one.
        window: The seconds that a label looks back. By default, the length of a training clip.
        idle: Give no label to a window that is below the view's threshold for known actions, or in
            which nothing moves (unless the label is of a class that had still clips in training).
            False names an action for any picture.
        precision: `"float32"`, `"bfloat16"`, `"float16"` or `"auto"`.
    """

    def __init__(
        self,
        model: PromptedModel,
        view: str | None = None,
        rate: float = 5,
        *,
        window: float | None = None,
        idle: bool = True,
        precision: str = "float32",
    ) -> None:
        if (shape := model.preprocessing) is None or not model.classes:
            raise InputError("A stream needs a model wrapped with preprocessing= and classes=.")
        model.view_prompts.index(view)
        if window is None:
            window = shape.num_frames / shape.rate if shape.rate else shape.seconds
        self.window = ASSUMED_WINDOW if window is None else window
        if not (0 < rate < math.inf and 0 < self.window < math.inf):
            raise InputError(f"The rate ({rate}) and window ({self.window}) must be above 0.")
        self.model, self.view, self.rate, self.idle = model.eval(), view, rate, idle
        self._shape, self._classes = shape, model.classes
        self.runtime = runtime_for(model, precision)
        # Windows take their frames from one grid of ticks, and so share them. The grid is the
        # coarsest that has a training clip's spacing, and a new tick for each label.
        step = self.window / shape.num_frames
        ticks_per_step = math.ceil(step * rate)
        self._tick = step / ticks_per_step
        self._offsets = np.arange(1 - shape.num_frames, 1) * ticks_per_step
        self.reset()

    def reset(self) -> None:
        """Forget all frames, so that the clock may start again."""
        self._frames: deque[tuple[int, Tensor]] = deque()  # Each with the first tick that shows it.
        self._cache = TokenCache(self.model, 0)
        self._start = self._latest = self._answered = -math.inf
        self._due = -self._offsets[0] * self._tick  # Seconds from the start.
        self._smoothed: Tensor | None = None

    def push(self, frame: Any, seconds: float, *, answer: bool = True) -> Answer | None:
        """Take the next frame. Gives None until the first window is full, and between labels.

        Args:
            frame: RGB as uint8 `[H, W, 3]`, of any size: an array or a tensor.
            seconds: When it was taken, on any clock that does not go back.
            answer: False only stores the frame, which is quick. Use it to catch up.
        """
        elapsed = self._store(frame, float(seconds))
        if not answer or elapsed + ROUNDING < self._due:
            return None
        self._due += (math.floor((elapsed + ROUNDING - self._due) * self.rate) + 1) / self.rate
        ticks, frames = zip(*self._frames, strict=True)
        chosen = on_screen(np.array(ticks), self._window_ticks(elapsed))
        return self._answer(torch.stack([frames[index] for index in chosen]))

    def switch_to(self, view: str, latest: Answer) -> Answer:
        """Use another view from now on, and give the `latest` answer again under it."""
        self.model.view_prompts.index(view)
        self.view, self._smoothed = view, None
        return self._answer(latest.clip)

    def _window_ticks(self, elapsed: float) -> np.ndarray:
        return math.floor((elapsed + ROUNDING) / self._tick) + self._offsets

    def _store(self, frame: Any, seconds: float) -> float:
        """Keep the frame for as long as a window may show it. Gives the seconds since the first."""
        pixels = np.array(frame.cpu().numpy() if isinstance(frame, Tensor) else frame, order="C")
        if pixels.dtype != np.uint8 or pixels.shape[2:] != (3,) or not pixels.size:
            raise InputError(
                f"A frame must be RGB as uint8 [H, W, 3], not {pixels.dtype} {list(pixels.shape)}."
            )
        if not (math.isfinite(seconds) and seconds >= self._latest):
            raise InputError(
                f"A frame's time must be finite and not go back, but {seconds} s follows "
                f"{self._latest} s. Call reset() to start a new clock."
            )
        frames, self._latest = self._frames, seconds
        self._start = self._start if frames else seconds
        elapsed = seconds - self._start
        tick = max(0, math.ceil((elapsed - ROUNDING) / self._tick))
        if frames and frames[-1][0] == tick:  # No tick falls between the two.
            frames.pop()
        frames.append((tick, self._resized(pixels)))
        oldest = self._window_ticks(elapsed)[0]
        while len(frames) > 1 and frames[1][0] <= oldest:
            frames.popleft()
        return elapsed

    def _resized(self, pixels: np.ndarray) -> Tensor:
        """As for a training clip, which is shrunk as it is decoded, and then framed."""
        from pov_prompts.data.transforms import Transform, decoding_size  # It needs torchvision.

        size, crop = self._shape.size, self._shape.crop
        small = Transform().clip(pixels[None], decoding_size(pixels.shape[:2], size, crop=crop))
        return Transform(crop).clip(small.permute(0, 2, 3, 1).numpy(), size)[0]

    @torch.no_grad()
    def _answer(self, clip: Tensor) -> Answer:
        model, time = self.model, self._latest
        # A frame is next used one step later, when about one window of others has been used.
        self._cache.capacity = len(self._frames) + 2 * len(clip)
        with self.runtime.autocast():
            inputs = self._shape(self.runtime.to_device(clip[None]))
            raw = self._cache.read_raw(inputs, [self.view], digests_of(clip[None]), describe=False)
            logits = model.correct(raw, self.view).outputs[0].cpu()
        if not logits.isfinite().all():
            raise InputError(f"The model's output at {time:g} s is not finite, on {self.runtime}.")
        values = torch.cat([logits.softmax(0), familiarity(logits[None])])
        if self._smoothed is not None:
            kept = math.exp((self._answered - time) / (SMOOTHING * self.window))
            values = values.lerp(self._smoothed, kept)
        shares, score = values[:-1], values[-1]
        label = self._classes[int(shares.argmax())]
        if self.idle and shows_nothing(clip, label in self._shape.still):
            self._smoothed = None
            return Answer(time, None, 0.0, float(score), logits, clip)
        self._smoothed, self._answered = values, time
        if self.idle and model.refuses(score, self.view):
            return Answer(time, None, 0.0, float(score), logits, clip)
        return Answer(time, label, float(shares.max()), float(score), logits, clip)
