"""Each part of the method in turn, on a frozen DINOv2-small, through the whole of `train`."""

import time

from cells import rows_of, subset
from fine_tuned import RUNTIME, top1
from frozen import settings_for

from pov_prompts.runs.train import train

PARTS = {
    "head alone": {},
    "one shared prompt": {"view_epochs": 2, "shared_prompt": True, "cross_view_weight": 0},
    "view prompts": {"view_epochs": 2, "cross_view_weight": 0},
    "view prompts and cross-view loss": {"view_epochs": 2},
}
SOURCES, TAKES = ("left", "right"), (7, 8, 9)


def scored(rows, changes):
    """Top-1 on each scored take, the seconds of training, and those of one pass over its clips."""
    source, start = subset(rows, SOURCES, range(4)), time.process_time()
    run = train(source, settings_for("robocasa", **changes), RUNTIME)
    middle = time.process_time()
    tests = [subset(rows, SOURCES, [take]).rows for take in TAKES]
    shares = [top1(run, test) for test in tests]
    one_pass = (time.process_time() - middle) * len(source.rows) / sum(map(len, tests))
    return shares, middle - start, one_pass


def parts(data, cells):
    rows = rows_of(data, "robocasa")
    for name, changes in PARTS.items():
        (shares, seconds, one_pass), _ = cells.kept(name, scored, rows, changes)
        print(f"{name}: {seconds / one_pass:.2f} times one pass")
        for share in shares:
            cells.add(name, "RoboCasa, source cameras", share, seconds)
