"""The accuracy tables of docs/results.md. Training, adapting and scoring never share a person.

Usage: python benchmarks/accuracy DATA --cache FOLDER [TABLE ...]

DATA holds ixmas/ and robocasa/. Trained runs, features and finished cells are kept in the cache,
so empty it after changing the code. Times are CPU seconds, on one thread.

Targets: cam4 68 synchronised, 45 with no refining and 48 unlabelled; cam3 87 synchronised; the
wrist 75 synchronised, 60 with suggested labels and 80 with both; never over 3 below the start.
Frozen source cameras: RoboCasa 78 and IXMAS 86, with prompts 3 above the head alone.
"""

import argparse
from pathlib import Path

import torch
from cells import Cells
from demo import demo
from fine_tuned import fine_tuned
from frozen import frozen
from parts import parts

TABLES = {table.__name__: table for table in (fine_tuned, frozen, parts, demo)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("tables", nargs="*", default=list(TABLES), help=", ".join(TABLES))
    parser.add_argument("--cache", type=Path, required=True)
    args = parser.parse_args()
    torch.set_num_threads(1)
    for name in args.tables:
        cells = Cells(args.cache / name)
        TABLES[name](args.data, cells)
        print(f"\n{name}\n\n{cells.table()}")
