"""Long videos made by joining a manifest's clips: real frames, with artificial cuts and clocks."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import av
import numpy as np

from pov_prompts.data.manifest import Manifest
from pov_prompts.data.video.opening import open_video
from pov_prompts.data.video.releases import ONE_THREAD


@cache
def frames_of(path: Path) -> tuple[np.ndarray, float]:
    with open_video(path) as video:
        return np.stack([f.pixels for f in video.frames_between(0, video.duration)]), video.fps


class Scene:
    """Events end to end, as each camera saw them. After each, the picture stays for its `pause`."""

    def __init__(self, manifest: Manifest, events: Sequence[str], pauses: Sequence[float] = ()):
        self.rows = {(row.event, row.view): row for row in manifest.rows}
        self.events, self.parts, self.labels = list(events), [], []
        for number, event in enumerate(events):
            row = self.rows[event, manifest.views[0]]
            frames, self.fps = frames_of(row.video)
            held = round(pauses[number] * self.fps) if len(pauses) else 0
            self.parts += [(number, min(i, len(frames) - 1)) for i in range(len(frames) + held)]
            self.labels += [row.label] * len(frames) + [None] * held
        self.duration = len(self.parts) / self.fps

    def film(
        self,
        path: Path,
        view: str,
        start: float = 0.0,
        seconds: float = np.inf,
        fps: int | None = None,
        drift: float = 0.0,
    ) -> np.ndarray:
        """Record the nearest frame at each tick of a camera's clock. Gives each frame's clip."""
        fps = fps or round(self.fps)
        ticks = np.arange(0, min(seconds, self.duration), 1 / fps)
        shown = np.rint((start + ticks * (1 + drift)) * self.fps).astype(int)
        parts = [self.parts[index] for index in shown[shown < len(self.parts)]]
        clips = [frames_of(self.rows[event, view].video)[0] for event in self.events]
        write(path, [clips[clip][min(i, len(clips[clip]) - 1)] for clip, i in parts], fps)
        return np.array([clip for clip, _ in parts])


def write(path: Path, frames: Sequence[np.ndarray], fps: int) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", fps, {"crf": "18", "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.thread_count = 1
        scaler = av.video.reformatter.VideoReformatter()
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            container.mux(stream.encode(scaler.reformat(frame, format="yuv420p", **ONE_THREAD)))
        container.mux(stream.encode())


def events_of(manifest: Manifest, people: Sequence[str] | None = None) -> list[str]:
    rows = [row for row in manifest.rows if not people or row.extra["subject"] in people]
    return list(dict.fromkeys(str(row.event) for row in rows))
