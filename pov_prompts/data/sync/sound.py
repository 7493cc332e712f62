"""How loud a video's sound is over time, in a few bands of pitch."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.sync.traces import RATE, trace
from pov_prompts.data.video.file import open_container, picture_streams

with naming_extras():
    import av

SAMPLE_RATE = 8000
BAND_EDGES = (100, 250, 450, 700, 1050, 1500, 2100, 2900, 3800)
"""In hertz. Below them lie wind and hum."""

ALIKE = 0.5
"""Channels whose traces correlate so well hold the same sound, and are averaged."""

_HOP = SAMPLE_RATE // RATE
_QUIETEST = 1e-6
_TAIL = 5 * av.time_base


def sound_traces(path: Path, start: float, end: float) -> list[np.ndarray]:
    """A trace for each different sound in the file's tracks and channels.

    Channels are never mixed as waves, since one may cancel or drown another. `start` and `end` are
    seconds from the first picture.
    """
    with open_container(path) as container:
        tracks = [stream.index for stream in container.streams.audio if stream.codec_context]
        origin = _first_picture(container) if tracks else 0.0
    alike: list[list[np.ndarray]] = []
    for track in tracks:
        for levels in _levels(path, track, origin + start, origin + end):
            if (new := trace(levels, scales=(0.06, 0.3), memory=2.0)).any():
                if not (group := next((g for g in alike if _likeness(g[0], new) > ALIKE), [])):
                    alike.append(group)
                group.append(new)
    return [np.mean(group, 0) for group in alike]


def sound_end(path: Path) -> float:
    """When the sound stops, in seconds from the first picture. 0 if that cannot be read."""
    with suppress(av.FFmpegError), open_container(path) as container:
        origin = _first_picture(container)
        container.seek((container.start_time or 0) + max((container.duration or 0) - _TAIL, 0))
        packets = container.demux(*container.streams.audio)
        ends = (float((p.pts + (p.duration or 0)) * p.time_base) for p in packets if p.pts)
        return max(ends, default=origin) - origin
    return 0.0


def _likeness(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.vdot(first, second) / np.linalg.norm(first) / np.linalg.norm(second))


def _first_picture(container: av.container.InputContainer) -> float:
    """When the first picture is shown, on the clock of the file's sound."""
    stream = picture_streams(container)[0]
    if container.format.name != "avi":
        return next(container.decode(stream)).time or 0.0
    # AVI stores no presentation times, and FFmpeg's guess is a frame late for H.264.
    ticks = next((packet.dts for packet in container.demux(stream) if packet.is_keyframe), 0)
    return float((ticks or 0) * (stream.time_base or 0))


def _levels(path: Path, track: int, start: float, end: float) -> Iterator[np.ndarray]:
    """`[bands, T]` for each channel of a track: its loudness, as a logarithm."""
    taper = np.hanning(2 * _HOP)
    edges = np.array(BAND_EDGES) * len(taper) // SAMPLE_RATE
    times, powers, waiting = [], [], np.zeros((0, 0), np.float32)
    with suppress(av.FFmpegError):  # Damaged sound is used as far as it goes.
        for time, samples in _seconds_of_sound(path, track, start, end):
            time -= len(waiting) / SAMPLE_RATE
            waiting = np.r_[waiting, samples] if len(waiting) else samples
            if len(waiting) >= len(taper):
                spectra = np.fft.rfft(sliding_window_view(waiting, len(taper), 0)[::_HOP] * taper)
                powers.append(np.add.reduceat(np.abs(spectra) ** 2, edges, axis=-1)[..., :-1])
                times.append(time + np.arange(1, len(spectra) + 1) / RATE)
                waiting = waiting[len(spectra) * _HOP :]
    if times:
        heard, grid = np.concatenate(times), np.arange(start, end, 1 / RATE)
        for bands in np.log(np.nan_to_num(np.concatenate(powers)) + _QUIETEST).transpose(1, 2, 0):
            yield np.array([np.interp(grid, heard, band) for band in bands])


def _seconds_of_sound(
    path: Path, track: int, start: float, end: float
) -> Iterator[tuple[float, np.ndarray]]:
    """`[samples, channels]`, a second at a time, each with its first's time on the file's clock."""
    with open_container(path) as container:
        if start - 1 > (container.start_time or 0) / av.time_base:
            container.seek(int((start - 1) * av.time_base))
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for decoded in chain(container.decode(container.streams[track]), [None]):
            try:
                frames = resampler.resample(decoded)  # type: ignore[arg-type]
            except ValueError:  # The sound changes its format here.
                return
            for frame in frames:
                if frame.time is None or frame.time > end:
                    return
                yield frame.time, frame.to_ndarray().reshape(frame.samples, -1)
