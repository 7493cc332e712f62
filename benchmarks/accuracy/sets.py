"""The data sets: their cameras, and folds that keep training, adapting and scoring apart."""

import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from pov_prompts.data.manifest import read_manifest

SPLITS = ("train", "adapt", "test")


@dataclass(frozen=True)
class Fold:
    """Rows to train on, to adapt on and to score. No row is scored in two folds of a data set."""

    data: str
    tuning: bool
    number: int
    sources: list = field(repr=False)
    cameras: list = field(repr=False)
    train: list = field(repr=False)
    adapt: list = field(repr=False)
    test: list = field(repr=False)

    @property
    def source_rows(self):
        return of(self.train, *self.sources)


def of(rows, *views):
    return [row for row in rows if row.view in views]


def unit_of(row):
    """What intervals resample: a person, or else an episode."""
    return row.extra.get("subject") or row.recording or row.event


def _rows(folder, splits):
    rows = [row for split in splits for row in read_manifest(folder / f"{split}.csv").rows]
    return sorted(rows, key=lambda row: (row.recording or row.event, row.start or 0, row.view))


RIGS = {"rig": [], "deep-rig": ["--every", "4", "--takes", "40", "6", "12"]}
"""The deep rig has fewer tasks and more takes, for a model that learns from scratch."""


def rig(cache, tuning, name="rig"):
    """Settings are chosen on seed 1, and seed 0 is reported."""
    folder, seed = cache / f"{name}-{int(tuning)}", str(int(tuning))
    if not (folder / "test.csv").exists():
        script = Path(__file__).with_name("rig.py")
        subprocess.run([sys.executable, script, folder, "--seed", seed, *RIGS[name]], check=True)
    sources, cameras = ["east", "northeast", "northwest", "west"], "moved behind top head wrist"
    return [Fold(name, tuning, 0, sources, cameras.split(), *(_rows(folder, [s]) for s in SPLITS))]


REAL = {  # Sources, new cameras, the column to rotate, the folds, and how many of them adapt.
    "droid": (["outside1", "outside2"], ["wrist"], "recording", 4, 1),
    "ixmas": (["cam0", "cam1", "cam2"], ["cam3", "cam4"], "subject", 7, 2),
    "robocasa": (["left", "right"], ["wrist"], "take", 5, 2),
}


def rotated(data, name, tuning):
    """For tuning, the people and takes of test.csv are left out."""
    sources, cameras, column, count, adapting = REAL[name]
    splits = [s for s in SPLITS[: 3 - tuning] if (data / name / f"{s}.csv").exists()]
    rows = _rows(data / name, splits)
    groups = [row.recording if column == "recording" else row.extra[column] for row in rows]
    names = sorted(set(groups))
    count = min(count, len(names))
    places = {group: number % count for number, group in enumerate(names)}
    folds = []
    for scored in range(count):
        parts = [[], [], []]
        for row, group in zip(rows, groups, strict=True):
            turn = (places[group] - scored) % count
            parts[2 if turn == 0 else 1 if turn <= adapting else 0].append(row)
        folds.append(Fold(name, tuning, scored, sources, cameras, *parts))
    return folds
