"""The update for unseen cameras, and leaving tokens out in training."""

import json

import pytest
import torch
from torch.nn import functional as F

from pov_prompts import InputError, load_pretrained, load_view_prompts, merge_adapters
from pov_prompts.training.guard import familiarity
from tests.conftest import TINY, cli
from tests.hosts import assert_differs, assert_equal, build, wrapped


def with_joint_update(name="torchvision_v2"):
    model, clips = wrapped(name)
    for table in model.view_prompts.add_joint_update(model.host.widths, 3).parameters():
        table.normal_(std=0.2)
    return model.eval(), clips


def test_it_is_the_formula_before_each_layer():
    model, clips = with_joint_update("timm_vit")
    plain, update = wrapped("timm_vit")[0], model.view_prompts.joint_update

    for block, (down,), (up,) in zip(plain.host.blocks, update.down, update.up, strict=True):

        def by_hand(_, inputs, down=down, up=up):
            normed = F.layer_norm(inputs[0], inputs[0].shape[-1:])
            return inputs[0] + F.linear(
                F.gelu(F.linear(normed, down[:-1].T, down[-1])), up[:-1].T, up[-1]
            )

        block.register_forward_pre_hook(by_hand)
    assert_equal(model(clips), plain(clips))


@pytest.mark.parametrize("training", [False, True])
def test_it_serves_every_camera_but_the_sources(training):
    (model, clips), plain = with_joint_update(), wrapped()[0]
    model.add_view("new", rank=5)
    model.train(training)
    mixed = model(clips, ["top", None, "new"])
    assert_equal(mixed[0], plain(clips, "top")[0])
    assert_equal(mixed[1:], model(clips)[1:])
    assert_differs(model(clips), plain(clips))
    assert torch.equal(model(clips, "top"), plain(clips, "top"))


def test_it_is_saved_frozen_and_never_merged_with_another(tmp_path):
    model, clips = with_joint_update()
    model.save_pretrained(tmp_path / "with")
    wrapped()[0].save_pretrained(tmp_path / "without")
    loaded = merge_adapters(build()[0], [tmp_path / "with"] * 2)
    assert_equal(loaded(clips), model(clips))
    assert not any(p.requires_grad for p in loaded.view_prompts.joint_update.parameters())
    assert load_view_prompts(build()[0], tmp_path / "without").view_prompts.joint_update is None
    with pytest.raises(InputError, match="joint update"):
        merge_adapters(build()[0], [tmp_path / "with", tmp_path / "without"])


def test_train_scales_it_and_changes_nothing_else(tiny_data, tmp_path):
    def trained(name, *options):
        command = ["train", tiny_data / "train.csv", "--views", "a,b", *TINY, "--epochs", 2]
        cli(*command, *options, "--out", tmp_path / name)
        return load_pretrained(tmp_path / name)

    none, default = trained("none", "--joint-update", 0), trained("default")
    whole = trained("whole", "--joint-update", 1)
    clips = torch.randn(2, 3, 4, 32, 32)
    assert torch.equal(default(clips, "a"), none(clips, "a"))
    assert_differs(default(clips), none(clips))
    assert torch.equal(
        2 * default.view_prompts.joint_update.up[0], whole.view_prompts.joint_update.up[0]
    )
    for options in (["--settings", "paper-h2o"], ["--stage", "views"]):
        trained(options[1], *options)
        assert json.loads((tmp_path / options[1] / "config.json").read_text())["joint_rank"] == 0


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
