"""What the default recipe costs with no cache, beside one pass of the model over the clips."""

import time

from frozen import RUNTIME, Camera, hits_of, of
from tables import print_table

from pov_prompts.data.manifest import Manifest
from pov_prompts.runs.settings import TrainSettings
from pov_prompts.runs.train import train


def timed(work, *arguments, **options):
    start = time.process_time()
    result = work(*arguments, **options)
    return time.process_time() - start, result


def times(sets, cache, everything=False):
    for data in sets:
        fold, view = data.folds[0], data.cameras[-1]
        source = Manifest("rows", of(fold[0], *data.sources))
        training, run = timed(train, source, TrainSettings(), RUNTIME)
        plain = timed(train, source, TrainSettings(simulate=False), RUNTIME)[0]
        one_pass = timed(hits_of, run, source.rows)[0]
        found = {"train": (training, one_pass), "train --no-simulate": (plain, one_pass)}
        camera = Camera.of(run, data, fold, view)
        every = range(len(camera.rows))
        one_pass = timed(hits_of, run, of(fold[1], view, *data.sources))[0]
        for name, refine in (("adapt --no-refine", False), ("adapt", True)):
            found[name] = timed(camera.adapt, every, every, refine=refine)[0], one_pass
        rows = [[name, f"{own:.0f}", f"{own / one:.1f}"] for name, (own, one) in found.items()]
        title = f"{data.name}: {len(source.rows)} clips to train on, {len(every)} moments to adapt"
        print_table(title, ["seconds", "passes"], rows)
