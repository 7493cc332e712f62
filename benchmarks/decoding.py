"""Time reading 4 frames from a segment deep in a long video, beside PyAV seeking once per frame.

    python benchmarks/decoding.py [--minutes 30 --keyframes 250 --segment 2]

Both sides open the file for each clip and scale in the decoder. The clip cache is off.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import torch

from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.manifest import Row

FPS, HEIGHT, WIDTH, SIDE, NUM_FRAMES = 30, 720, 1280, 224, 4


def write_long_video(path: Path, minutes: float, keyframes: int) -> None:
    """Encode one group of pictures of a panning texture, and repeat its packets."""
    texture = np.random.default_rng(0).integers(0, 256, (HEIGHT // 12, WIDTH // 6, 3), np.uint8)
    wide = av.VideoFrame.from_ndarray(texture).reformat(2 * WIDTH, HEIGHT).to_ndarray()
    short = path.with_name("short.mp4")
    with av.open(short, "w") as container:
        options = {"preset": "veryfast", "g": str(keyframes), "sc_threshold": "0"}
        stream = container.add_stream("libx264", FPS, options)
        stream.height, stream.width = HEIGHT, WIDTH
        for index in range(keyframes):
            pixels = np.ascontiguousarray(wide[:, 3 * index % WIDTH :][:, :WIDTH])
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        container.mux(stream.encode())
    with av.open(short) as source, av.open(path, "w") as container:
        original = source.streams.video[0]
        stream = container.add_stream_from_template(original)
        for repeat in range(int(minutes * 60 * FPS / keyframes) + 1):
            source.seek(0)
            for packet in source.demux():
                if packet.size:
                    packet.pts += repeat * original.duration
                    packet.dts += repeat * original.duration
                    packet.stream = stream
                    container.mux(packet)


def seek_per_frame(row: Row) -> torch.Tensor:
    width, frames = round(WIDTH * SIDE / HEIGHT), []
    with av.open(row.video) as container:
        stream = container.streams.video[0]
        for part in range(NUM_FRAMES):
            moment = row.start + (part + 0.5) * (row.end - row.start) / NUM_FRAMES
            container.seek(int(moment / stream.time_base), stream=stream)
            frame = next(f for f in container.decode(stream) if f.time + 1 / FPS > moment)
            frames.append(frame.reformat(width, SIDE, "rgb24").to_ndarray())
    left = (width - SIDE) // 2
    return torch.from_numpy(np.stack(frames)[:, :, left : left + SIDE]).permute(0, 3, 1, 2)


def clip_dataset(row: Row) -> torch.Tensor:
    return ClipDataset([row], NUM_FRAMES, (SIDE, SIDE), cache_bytes=0)[0]["clip"]


def measure(minutes: float, keyframes: int, segment: float, clips: int) -> tuple[float, float]:
    """Mean seconds per clip for plain seeking and for `ClipDataset`, whose pixels must agree."""
    seconds: dict[Callable, list[float]] = {seek_per_frame: [], clip_dataset: []}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "long.mp4")
        write_long_video(path, minutes, keyframes)
        for start in np.random.default_rng(0).uniform(minutes * 30, minutes * 60 - segment, clips):
            start = int(start * FPS) / FPS + 0.01  # Clear of the moments when frames change.
            row = Row(path, start=start, end=start + segment)
            results = []
            for read, timings in seconds.items():
                began = time.perf_counter()
                results.append(read(row))
                timings.append(time.perf_counter() - began)
            assert torch.equal(*results), row
    return statistics.mean(seconds[seek_per_frame]), statistics.mean(seconds[clip_dataset])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--keyframes", type=int, default=250, help="frames between keyframes")
    parser.add_argument("--segment", type=float, default=2, help="seconds in a clip")
    parser.add_argument("--clips", type=int, default=20)
    options = parser.parse_args()
    plain, ours = measure(**vars(options))
    print(f"720p H.264, {vars(options)}")
    print(f"PyAV, a seek per frame  {plain * 1000:7.1f} ms a clip")
    print(f"ClipDataset             {ours * 1000:7.1f} ms a clip  ({plain / ours:.1f}x)")


if __name__ == "__main__":
    main()
