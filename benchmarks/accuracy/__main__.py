"""The accuracy tables of docs/results.md.

Usage: python benchmarks/accuracy [TABLE ...] --cache FOLDER [--data FOLDER]

The rig is filmed into the cache, which needs the `rig` extra. The data folder may hold droid/,
ixmas/ and robocasa/. Features, trained runs and the slower tables' cells are kept in the cache too,
so delete its cells/ after changing the code.
"""

import argparse
import time
from pathlib import Path

import sets
import torch
from demo import demo
from fine_tuned import fine_tuned
from frozen import frozen
from prompts import prompts
from times import times

TABLES = {table.__name__: table for table in (frozen, prompts, fine_tuned, demo, times)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["frozen"], help=", ".join(TABLES))
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("--data", type=Path)
    parser.add_argument("--sets", nargs="+", default=["rig", *sets.REAL])
    parser.add_argument("--every-camera", action="store_true", help="a column for each of them")
    parser.add_argument(
        "--tuning",
        action="store_true",
        help="for choosing settings: another seed of the rig, and no clip of any test.csv",
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    chosen = [
        sets.rig(args.cache, args.tuning) if n == "rig" else sets.rotated(args.data, n, args.tuning)
        for n in args.sets
        if n == "rig" or (args.data and (args.data / n).is_dir())
    ]
    for name in args.tables:
        start = time.process_time()
        TABLES[name](chosen, args.cache, args.every_camera)
        print(f"\n{name} took {time.process_time() - start:.0f} s of one core.")
