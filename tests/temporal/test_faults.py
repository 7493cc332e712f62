"""Wrong features, leaks and lost work."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from benchmarks import gtea
from pov_prompts import temporal
from pov_prompts._utils.errors import InputError
from pov_prompts.runs.features import extract_features, extractor_name
from pov_prompts.runs.run import Run
from pov_prompts.temporal import Features
from pov_prompts.temporal.graph import Nodes, band_mean, smooth
from pov_prompts.training import loop
from pov_prompts.training.temporal import evaluate, new_model
from tests.clips import action_frames, write_csv, write_video
from tests.conftest import cli
from tests.temporal.kitchen import GTEA, SMALL, TEST, TRAIN, write_manifest

QUICK = ["--rate", 4, "--width", 8, "--levels", 1, "--epochs"]


@pytest.fixture(autouse=True)
def kitchen(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_manifest(tmp_path, "train", TRAIN[:2])
    write_manifest(tmp_path, "test", TEST[:2])


@pytest.mark.parametrize(
    ("change", "cause"),
    [(lambda x: np.roll(x, 6, axis=1), "other directions"), (lambda x: 20 * x, "times the size")],
)
def test_unnamed_features_of_another_extractor_are_refused_everywhere(change, cause):
    model = new_model(TRAIN, **SMALL)
    model.pack(TRAIN)
    other = replace(TEST[0], features=Features.of(change(TEST[0].features.values), rate=4))
    for use in (
        lambda: temporal.predict(model, other.features),
        lambda: temporal.learn_procedure(model, other.features),
        lambda: evaluate(model, [TEST[0], other]),
        lambda: new_model([other], ["action"], source=model),
    ):
        with pytest.raises(InputError, match=cause):
            use()
    temporal.save(model, "model")
    np.save("other.npy", other.features.values)
    line = ["temporal", "predict", "model", "other.npy", "--rate", 4]
    assert "other.npy: the features" in cli(*line, fails=True).err
    cli(*line, "--any-extractor")


def test_one_action_or_a_new_camera_is_not_another_extractor():
    model, video = new_model(TRAIN, **SMALL), TEST[0]
    for action in video.actions:
        model.check(video.features.between(action.start, action.end))
    model.check(Features.of(video.features.values + np.eye(12)[8], rate=4))


@pytest.mark.skipif(not GTEA.exists(), reason="needs the GTEA features")
def test_each_fold_of_gtea_has_its_own_extractor():
    videos, test = gtea.read_fold(GTEA / "fold2")
    model = new_model(videos, **SMALL)
    for video in test:
        model.check(video.features)
    for video in gtea.read_fold(GTEA / "fold3")[1]:
        with pytest.raises(InputError, match="other directions"):
            model.check(video.features)


def test_a_model_knows_its_run_window_stride_and_footage(tiny_run):
    write_video(Path("a.mp4"), np.concatenate([action_frames(a, count=16) for a in (0, 1)]), 8)
    run = Run.load(tiny_run)
    extract_features(run, "a.mp4", "a.safetensors", window=1, stride=0.5)
    extract_features(run, "a.mp4", "denser.safetensors", window=1, stride=0.25)
    extract_features(run, "a.mp4", "longer.safetensors", window=2, stride=0.5)
    next(run.model.backbone.parameters()).data += 0.1
    assert extractor_name(run) != Features.load("a.safetensors").extractor
    extract_features(run, "a.mp4", "other.safetensors", window=1, stride=0.5)

    def manifest(*names):
        rows = [
            {"video": f"{name}.safetensors", "start": 2 * i, "end": 2 * i + 2, "label": i}
            for name in names
            for i in range(2)
        ]
        return write_csv(Path(f"{'-'.join(names)}.csv").absolute(), rows)

    cli("temporal", "train", manifest("a"), *QUICK, 1, "--tasks", "action", "--out", "model")
    for line in (
        "temporal predict model --span 0:1 --json",
        "steps --model model --steps 3 --json",
    ):
        expected = cli(*line.split(), "a.safetensors").json
        assert cli(*line.split(), "a.mp4", "--run", tiny_run, "--device", "cpu").json == expected
        assert "--window 2, not 1" in cli(*line.split(), "longer.safetensors", fails=True).err
        assert "another run" in cli(*line.split(), "other.safetensors", fails=True).err
    mixed = cli("temporal", "train", manifest("a", "other"), "--out", "mixed", fails=True)
    assert "other.safetensors come from another run" in mixed.err
    scores = cli("temporal", "evaluate", "model", manifest("denser"), "--json").json
    assert "denser.safetensors" in scores["leaks"][0]


def test_leaks_are_named_through_copies_recordings_and_backpacks():
    def leaks(model, **cells):
        row = {"start": 1, "end": 2, "verb": "take", "noun": "cup", "fps": 4} | cells
        manifest = write_csv(Path("rows.csv").absolute(), [row])
        return cli("temporal", "evaluate", model, manifest, "--json").json.get("leaks")

    rows = [{"video": "train0.npy", "verb": "take", "noun": "cup", "recording": "monday"}]
    cli("temporal", "train", write_csv(Path("a.csv").absolute(), rows), *QUICK, 1, "--out", "first")
    cli("temporal", "train", "test.csv", *QUICK, 1, "--backpack", "first", "--out", "second")
    shutil.copy("train0.npy", "copy.npy")
    assert leaks("first", video="train1.npy") is None
    for model in ("first", "second"):
        (sentence,) = leaks(model, video="copy.npy")
        assert "same footage" in sentence and "copy.npy" in sentence
    assert "recording" in leaks("first", video="train1.npy", recording="monday")[0]
    assert "too high" in cli("temporal", "evaluate", "first", "train.csv", "--rate", 4).err


@pytest.mark.parametrize("changed", [False, True])
def test_stopped_training_goes_on_unless_the_features_changed(changed, monkeypatch):
    line, epochs = ["temporal", "train", "train.csv", *QUICK, 4, "--tasks", "moments", "--out"], []

    def start_epoch(_, epoch):
        epochs.append(epoch)
        if len(epochs) == 3:
            raise InputError("stopped")

    monkeypatch.setattr(loop.Objective, "start_epoch", start_epoch)
    cli(*line, "model", fails=True)
    if changed:
        np.save("train0.npy", 1.1 * np.load("train0.npy"))
        assert "unfinished job" in cli(*line, "model", fails=True).err
    cli(*line, "model", "--overwrite")
    assert epochs[3:] == ([0, 1, 2, 3] if changed else [2, 3])
    cli(*line, "unbroken")
    found, expected = (temporal.load(name).state_dict() for name in ("model", "unbroken"))
    assert_close(found, expected, atol=0, rtol=0)
    assert not list(Path("model").glob(".*"))
    assert (
        len(json.loads(Path("model/temporal_config.json").read_text())["training"]["losses"]) == 4
    )


def test_a_place_that_cannot_be_written_is_found_before_training(monkeypatch):
    monkeypatch.setattr("pov_prompts.runs.long_videos.train", pytest.fail)
    line = ["temporal", "train", "train.csv", *QUICK, 1, "--out", "train.csv/model"]
    assert "train.csv" in cli(*line, fails=True).err


def test_convolutions_get_contiguous_weights_as_mps_needs(monkeypatch):
    stock, layouts = torch.nn.functional.conv2d, []

    def conv2d(image, weight, **options):
        layouts.append(weight.is_contiguous())
        return stock(image, weight, **options)

    monkeypatch.setattr(torch.nn.functional, "conv2d", conv2d)
    nodes = Nodes.regular(torch.ones(1, 9, 4), torch.ones(1, 9, dtype=torch.bool), 1.0)
    band_mean(nodes, 1)
    band_mean(nodes, 1, torch.ones(3, 4).mT)
    smooth(nodes.x[0], 1)
    assert layouts == [True] * 4
