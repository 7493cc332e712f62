"""Time reading and checking a large manifest.

    python benchmarks/manifests.py [--rows 1000000 --videos 1000]

Checking opens each distinct video once, so its time depends on both numbers.
"""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import numpy as np

from pov_prompts.data.checks import find_problems, footprint
from pov_prompts.data.manifest import read_manifest

SECONDS = 100


def write_files(folder: Path, rows: int, videos: int) -> Path:
    """Write a manifest of segments that four cameras saw, and copies of one small video."""
    with av.open(folder / "0.mp4", "w") as container:
        stream = container.add_stream("libx264", 1)
        stream.height = stream.width = 64
        for _ in range(SECONDS):
            frame = av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    for number in range(1, videos):
        (folder / f"{number}.mp4").write_bytes((folder / "0.mp4").read_bytes())
    with (folder / "train.csv").open("w") as file:
        file.write("video,view,verb,noun,start,end,event,recording\n")
        for row in range(rows):
            video, event, start = row % videos, row // 4, (SECONDS - 2) * row / rows
            file.write(
                f"{video}.mp4,cam{row % 4},verb{event % 24},noun{event % 90},"
                f"{start:.3f},{start + 2:.3f},event{event},take{video // 4}\n"
            )
    return folder / "train.csv"


def timed(function: Callable, argument: object) -> Any:
    began = time.perf_counter()
    result = function(argument)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    print(f"{function.__name__:14} {time.perf_counter() - began:6.1f} s, peak {megabytes:,.0f} MB")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--videos", type=int, default=1000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = write_files(Path(folder), options.rows, options.videos)
        print(f"{options.rows:,} rows of {options.videos:,} videos")
        manifest = timed(read_manifest, path)
        problems = timed(find_problems, manifest)
        timed(footprint, manifest.rows)
    assert len(manifest.rows) == options.rows and not problems


if __name__ == "__main__":
    main()
