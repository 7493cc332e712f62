"""Small videos and manifests for tests."""

import csv
import struct
from fractions import Fraction

import av
import numpy as np
from PIL import Image

BITS = 12


def numbered_frames(count, size=(32, 48), first=0):
    """uint8 `[count, H, W, 3]` frames that show their number as a row of black and white bars."""
    bits = np.arange(first, first + count)[:, None] >> np.arange(size[1]) * BITS // size[1] & 1
    return np.broadcast_to(bits[:, None, :, None] * 255, (count, *size, 3)).astype(np.uint8)


def frame_numbers(frames):
    """Read the numbers back from `[T, H, W, 3]` arrays or `[T, 3, H, W]` clips, if uncropped."""
    if not isinstance(frames, np.ndarray):
        frames = frames.permute(0, 2, 3, 1).numpy()
    columns = ((np.arange(BITS) + 0.5) * frames.shape[2] / BITS).astype(int)
    return ((frames[:, :, columns].mean((1, 3)) > 127) @ (1 << np.arange(BITS))).tolist()


def write_video(
    path, frames, fps=30, *, codec=None, times=None, pix_fmt="yuv420p", rotation=None, **options
):
    """Encode uint8 `[T, H, W, 3]` frames.

    `times` are timestamps in seconds. `rotation` is counter-clockwise degrees, or those and whether
    to mirror; it needs an MP4 file. Other options go to the encoder, such as `g=30, bf=2`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    codec = codec or ("libvpx" if path.suffix == ".webm" else "libx264")
    with av.open(str(path), "w") as container:
        options = {key: str(value) for key, value in options.items()}
        stream = container.add_stream(codec, rate=fps, options=options)
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.pix_fmt, stream.codec_context.thread_count = pix_fmt, 1
        if pix_fmt == "gray":
            stream.codec_context.color_range = av.video.reformatter.ColorRange.JPEG
        if times is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        for index, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = index if times is None else round(times[index] * 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    if rotation is not None:
        _turn(path, *(rotation if isinstance(rotation, tuple) else [rotation]))
    return path


def _turn(path, degrees, mirrored=False):
    """Write the matrix in the track's header, which older releases of PyAV cannot."""
    cos, sin = (round(f(np.radians(degrees)) * 2**16) for f in (np.cos, np.sin))
    across = -1 if mirrored else 1
    data = bytearray(path.read_bytes())
    matrix = (across * cos, -sin, 0, across * sin, cos)
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, *matrix)
    path.write_bytes(data)


def write_frames(folder, frames, name="{}.png", first=0):
    """Save frames as numbered pictures."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, pixels in enumerate(frames, first):
        Image.fromarray(pixels).save(folder / name.format(number))
    return folder


def write_csv(path, rows):
    """Write dictionaries as a CSV file."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)))
        writer.writeheader()
        writer.writerows(rows)
    return path


def action_frames(action, view=0, count=8, size=(32, 32), seed=0):
    """Frames that a model learns in a few steps: the colour is the action, the noise the clip."""
    rng = np.random.default_rng([action, view, seed])
    color = np.array([(action + 1) >> bit & 1 for bit in range(3)]) * 130 + 12 * view
    return (color + rng.integers(0, 50, (count, *size, 3))).astype(np.uint8)


def write_dataset(
    folder, name="train", *, views=("a", "b", "c"), labels=("open", "close"), repeats=2, **frames
):
    """Write `repeats` events of each label, seen from each view, and return their manifest.

    Sets with different names share no clip or event. Other options go to `action_frames`.
    """
    rows = []
    for action, label in enumerate(labels):
        for repeat in range(repeats):
            event = f"{name}-{action}-{repeat}"
            for number, view in enumerate(views):
                video = f"clips/{event}-{number}.mp4"
                seed = int.from_bytes(event.encode(), "big")
                write_video(folder / video, action_frames(action, number, seed=seed, **frames), 8)
                rows.append({"video": video, "view": view, "label": label, "event": event})
    return write_csv(folder / f"{name}.csv", rows)
