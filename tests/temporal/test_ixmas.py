"""Steps of real footage.

The extractor is a linear discriminant of motion-energy images. It has a closed form, so no test
rests on how a training went.
"""

import numpy as np
import pytest
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from torch.nn.functional import avg_pool2d

from benchmarks.ixmas_steps import FPS, frames, join
from pov_prompts.data.dataset import sliding_clips
from pov_prompts.data.manifest import read_manifest
from pov_prompts.temporal import Segment
from pov_prompts.temporal.features.files import write_features
from pov_prompts.temporal.tasks.metrics import step_scores
from tests.conftest import cli
from tests.temporal.kitchen import GTEA

IXMAS = GTEA.with_name("ixmas")
ACTIONS = ["wave", "walk", "kick", "sit-down"]


def people(manifest, video):
    """For each person's joined clips: the windows' times, their motion, and each frame's action."""
    everyone = read_manifest(IXMAS / manifest).select("cam1").rows
    for person in sorted({row.extra["subject"] for row in everyone}):
        rows = [
            r for a in ACTIONS for r in everyone if (r.label, r.extra["subject"]) == (a, person)
        ]
        source = join([row.video for row in rows], video)
        times, clips = zip(*sliding_clips(video, 16, (64, 48), 2.0, 0.25), strict=True)
        motion = [avg_pool2d(clip[:, :1].float().diff(dim=0).abs().mean(0), 8) for clip in clips]
        truth = np.array([ACTIONS.index(row.label) for row in rows])[source]
        yield np.array(times), np.stack(motion).reshape(len(times), -1) ** 0.5, truth


@pytest.mark.skipif(not IXMAS.exists(), reason="needs the IXMAS clips")
def test_a_new_persons_four_actions_give_four_steps_in_order(tmp_path):
    video, saved = tmp_path / "long.mp4", tmp_path / "long.safetensors"
    known = [(x, truth[(t * FPS).astype(int)]) for t, x, truth in people("train.csv", video)]
    extractor = LinearDiscriminantAnalysis(solver="eigen", shrinkage="auto")
    extractor.fit(*map(np.concatenate, zip(*known, strict=True)))
    scores = {"auto": [], "chunks": []}
    for times, motion, truth in people("test.csv", video):
        batches = [(times, extractor.predict_proba(motion))]
        write_features(
            saved, batches, duration=len(truth) / FPS, notes={"window": "2"}, overwrite=True
        )
        for method, own in scores.items():
            rows = cli("steps", saved, "--steps", 4, "--method", method, "--json").json
            found = [Segment(*row.values()) for row in rows]
            assert [step.label for step in found] == [0, 1, 2, 3]
            own.append(step_scores([truth], [frames(found, truth)])["F1"])
    assert min(scores["auto"]) > 90 > max(scores["chunks"])
