"""load_backbone, for every family. Random weights in the real layout stand in for Kinetics."""

import argparse
import json
import re

import pytest
import timm
import torch
from timm.models.mvitv2 import MultiScaleVit, MultiScaleVitCfg
from torch import nn
from torchvision.models import video

from pov_prompts import (
    InputError,
    Preprocessing,
    load_backbone,
    load_pretrained,
    wrap_with_view_prompts,
)
from pov_prompts.backbones.family import resize_table
from pov_prompts.backbones.inflation import VideoMViT, resize_mvit
from pov_prompts.backbones.pytorchvideo_models import import_pytorchvideo
from tests.hosts import assert_differs, assert_equal, build

VIT_TINY = "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k"


def clips_for(preprocessing, batch=2):
    shape = (batch, preprocessing.num_frames, 3, *preprocessing.size)
    return preprocessing(
        torch.randint(256, shape, generator=torch.Generator().manual_seed(0)).byte()
    )


def downloaded(name, **options):
    try:
        return load_backbone(name, **options)
    except InputError as error:
        if "Could not" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded")


def assert_round_trips(backbone, preprocessing, folder):
    """Gives the adapter's config."""
    clips, model = clips_for(preprocessing), wrap_with_view_prompts(backbone)
    model.save_pretrained(folder)
    torch.manual_seed(99)
    loaded = load_pretrained(folder)
    assert loaded.preprocessing == preprocessing
    assert_equal(loaded(clips), model(clips))
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(("mean", "std", "white"), [(0.45, 0.225, 2.4444), (0.5, 0.5, 1.0)])
def test_normalisation_by_hand(mean, std, white):
    preprocessing = Preprocessing(2, (4, 5), [mean] * 3, [std] * 3)
    found = preprocessing(torch.full((1, 2, 3, 4, 5), 255, dtype=torch.uint8))
    assert_equal(found, torch.full((1, 3, 2, 4, 5), white), 1e-4)
    with pytest.raises(InputError, match="uint8"):
        preprocessing(torch.ones(1, 2, 3, 4, 5))


def test_tables_are_interpolated_along_each_axis():
    table = torch.tensor([[9.0], [0], [4], [8], [12]])
    assert resize_table(table, (2, 2), (1, 4), prefix=1).flatten().tolist() == [9, 4, 5, 7, 8]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("mvit-tiny", (40, 56)),
        ("torchvision/mvit_v1_b", (64, 32)),
        ("pytorchvideo/mvit_base_16x4", (64, 32)),
        ("timm/mvitv2_tiny", (64, 40)),
        ("timm/eva02_tiny_patch14_224", (28, 42)),
        ("timm/vit_small_patch16_dinov3", (32, 48)),
    ],
)
def test_every_family_fits_four_frames_and_any_shape(name, size, tmp_path):
    backbone, preprocessing = load_backbone(
        name, num_frames=4, size=size, num_classes=3, pretrained=False
    )
    nn.init.normal_(
        backbone.get_submodule(wrap_with_view_prompts(backbone).host.classifier_name).weight
    )
    clips = clips_for(preprocessing)
    assert clips.shape == (2, 3, 4, *size) and backbone(clips).shape == (2, 3)
    assert assert_round_trips(backbone, preprocessing, tmp_path)["base"]["weights"] is None


@pytest.mark.parametrize("has_class_token", [False, True])
def test_an_inflated_mvit_starts_as_the_image_model_and_learns_order_in_time(has_class_token):
    image_model, images = build("timm_mvit", use_cls_token=has_class_token)
    expected, model = image_model(images), VideoMViT(image_model, (32, 32))
    # More frames would change the class token's share of attention.
    resize_mvit(model, (2 if has_class_token else 6, 32, 32))
    gain, model.patch_embed.time_gain = model.patch_embed.time_gain, nn.Parameter(torch.zeros(8))
    still = images[:, :, None].expand(-1, -1, model.patch_embed.img_size[0], -1, -1)
    assert_equal(model(still), expected, 1e-4)
    model.patch_embed.time_gain = gain
    resize_mvit(model, (4, 32, 32))
    assert_learns_order(model, torch.randn(1, 3, 4, 32, 32))


def assert_learns_order(model, clip):
    clips, labels = torch.cat([clip, clip.flip(2)]), torch.tensor([0, 1])
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(60):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(clips), labels)
        if loss < 0.2:
            return
        loss.backward()
        optimizer.step()
    pytest.fail(f"A clip and its reverse still have a loss of {loss:.2f}.")


def test_an_inflated_vit_learns_order_in_time():
    torch.manual_seed(0)
    model, _ = load_backbone(
        "timm/test_vit", num_frames=4, size=32, num_classes=2, pretrained=False
    )
    assert_learns_order(model, torch.randn(1, 3, 4, 32, 32))


def assert_same_on_a_still_clip(backbone, features):
    """One step in time has a time code of zero."""
    images = torch.randn(1, 3, *backbone.patch_embed.img_size[1:])
    tokens = backbone.forward_features(images[:, :, None].expand(-1, -1, 2, -1, -1))
    assert_equal(tokens, features(images), 2e-3)


@torch.no_grad()
def test_pretrained_vit_weights(tmp_path):
    backbone, _ = downloaded(VIT_TINY, num_frames=2)
    image_model = timm.create_model(VIT_TINY.removeprefix("timm/"), pretrained=True).eval()
    assert_same_on_a_still_clip(backbone, image_model.forward_features)
    backbone, preprocessing = load_backbone(VIT_TINY, num_frames=8, size=(96, 80), num_classes=12)
    assert preprocessing.mean == preprocessing.std == (0.5, 0.5, 0.5)
    assert assert_round_trips(backbone, preprocessing, tmp_path)["base"]["weights"] == VIT_TINY
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 50_000


@torch.no_grad()
def test_pretrained_dinov2_weights(tmp_path):
    from transformers import Dinov2Model

    backbone, _ = downloaded("facebook/dinov2-small", num_frames=2, size=518)
    theirs = Dinov2Model.from_pretrained("facebook/dinov2-small")
    assert_same_on_a_still_clip(backbone, lambda images: theirs(images).last_hidden_state)
    small = load_backbone("facebook/dinov2-small", num_frames=4, size=(42, 56), num_classes=3)
    assert assert_round_trips(*small, tmp_path)["base"]["weights"] == "facebook/dinov2-small"


@pytest.fixture(scope="module")
def kinetics_mvit():
    torch.manual_seed(0)
    return video.mvit_v2_s().eval()


def test_the_default_backbone_from_a_file_in_torchvisions_layout(
    kinetics_mvit, tmp_path, monkeypatch
):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    file = (
        tmp_path / "hub/checkpoints" / video.MViT_V2_S_Weights.KINETICS400_V1.url.rpartition("/")[2]
    )
    file.parent.mkdir(parents=True)
    torch.save(kinetics_mvit.state_dict(), file)
    backbone, preprocessing = load_backbone("torchvision/mvit_v2_s", num_frames=4, size=(64, 96))
    torch.testing.assert_close(backbone.state_dict(), kinetics_mvit.state_dict())
    config = assert_round_trips(backbone, preprocessing, tmp_path / "adapter")
    assert (
        config["base"]["weights"] == "torchvision/mvit_v2_s" and config["classes"][0] == "abseiling"
    )
    assert (config["layers"], config["widths"]) == ([0, 1, 3, 14], [96, 96, 192, 384])


def test_pytorchvideo_weights_from_a_file_in_their_layout(tmp_path, monkeypatch):
    mvit_base_16x4 = import_pytorchvideo().hub.mvit_base_16x4
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    state = mvit_base_16x4().state_dict()
    torch.save({"model_state": state, "cfg": "text"}, tmp_path / "hub/checkpoints/MVIT_B_16x4.pyth")
    torch.testing.assert_close(load_backbone("pytorchvideo/mvit_base_16x4")[0].state_dict(), state)


def test_pyslowfast_checkpoints_are_read_without_running_code(kinetics_mvit, tmp_path):
    # timm's filter for the same project's checkpoints is an independent witness to their names.
    def slowfast_name(name):
        name = re.sub(r"pool_(\w)\.norm_act\.0", r"norm_\1", name).replace(".pool.", ".")
        for ours, theirs in {
            "pos_encoding.class_token": "cls_token",
            "conv_proj": "patch_embed.proj",
            "head.1": "head.projection",
            "project.0": "proj",
            ".project.": ".proj.",
            "mlp.0": "mlp.fc1",
            "mlp.3": "mlp.fc2",
        }.items():
            name = name.replace(ours, theirs)
        return name

    state = {slowfast_name(name): tensor for name, tensor in kinetics_mvit.state_dict().items()}
    state["cls_token"] = state["cls_token"].view(1, 1, -1)
    witness = MultiScaleVit(MultiScaleVitCfg((1, 2, 11, 2), embed_dim=8, use_cls_token=True))
    renamed = timm.models.mvitv2.checkpoint_filter_fn(state, witness)
    assert {name for name in renamed if "rel_pos_t" not in name} == set(witness.state_dict())

    file = tmp_path / "MViTv2_S.pyth"
    torch.save({"epoch": 199, "model_state": state, "cfg": "MVIT: {}"}, file)
    torch.testing.assert_close(load_backbone(file)[0].state_dict(), kinetics_mvit.state_dict())
    torch.save({"model_state": {}, "cfg": argparse.Namespace()}, file)
    with pytest.raises(InputError, match="pickled code"):
        load_backbone(file)


@pytest.mark.parametrize("name", ["timm/test_vit", "timm/eva02_tiny_patch14_224"])
def test_frame_by_frame_every_weight_that_is_left_runs(name):
    options = {"num_frames": 3, "size": 32 if "test" in name else 28, "num_classes": 2}
    backbone, preprocessing = load_backbone(name, pretrained=False, framewise=True, **options)
    model = wrap_with_view_prompts(backbone)
    model.add_lora(2)
    model.requires_grad_(True)(clips_for(preprocessing)).square().sum().backward()
    assert all(parameter.grad is not None for parameter in model.backbone.parameters())


def test_frame_by_frame_is_checked_against_the_image_models_own_forward():
    backbone, _ = load_backbone("timm/test_vit", size=32, pretrained=False, framewise=True)
    backbone.image_model.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1))
    with pytest.raises(InputError, match="differs from its own forward"):
        wrap_with_view_prompts(backbone)


def test_a_run_is_a_backbone_at_any_shape(tiny_run, tmp_path):
    backbone, preprocessing = load_backbone(tiny_run, num_frames=6, size=(24, 40))
    clips = clips_for(preprocessing)
    assert_differs(backbone(clips), backbone(clips.flip(3)))
    assert assert_round_trips(backbone, preprocessing, tmp_path)["classes"] == ["close", "open"]


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mvit_tiny", {}, "Unknown backbone"),
        ("torchvision/r3d_18", {}, "mvit_v2_s"),
        ("timm/resnet18", {}, "timm.ResNet cannot"),
        ("timm/no_such_model", {}, "no model"),
        ("timm/test_vit", {"num_frames": 3, "pretrained": False}, r"multiples of \(2, 16, 16\)"),
        ("mvit-tiny", {"size": 10**6}, "sides of"),
    ],
)
def test_bad_names_and_shapes_are_explained(name, options, message):
    with pytest.raises(InputError, match=message):
        load_backbone(name, **options)


def test_a_clip_of_too_many_tokens_is_refused():
    with pytest.raises(InputError, match="65,536 tokens"):
        load_backbone("timm/vit_tiny_patch16_224", num_frames=32, size=1024, pretrained=False)
