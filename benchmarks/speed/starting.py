"""How long commands take to start, each in a process of its own."""

import io
import multiprocessing
import resource
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from footage import write_video
from measuring import Result, Row, by_function, seconds

from pov_prompts.cli.check import check
from pov_prompts.data.manifest import read_manifest
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.runs.train import source_rows, start_run
from pov_prompts.runs.workspace import identity
from pov_prompts.training.runtime import Runtime

ROWS, VIDEOS, LENGTH = 1_000_000, 1000, 100


def write_manifest(folder: Path, rows: int) -> Path:
    """Segments that four cameras saw, in copies of one small video."""
    if (path := folder / f"{rows}.csv").exists():
        return path
    video = write_video(folder / "0.mp4", (24, 24), 250, LENGTH).read_bytes()
    for number in range(1, VIDEOS):
        (folder / f"{number}.mp4").write_bytes(video)
    with path.open("w") as file:
        file.write("video,view,verb,noun,start,end,event,recording\n")
        for row in range(rows):
            number, event, start = row % VIDEOS, row // 4, (LENGTH - 2) * row / rows
            file.write(
                f"{number}.mp4,cam{row % 4},verb{event % 24},noun{event % 90},"
                f"{start:.3f},{start + 2:.3f},event{event},take{number // 4}\n"
            )
    return path


def quiet_check(path: Path) -> None:
    with redirect_stdout(io.StringIO()):
        check(path)


def start_training(path: Path) -> None:
    settings = TrainSettings(backbone="mvit-tiny")
    source = source_rows(read_manifest(path), settings)
    identity(settings.job(), source.rows, Runtime(device="cpu"), settings.backbone_name)
    start_run(source, settings).clips(source.rows)


def cost(job: Callable[[Path], None], path: Path) -> tuple[float, float]:
    """Seconds, and the megabytes by which the process's peak grows."""

    def peak() -> float:
        unit = 2**20 if sys.platform == "darwin" else 2**10
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit

    before = peak()
    return seconds(partial(job, path)), peak() - before


def at_scale(job: Callable[[Path], None], folder: Path) -> Result:
    paths = [write_manifest(folder, rows) for rows in (ROWS // 4, ROWS)]
    fresh = multiprocessing.get_context("forkserver")
    with fresh.Pool(1, maxtasksperchild=1) as pool:
        (_, quarter), (taken, whole) = pool.map(partial(cost, job), paths, chunksize=1)
    return Result(
        f"{taken:.0f} s; {whole:,.0f} MB, and {quarter:,.0f} MB for a quarter of the rows",
        taken < 60 and whole < 5 * quarter,
        partial(by_function, partial(job, paths[0])),
    )


def help_text() -> Result:
    command = [sys.executable, "-X", "importtime", "-m", "pov_prompts", "--help"]
    start = time.perf_counter()
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr.split()
    text = f"{time.perf_counter() - start:.1f} s, {'with' if 'torch' in imports else 'no'} torch"
    return Result(text, "torch" not in imports)


def rows(folder: Path) -> list[Row]:
    target = "under a minute; linear memory"
    return [
        Row("check", "`check`, a million rows", "", target, partial(at_scale, quiet_check, folder)),
        Row(
            "start",
            "The start of `train`, likewise",
            "",
            target,
            partial(at_scale, start_training, folder),
        ),
        Row("help", "`pov-prompts --help`", "", "no torch import", help_text),
    ]
