"""The accuracy tables of docs/results.md.

Usage: python benchmarks/accuracy [TABLE ...] --cache FOLDER [--data FOLDER]

The rig is filmed into the cache, which needs the `rig` extra. The data folder may hold droid/,
ixmas/ and robocasa/. Features, trained runs and the slower tables' cells are kept in the cache too,
so delete its cells/ and runs/ after changing the code.
"""

import argparse
import time
from pathlib import Path

import sets
from cells import RUNTIME, Bench
from fine_tuned import fine_tuned
from frozen import frozen
from mvit import mvit
from prompts import prompts
from times import times
from unknown import unknown
from unlabelled import unlabelled

TABLES = {f.__name__: f for f in (frozen, unknown, unlabelled, prompts, mvit, fine_tuned, times)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["frozen"], help=", ".join(TABLES))
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--sets", nargs="+", default=["rig", *sets.REAL])
    parser.add_argument("--jobs", type=int, default=1, help="processes for the slower tables")
    parser.add_argument("--every-camera", action="store_true", help="a column for each of them")
    parser.add_argument("--figures", type=Path, help="a folder for the README's two pictures")
    parser.add_argument(
        "--tuning",
        action="store_true",
        help="for choosing settings: another seed of the rig, and no clip of any test.csv",
    )
    args = parser.parse_args()
    folds = sets.rig(args.cache, args.tuning) if "rig" in args.sets else []
    for name in sets.REAL:
        if name in args.sets and args.data and (args.data / name).is_dir():
            folds += sets.rotated(args.data, name, args.tuning)
    for name in args.tables:
        start = time.perf_counter()
        TABLES[name](folds, Bench(args.cache, args.jobs, args.every_camera, args.figures))
        print(f"\n{name} took {time.perf_counter() - start:.0f} s on {RUNTIME}.")
