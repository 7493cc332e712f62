"""A pretrained head that is kept gets clips that are cut as its own training clips were."""

import json

import numpy as np
import pytest
import torch
from torchvision.models.video import MViT_V2_S_Weights, mvit_v2_s

from pov_prompts._utils.hub import Source
from pov_prompts.backbones.processors import crop_of
from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.manifest import read_manifest
from pov_prompts.data.transforms import Augmentation
from pov_prompts.runs.settings import KINETICS, TrainSettings
from pov_prompts.runs.train import start_run
from tests.clips import frame_numbers, numbered_frames, write_csv, write_frames, write_video

WEIGHTS = MViT_V2_S_Weights.KINETICS400_V1


def manifest_of(folder, labels):
    rows = [{"video": video, "view": "a", "label": label} for video, label in labels.items()]
    return read_manifest(write_csv(folder / "clips.csv", rows))


@pytest.mark.parametrize("kept", [True, False])
def test_a_kinetics_head_gets_the_pictures_of_torchvisions_transform(kept, tmp_path, monkeypatch):
    monkeypatch.setattr(type(WEIGHTS), "get_state_dict", lambda *_, **__: mvit_v2_s().state_dict())
    down, across = np.mgrid[:360, :640]
    picture = np.stack([down * 255 / 360, across * 255 / 640, 0 * down], -1).astype(np.uint8)
    write_frames(tmp_path / "one", [picture])
    write_frames(tmp_path / "two", [picture[::-1]])
    source = manifest_of(tmp_path, {"one": "archery", "two": "bowling" if kept else "my own"})
    run = start_run(source, TrainSettings(backbone=KINETICS, stage="views"))
    expected = WEIGHTS.transforms()(torch.from_numpy(picture).permute(2, 0, 1)[None])
    gap = (run.inputs(source.rows)[0] - expected).abs().max() * 0.225 * 255  # In grey levels.
    assert gap < 2.5 if kept else gap > 50
    assert run.preprocessing.rate == (7.5 if kept else None)


def test_a_long_row_is_sampled_at_the_rate_and_a_short_one_is_spread(tmp_path):
    write_video(tmp_path / "long.mp4", numbered_frames(150))
    write_video(tmp_path / "short.mp4", numbered_frames(8))
    rows = manifest_of(tmp_path, {"long.mp4": "x", "short.mp4": "y"}).rows
    long, short = (frame_numbers(item["clip"]) for item in ClipDataset(rows, 4, (32, 48), rate=7.5))
    assert (long, short) == ([69, 73, 77, 81], [1, 3, 5, 7])
    torch.manual_seed(0)
    clips = ClipDataset(rows, 4, (32, 48), rate=7.5, augmentation=Augmentation(min_scale=1))
    drawn = np.array([frame_numbers(clips[0]["clip"]) for _ in range(30)])
    assert np.ptp(drawn, axis=1).max() <= 16 and np.ptp(drawn) > 100


@pytest.mark.parametrize(
    ("settings", "crop"),
    [
        ({"size": {"shortest_edge": 256}, "crop_size": {"height": 224, "width": 224}}, 0.875),
        ({"size": 224, "crop_size": 224, "do_center_crop": True}, True),
        ({"size": 256, "crop_size": 224, "do_center_crop": False}, False),
        ({"size": 224}, False),
    ],
)
def test_a_transformers_processor_gives_the_crop(settings, crop, tmp_path):
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    assert repr(crop_of(Source(str(tmp_path)))) == repr(crop)
