"""The warm start for new cameras, and leaving tokens out in training."""

from copy import deepcopy

import pytest
import torch

from pov_prompts import load_pretrained, load_view_prompts
from tests.conftest import TINY, cli
from tests.hosts import VIEWS, assert_differs, assert_equal, build, wrapped

CLIPS = torch.randn(2, 3, 4, 32, 32, generator=torch.Generator().manual_seed(0))


def keep_as_warm_start(model, view):
    model.view_prompts.starter = model.view_prompts[view].bottleneck
    model.drop_view(view)


def test_a_view_that_begins_from_a_saved_starter_equals_the_one_that_it_came_from(tmp_path):
    model, clips = wrapped()
    joint = model(clips)
    model.add_view("simulated", rank=3)
    for table in model.view_prompts["simulated"].bottleneck.parameters():
        table.data.normal_(std=0.2)
    expected = model(clips, "simulated")
    assert_differs(expected, joint)
    keep_as_warm_start(model, "simulated")
    model.save_pretrained(tmp_path)

    loaded = load_view_prompts(build()[0], tmp_path)
    assert loaded.views == list(VIEWS) and torch.equal(loaded(clips), joint)
    assert not any(p.requires_grad for p in loaded.view_prompts.starter.parameters())
    for view in ("whole", "none"):
        loaded.add_view(view, rank=3)
    loaded.view_prompts["whole"].bottleneck = deepcopy(loaded.view_prompts.starter)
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
