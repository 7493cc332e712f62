"""The update that strange cameras begin from, and leaving tokens out in training."""

import json

import pytest
import torch

from pov_prompts import load_pretrained, load_view_prompts
from pov_prompts.adaptation.guard import familiarity
from pov_prompts.runs import adapt
from tests.conftest import TINY, cli
from tests.hosts import VIEWS, assert_differs, assert_equal, build, wrapped

CLIPS = torch.randn(2, 3, 4, 32, 32, generator=torch.Generator().manual_seed(0))


def test_a_view_that_begins_from_a_saved_starter_equals_the_one_that_it_came_from(tmp_path):
    model, clips = wrapped()
    joint = model(clips)
    model.add_view("simulated", rank=3)
    for table in model.view_prompts.updates.parameters():
        table.data.normal_(std=0.2)
    expected = model(clips, "simulated")
    assert_differs(expected, joint)
    model.view_prompts.keep_as_warm_start("simulated")
    model.save_pretrained(tmp_path)

    loaded = load_view_prompts(build()[0], tmp_path)
    assert loaded.views == list(VIEWS) and torch.equal(loaded(clips), joint)
    assert not any(p.requires_grad for p in loaded.view_prompts.starter.parameters())
    for view, strength in (("whole", 1), ("none", 0)):
        loaded.add_view(view, rank=3)
        assert loaded.view_prompts.start_warm(view, strength)
    with torch.no_grad():
        assert_equal(loaded(clips, "whole"), expected)
        assert_equal(loaded(clips, "none"), joint)
        assert_equal(loaded(clips, [None, "whole", None])[1], expected[1])


def test_training_a_starter_changes_no_prediction(tiny_data, tmp_path):
    def trained(name, *options):
        command = ["train", tiny_data / "train.csv", "--views", "a,b", *TINY, "--epochs", 2]
        cli(*command, *options, "--out", tmp_path / name)
        return load_pretrained(tmp_path / name)

    none, default = trained("none", "--no-starter"), trained("default")
    assert default.views == ["a", "b"] and default.view_prompts.starter.up[0].any()
    assert torch.equal(default(CLIPS, ["a", None]), none(CLIPS, ["a", None]))
    assert (tmp_path / "none/adapter_model.safetensors").stat().st_size < 8_000
    for options in (["--settings", "paper-h2o"], ["--stage", "views"]):
        assert trained(options[1], *options).view_prompts.starter is None


@pytest.mark.parametrize(
    ("familiar", "options", "share"),
    [
        (0, [], 1),
        (0.75, [], 0.25),
        (1, [], 0),
        (0, ["--no-starter"], 0),
        (0, ["--rank", 2], 0),
    ],
)
def test_a_camera_gets_as_much_of_it_as_it_is_strange(
    tiny_run, tiny_data, tmp_path, monkeypatch, familiar, options, share
):
    monkeypatch.setattr(adapt, "familiarity", lambda *_: familiar)
    still = ["--shots", 1, "--epochs", 1, "--learning-rate", 1e-9, "--out", tmp_path]
    cli("adapt", tiny_run, tiny_data / "train.csv", "--view", "c", *still, *options)
    prompts = load_pretrained(tmp_path).view_prompts
    assert_equal(prompts.updates.up[0][0, -1], share * prompts.starter.up[0][0, -1])


def test_with_no_labels_the_starter_gives_the_second_opinion(
    tiny_run, tiny_data, tmp_path, monkeypatch
):
    asked = []
    monkeypatch.setattr(adapt, "familiarity", lambda *opinions: asked.append(opinions) or 1)
    still = ["--method", "unlabelled", "--epochs", 1, "--learning-rate", 1e-9]
    for name in ("starter", "no-starter"):
        options = ["--view", "c", *still, f"--{name}", "--out", tmp_path / name]
        cli("adapt", tiny_run, tiny_data / "train.csv", *options)
    (first, second), (alone, none) = asked
    assert torch.equal(first, alone) and none is None
    assert_differs(first, second)
    assert_equal(
        load_pretrained(tmp_path / "starter")(CLIPS, "c"), load_pretrained(tiny_run)(CLIPS)
    )


def test_unlabelled_clips_leave_a_familiar_camera_alone(tiny_run, tiny_data, tmp_path, monkeypatch):
    monkeypatch.setattr(adapt, "familiarity", lambda *_: 1)
    options = ["--view", "c", "--method", "unlabelled", "--out", tmp_path]
    assert "already sure" in cli("adapt", tiny_run, tiny_data / "train.csv", *options).err
    assert_equal(load_pretrained(tmp_path)(CLIPS, "c"), load_pretrained(tiny_run)(CLIPS))


@pytest.mark.parametrize(("familiar", "rate"), [(0, 1.5e-3), (1, 3e-4)])
def test_few_labels_move_a_familiar_camera_less(
    tiny_run, tiny_data, tmp_path, monkeypatch, familiar, rate
):
    monkeypatch.setattr(adapt, "familiarity", lambda *_: familiar)
    options = ["--view", "c", "--shots", 1, "--epochs", 1, "--out", tmp_path]
    cli("adapt", tiny_run, tiny_data / "train.csv", *options)
    schedule = json.loads((tmp_path / "metrics.json").read_text())["adapting c"]["schedule"]
    assert schedule["learning_rate"] == pytest.approx(rate)


def test_token_dropout_keeps_the_class_token_and_a_subset_of_each_clips_own_patches():
    model, clips = wrapped("timm_vit", level="model", num_tokens=1)
    seen = []
    model.host.blocks[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.token_dropout = 0.75
    model.eval()(clips)
    model.train()(clips)
    whole, thinned = seen
    assert thinned.shape[1] - 2 == (whole.shape[1] - 2) // 4
    assert torch.equal(thinned[:, :2], whole[:, :2])
    places = (thinned[:, 2:, None] == whole[:, None, 2:]).all(-1)
    assert places.any(2).all() and places.sum(1).max() == 1


@pytest.mark.parametrize("name", ["torchvision_v2", "timm_eva"])
def test_hosts_that_need_their_grid_keep_every_token(name):
    model, clips = wrapped(name)
    model.token_dropout = 0.5
    assert_equal(model.train()(clips), model.eval()(clips))


@pytest.mark.parametrize(("sure", "expected"), [(0, 0), (5, 0), (6, 0.5), (7, 1), (10, 1)])
def test_familiarity_by_hand(sure, expected):
    probabilities = torch.tensor([[0.9, 0.1]] * sure + [[0.6, 0.4]] * (10 - sure))
    assert familiarity(probabilities) == pytest.approx(expected, abs=1e-5)
    assert familiarity(probabilities, probabilities) == pytest.approx(expected, abs=1e-5)
    assert familiarity(probabilities, 1 - probabilities) == 0
