"""Turning stored pixels into the 8-bit RGB that a player shows, or saying that there is none."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras

with naming_extras():
    import av
    from av.video.reformatter import Colorspace, VideoReformatter

LEAST_GREYS = 64
"""Of 256. Deep pictures that span fewer hold measurements, such as depth, and not brightness."""

_UNTAGGED, _BT2020, _PQ, _HLG = 2, 9, 16, 18  # The codes of ITU-T H.273.
_WHITE_NITS = 203  # Reference white, from ITU-R BT.2408.
_KNEE = 0.85
"""The share of white's light from which highlights are compressed, so as not to be cut off."""

_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def to_rgb(scaler: VideoReformatter, frame: av.VideoFrame, width: int, height: int) -> np.ndarray:
    """A frame as uint8 `[height, width, 3]`."""
    hdr, matrix = frame.color_trc in (_PQ, _HLG), None
    if frame.colorspace == _UNTAGGED and not frame.format.is_rgb:
        short, long = sorted((frame.width, frame.height))
        if hdr or frame.color_primaries == _BT2020:
            matrix = Colorspace.BT2020
        elif long >= 1280 or short > 576:  # Where players take HD to begin.
            matrix = Colorspace.ITU709
    pixels = scaler.reformat(
        frame,
        width,
        height,
        "rgb48le" if hdr else "rgb24",
        src_colorspace=matrix,
        src_color_range=frame.color_range,
        threads=1,
    ).to_ndarray()
    return _tone_mapped(pixels, frame.color_trc, frame.color_primaries) if hdr else pixels


def _tone_mapped(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """16-bit HDR as SDR, by one curve for all footage, so that no frame depends on its content."""
    light = _linear(transfer)[signal]
    if transfer == _HLG:  # The light of a 1,000-nit display, whose system gamma is 1.2.
        light *= 1000 * (light @ _BT2020_LUMINANCE)[..., None] ** 0.2
    if primaries in (_BT2020, _UNTAGGED):
        light = light @ _BT2020_TO_BT709.T
    light = np.maximum(light / _WHITE_NITS, 0)
    over = np.maximum(light - _KNEE, 0)
    light = np.minimum(light, _KNEE) + over / (1 + over / (1 - _KNEE))
    return np.rint(255 * light ** (1 / 2.4)).astype(np.uint8)


@cache
def _linear(transfer: int) -> np.ndarray:
    """For each 16-bit signal, ITU-R BT.2100's nits (PQ) or scene light from 0 to 1 (HLG)."""
    signal = np.linspace(0, 1, 2**16)
    if transfer == _PQ:
        root = signal ** (1 / 78.84375)
        ratio = np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)
        return (10_000 * ratio ** (1 / 0.1593017578125)).astype(np.float32)
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright).astype(np.float32)


def require_brightness(path: Path, pictures: Iterable[np.ndarray]) -> None:
    """Raise unless the top 8 bits show these uint16 pictures. No more are read than it takes."""
    low, high = np.inf, -np.inf
    for picture in pictures:
        values = picture[(picture > 0) & (picture < 0xFFFF)]  # Sensors mark gaps with these two.
        if (values % 256).any() and (values % 257).any():  # Or else they began as 8 bits.
            ends = np.percentile(values, [0.1, 99.9])
            low, high = min(low, ends[0]), max(high, ends[1])
        if high - low >= 256 * LEAST_GREYS:
            return
    if low <= high:
        raise measurements(path, f"16-bit values from only {low:.0f} to {high:.0f}")


def measurements(path: Path, values: str) -> InputError:
    """Stretching each video to fit would make near and far look alike, so none is stretched."""
    return InputError(
        f"{path} holds {values}, as depth or thermal frames do, and they would come out nearly "
        "flat. Convert them to 8 bits, with the same range for all of this camera's footage."
    )
