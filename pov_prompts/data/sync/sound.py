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

_HOP = SAMPLE_RATE // RATE
_QUIETEST = 1e-6


def sound_trace(path: Path, start: float, end: float) -> np.ndarray | None:
    """The trace from `start` to `end`, in seconds from the first picture. None if there is none."""
    taper = np.hanning(2 * _HOP)
    edges = np.array(BAND_EDGES) * len(taper) // SAMPLE_RATE
    times, powers, waiting = [], [], np.zeros(0, np.float32)
    with suppress(av.FFmpegError):  # Damaged sound is used as far as it goes.
        for time, samples in _seconds_of_sound(path, start, end):
            time, waiting = time - len(waiting) / SAMPLE_RATE, np.r_[waiting, samples]
            if len(waiting) >= len(taper):
                spectra = np.fft.rfft(sliding_window_view(waiting, len(taper))[::_HOP] * taper)
                powers.append(np.add.reduceat(np.abs(spectra) ** 2, edges, axis=1)[:, :-1])
                times.append(time + np.arange(1, len(spectra) + 1) / RATE)
                waiting = waiting[len(spectra) * _HOP :]
    if not times:
        return None
    heard, grid = np.concatenate(times), np.arange(start, end, 1 / RATE)
    bands = np.log(np.nan_to_num(np.concatenate(powers)).T + _QUIETEST)
    levels = np.array([np.interp(grid, heard, band) for band in bands])
    return trace(levels, scales=(0.06, 0.3), memory=2.0)


def _seconds_of_sound(path: Path, start: float, end: float) -> Iterator[tuple[float, np.ndarray]]:
    """Mono samples, a second at a time, each with the time of its first."""
    with open_container(path) as container:
        sounds = [stream.index for stream in container.streams.audio if stream.codec_context]
        if not sounds:
            return
        origin = next(container.decode(picture_streams(container)[0])).time or 0.0
    with open_container(path) as container:
        if start > 1:
            container.seek(int((origin + start - 1) * av.time_base))
        resampler = av.AudioResampler("flt", "mono", SAMPLE_RATE, frame_size=SAMPLE_RATE)
        for decoded in chain(container.decode(container.streams[sounds[0]]), [None]):
            try:
                frames = resampler.resample(decoded)  # type: ignore[arg-type]
            except ValueError:  # The sound changes its format here.
                return
            for frame in frames:
                if frame.time is None or frame.time - origin > end:
                    return
                yield frame.time - origin, frame.to_ndarray()[0]
