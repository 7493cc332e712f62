from pathlib import Path

import numpy as np
import pytest

from benchmarks.ixmas_steps import FPS, in_order, join
from pov_prompts.data.manifest import read_manifest, write_manifest
from pov_prompts.temporal import Segment
from pov_prompts.temporal.segments import labels_at
from tests.conftest import cli

IXMAS = Path(__file__).parents[3] / "shared/data/ixmas"
ACTIONS = ["wave", "walk", "kick", "sit-down"]


def clips_of(name):
    rows = read_manifest(IXMAS / name).select("cam1").rows
    return [row for action in ACTIONS for row in rows if row.label == action]


def test_in_order_counts_neither_merged_nor_returning_steps():
    truth = np.arange(4).repeat(2)
    assert in_order(truth, truth) == 4
    assert in_order(truth, np.array([0, 0, 1, 1, 1, 1, 0, 0])) == 2


@pytest.mark.skipif(not IXMAS.exists(), reason="needs the IXMAS clips")
def test_features_then_steps_recover_the_order_of_a_new_persons_actions(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_manifest("train.csv", clips_of("train.csv"))
    small = ["--backbone", "mvit-tiny", "--frames", 8, "--size", "32x24", "--min-scale", 0.9]
    cli(
        "train",
        "train.csv",
        *small,
        "--epochs",
        40,
        "--view-epochs",
        1,
        "--no-starter",
        "--out",
        "run",
    )
    rows = [row for row in clips_of("test.csv") if row.extra["subject"] == "s04"]
    source = join([row.video for row in rows], tmp_path / "long.mp4")
    truth = np.array([ACTIONS.index(row.label) for row in rows])[source]
    cli("features", "run", "long.mp4", "--view", "cam1")

    def steps(method):
        found = cli("steps", "long.safetensors", "--steps", 5, "--method", method, "--json").json
        return labels_at([Segment(*row.values()) for row in found], np.arange(len(truth)) / FPS)

    def purity(found):
        return sum(np.bincount(truth[found == step]).max() for step in set(found)) / len(truth)

    # A step to spare: whether an action is split in two turns on rounding during training.
    assert in_order(truth, steps("ordered")) == 4
    assert purity(steps("ordered")) > 0.9 > purity(steps("chunks"))
