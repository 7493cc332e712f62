"""Turning stored pixels into the 8-bit RGB that a player shows, or saying that there is none."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.video.releases import FRAMES_HAVE_TAGS, ONE_THREAD, TO_RGB
from pov_prompts.data.video.timing import Size

with naming_extras():
    import av
    from av.video.reformatter import ColorRange, VideoReformatter
    from PIL import Image

LEAST_GREYS = 64
"""Pictures of over 8 bits that span fewer of the 256 grey levels are taken as depth or thermal."""

# The codes of ITU-T H.273.
_BT709, _UNTAGGED, _RESERVED, _BT601, _BT2020, _PQ, _HLG = 1, 2, 3, 5, 9, 16, 18
_CONVERTIBLE = (0, _BT709, 4, _BT601, 6, 7, _BT2020)
_OTHER_MATRICES = {8: "YCgCo", 10: "BT.2020 with constant luminance", 14: "ICtCp", 15: "IPT-C2"}

_WHITE_NITS = 203  # Reference white, from ITU-R BT.2408.
_KNEE = 0.85
"""The share of white's light from which highlights are compressed, so as not to be cut off."""

_BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def to_rgb(
    scaler: VideoReformatter,
    frame: av.VideoFrame,
    width: int,
    height: int,
    decoder: av.VideoCodecContext,
) -> np.ndarray:
    """A frame as uint8 `[height, width, 3]`. An error's text is to follow the file's name."""
    tagged = frame if FRAMES_HAVE_TAGS else decoder
    transfer, primaries = tagged.color_trc, tagged.color_primaries
    hdr = transfer in (_PQ, _HLG)
    if not frame.format.is_rgb:
        frame.colorspace = _matrix(frame, wide=hdr or primaries == _BT2020)
    # These tags are not needed here, and some PyAV releases refuse rare values of them.
    if FRAMES_HAVE_TAGS and not hdr:
        frame.color_trc = frame.color_primaries = _UNTAGGED
    if frame.format.name.startswith("gray") and not frame.color_range:
        frame.color_range = ColorRange.JPEG
    layout = "rgb48le" if hdr else "rgb24"
    try:
        pixels = scaler.reformat(
            frame, width, height, layout, src_color_range=frame.color_range, **TO_RGB
        ).to_ndarray()
    except (av.FFmpegError, OSError) as error:
        raise _inconvertible(f"{frame.format.name}: {error.strerror}") from None
    return _tone_mapped(pixels, transfer, primaries) if hdr else pixels


def _matrix(frame: av.VideoFrame, *, wide: bool) -> int:
    """The matrix that a player would use. `wide` says that other tags point to BT.2020."""
    code = frame.colorspace
    if code in _CONVERTIBLE:
        return code
    if code not in (_UNTAGGED, _RESERVED) and not frame.format.name.startswith("gray"):
        raise _inconvertible(_OTHER_MATRICES.get(code, f"matrix {code} of ITU-T H.273"))
    short, long = sorted((frame.width, frame.height))
    is_hd = long >= 1280 or short > 576
    return _BT2020 if wide else _BT709 if is_hd else _BT601


def _inconvertible(name: str) -> InputError:
    return InputError(
        f"is in a colour space that cannot be converted to RGB ({name}). Export it again as BT.709."
    )


def same_shape(one: Size, other: Size) -> bool:
    """Whether two sizes have one aspect ratio, apart from an encoder's rounding."""
    return abs(one[0] * other[1] / (one[1] * other[0]) - 1) < 0.02


def fitted(picture: Image.Image, shape: Size, window: Size, size: Size) -> np.ndarray:
    """Show a picture of this `shape` undistorted in a `window`, with black bars where they differ.

    The result is the window, resized to `size`.
    """
    if same_shape(shape, window):
        return np.array(picture.resize(size[::-1], Image.Resampling.BILINEAR))
    shares = np.divide(shape, window)
    height, width = np.maximum(np.rint(size * shares / shares.max()), 1).astype(int).tolist()
    canvas = Image.new("RGB", size[::-1])
    corner = (size[1] - width) // 2, (size[0] - height) // 2
    canvas.paste(picture.resize((width, height), Image.Resampling.BILINEAR), corner)
    return np.array(canvas)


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


def has_colour(frame: av.VideoFrame) -> bool:
    """Whether the hue varies across a frame."""
    if frame.format.name.startswith("gray"):
        return False
    return bool(np.ptp(frame.to_ndarray(format="yuv444p", **ONE_THREAD)[1:], (1, 2)).max() > 1)


def require_brightness(path: Path, pictures: Iterable[np.ndarray], bits: int = 16) -> None:
    """Raise unless the top 8 bits show these pictures, which were widened from `bits` to uint16.

    Reading stops as soon as the pictures span enough grey levels.
    """
    low, high = np.inf, -np.inf
    for picture in pictures:
        values = picture[(picture > 0) & (picture < 0xFFFF)]  # Sensors mark gaps with these two.
        # Otherwise they are 8-bit values, scaled up.
        if (values % 256).any() and (values % 257).any():
            ends = np.percentile(values, [0.1, 99.9])
            low, high = min(low, ends[0]), max(high, ends[1])
        if high - low >= 256 * LEAST_GREYS:
            return
    if low <= high:
        low, high = low / 2 ** (16 - bits), high / 2 ** (16 - bits)
        raise measurements(path, f"{bits}-bit values from only {low:.0f} to {high:.0f}")


def measurements(path: Path, values: str) -> InputError:
    """The error for depth or thermal footage.

    It is not rescaled automatically: with a range for each video, near and far would look alike.
    """
    return InputError(
        f"{path} holds {values}, as depth or thermal frames do, and they would come out nearly "
        "flat. Convert them to 8 bits, with the same range for all of this camera's footage."
    )
