"""The slow tables' cells: each is worked out once, perhaps beside others, and kept in the cache."""

import json
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path

import torch

from pov_prompts._utils.files import new_file
from pov_prompts._utils.identity import job_hash
from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.run import Run
from pov_prompts.runs.train import train
from pov_prompts.training.placing import place
from pov_prompts.training.runtime import Runtime

torch.set_num_threads(1)
RUNTIME = Runtime(workers=0)


@dataclass(frozen=True)
class Bench:
    """What all tables share: the cache's folder, and the command's options."""

    cache: Path
    jobs: int = 1
    every_camera: bool = False
    figures: Path | None = None

    def cells(self, work, cases):
        """`work(self, *case)` for each case. A case's `repr` names it, and its result is JSON."""
        calls = [(self, work, case) for case in cases]
        if self.jobs == 1:
            return list(map(_kept, calls))
        with ProcessPoolExecutor(self.jobs, get_context("spawn")) as pool:
            return list(pool.map(_kept, calls))

    def run(self, rows, settings):
        """A fresh copy of the run that these settings train on these rows."""
        name = job_hash([(r.video.parts[-3:], r.start, bool(r.boxes)) for r in rows], settings)
        folder, features = self.cache / "runs" / name, self.cache / "features"
        if not (folder / "config.json").exists():
            cache = features if settings.is_frozen else None
            train(Manifest("rows", rows), settings, RUNTIME, cache=cache).save(folder)
        run = Run.load(folder)
        place(run.model, RUNTIME).cache_features(features if settings.is_frozen else None)
        return run


def _kept(call):
    bench, work, case = call
    file = bench.cache / "cells" / f"{work.__name__}-{job_hash(case)}.json"
    if not file.exists():
        text = json.dumps(work(bench, *case))
        with new_file(file) as staged:
            staged.write_text(text)
    return json.loads(file.read_text())
