"""What the default recipe costs with no cache, beside one pass of the model over the clips."""

import time

from camera import Camera, hits_of
from cells import RUNTIME
from sets import of
from tables import print_table

from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.runs.train import train


def timed(work, *arguments, **options):
    start = time.process_time()
    result = work(*arguments, **options)
    return time.process_time() - start, result


def times(folds, bench):
    for fold in (fold for fold in folds if fold.number == 0):
        view, source = fold.cameras[-1], Manifest("rows", fold.source_rows)
        training, run = timed(train, source, TrainSettings(), RUNTIME)
        plain = timed(train, source, TrainSettings(simulate=False), RUNTIME)[0]
        one_pass = timed(hits_of, run, source.rows)[0]
        found = {"train": (training, one_pass), "train --no-simulate": (plain, one_pass)}
        camera = Camera.of(run, fold, view)
        every = camera.every
        one_pass = timed(hits_of, run, of(fold.adapt, view, *fold.sources))[0]
        for name, refine in (("adapt --no-refine", False), ("adapt", True)):
            found[name] = timed(camera.adapt, every, every, refine=refine)[0], one_pass
        rows = [[name, f"{own:.0f}", f"{own / one:.1f}"] for name, (own, one) in found.items()]
        title = f"{fold.data}: {len(source.rows)} clips to train on, {len(every)} moments to adapt"
        print_table(title, ["seconds", "passes"], rows)
