"""Pooling by change, the heads that views own, and image models that run frame by frame."""

import pytest
import torch
from torch.nn import functional as F

from pov_prompts import load_backbone, load_pretrained, load_view_prompts, wrap_with_view_prompts
from pov_prompts.method import motion
from pov_prompts.method.corrections import ViewHead
from pov_prompts.method.pooling import describe_layer, folded
from tests.hosts import HOSTS, assert_differs, assert_equal, build, tensor_of, wrapped


def with_head(model, clips, view="side"):
    _, outputs, descriptors = model.read(clips, view, describe=True)
    weight, bias = torch.randn(outputs.shape[1], descriptors.shape[1]) / 20, outputs[0].detach()
    model.view_prompts[view].head = ViewHead(weight, bias, torch.tensor(0.5))
    return 0.5 * outputs + descriptors @ weight.T + bias


def test_a_still_background_drops_out():
    torch.manual_seed(0)
    moving = torch.randn(1, 4, 1, 16)
    scenes = [torch.randn(1, 1, 8, 16).expand(-1, 4, -1, -1) for _ in range(2)]
    first, second = (describe_layer(torch.cat([scene, moving], 2)) for scene in scenes)
    assert_differs(first[:, 0], second[:, 0])
    assert_equal(first[:, 3:], second[:, 3:], 1e-3)
    assert_equal(first[:, 3], F.layer_norm(moving, [16]).mean((1, 2)), 1e-4)


def test_a_still_clip_has_finite_descriptors_and_gradients():
    patches = torch.randn(1, 1, 4, 8).repeat(1, 4, 1, 1).requires_grad_()
    described = describe_layer(patches)
    described.square().sum().backward()
    assert patches.grad.isfinite().all()
    assert_equal(described[:, 3:6], described[:, :3])


def test_folding_by_hand():
    rows = torch.arange(10.0).view(1, 2, 5)
    assert folded(rows, 10).tolist() == [list(range(10))]
    assert folded(rows, 6).tolist() == [[0 + 3, 1 + 4, 2, 5 + 8, 6 + 9, 7]]


@pytest.mark.parametrize("name", HOSTS)
def test_a_head_corrects_its_own_view_alone_and_is_saved(name, tmp_path):
    model, clips = wrapped(name)
    views = ["front", "side", None]
    before = tensor_of(model(clips, views))
    expected = with_head(model, clips)
    after = tensor_of(model(clips, views))
    assert torch.equal(after[[0, 2]], before[[0, 2]])
    assert_equal(after[1], expected[1], 1e-4)
    assert_equal(model.read(clips, views).outputs, after)
    model.rename_view("side", "wrist")
    model.save_pretrained(tmp_path)
    assert_equal(load_view_prompts(build(name)[0], tmp_path)(clips, "wrist"), expected, 1e-4)
    model.drop_view("wrist")
    assert not model.view_prompts.parts


def test_a_transformers_loss_follows_the_head():
    model, clips = wrapped("videomae")
    expected, labels = with_head(model, clips), torch.tensor([0, 1, 2])
    assert_equal(model(clips, "side", labels=labels).loss, F.cross_entropy(expected, labels))


def test_a_head_corrects_an_embedding():
    model, clips = wrapped("timm_vit_headless")
    expected = with_head(model, clips)
    assert_equal(model(clips, "side"), expected)
    assert_equal(model.features(clips, "side"), expected)


@pytest.mark.parametrize(
    ("name", "size"), [("timm/test_vit", (32, 48)), ("timm/eva02_tiny_patch14_224", (28, 42))]
)
def test_frame_by_frame_the_image_model_sees_only_images(name, size, tmp_path):
    backbone, _ = load_backbone(name, num_frames=3, size=size, pretrained=False, framewise=True)
    model = wrap_with_view_prompts(backbone, ["a", "b"], classes=["x", "y"])
    clips, taps = torch.randn(2, 3, 3, *size), model.host.tapped_layers
    maps = backbone.image_model.forward_intermediates(
        clips[1].transpose(0, 1), indices=taps, output_fmt="NLC", intermediates_only=True
    )
    with model.prompts_disabled():
        found = model.features(clips)[1]
    expected = torch.cat([describe_layer(m[None]) for m in maps], -1).flatten()
    assert_equal(found[: -motion.SIZE], expected, 1e-4)

    model.add_view("c", rank=2)
    for parameter in model.view_prompts.parameters():
        parameter.data.normal_(std=0.3)
    mixed = model(clips, ["a", "c"])
    assert_equal(mixed, torch.cat([model(clips[:1], "a"), model(clips[1:], "c")]), 1e-4)
    assert_equal(model(clips, torch.tensor([[1, 1], [0, 2]]))[2:], mixed, 1e-4)
    model.save_pretrained(tmp_path)
    assert_equal(load_pretrained(tmp_path)(clips, ["a", "c"]), mixed)
