"""Reusing the tokens of still patches, against a host that overwrites them."""

import pytest
import torch

from pov_prompts import InputError, load_backbone, wrap_with_view_prompts
from pov_prompts.kernels.still import changed_patches, skip_still
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.runtime import Runtime
from tests.conftest import cli
from tests.hosts import assert_equal

FRAMES = 4


def model_of(name="timm/test_vit", size=(32, 48), tokens=0):
    torch.manual_seed(0)
    options = {"num_frames": FRAMES, "size": size, "pretrained": False, "framewise": True}
    backbone, _ = load_backbone(name, **options)
    return wrap_with_view_prompts(
        backbone, ["a", "b"], num_tokens=tokens, classes=["x", "y"]
    ).eval()


def partly_still(seed, patch=16):
    """Three clips of 2 x 3 patches, and which patches are drawn anew in each frame."""
    torch.manual_seed(seed)
    changed, clips = (
        torch.rand(3, FRAMES, 2, 3) < 0.4,
        torch.randn(3, 3, FRAMES, 2 * patch, 3 * patch),
    )
    changed[:, 0] = True
    pixels = changed.repeat_interleave(patch, 2).repeat_interleave(patch, 3)[:, None]
    for t in range(1, FRAMES):
        clips[:, :, t] = clips[:, :, t].where(pixels[:, :, t], clips[:, :, t - 1])
    return clips, changed.flatten(2)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("tokens", [0, 2])
def test_it_equals_copying_each_still_token_after_every_layer(tokens, seed):
    model, (clips, changed), views = model_of(tokens=tokens), partly_still(seed), ["a", "c", None]
    model.add_view("c", rank=2)
    model.view_prompts["c"].bottleneck.up[0].data.normal_()
    rows, exact = [], model.features(clips, views)
    model.host.blocks[0].mlp.register_forward_hook(lambda *call: rows.append(call[2].shape[:2]))
    found = read(model, Chosen(clips, range(3)), views, Runtime("float32", skip_still=True))
    assert sum(shape.numel() for shape in rows) == changed.sum() + 3 * FRAMES * (1 + tokens)

    def overwrite(_, __, output):
        patches = output.unflatten(0, (3, FRAMES))[:, :, -6:]
        for t in range(1, FRAMES):
            patches[:, t] = patches[:, t].where(changed[:, t, :, None], patches[:, t - 1])

    for block in model.host.blocks:
        block.register_forward_hook(overwrite)
    with torch.no_grad():
        assert_equal(found.features, model.features(clips, views).cpu(), 1e-4)
    assert not torch.allclose(found.features, exact.cpu(), atol=1e-3)


def test_a_slow_drift_is_encoded_once_it_adds_up():
    clips = (0.02 * torch.arange(7.0)).view(1, 1, 7, 1, 1).expand(1, 3, 7, 4, 4)
    assert changed_patches(clips, 1).flatten().tolist() == [1, 0, 0, 1, 0, 0, 1]


def test_cached_features_are_not_mixed_with_exact_ones(tmp_path):
    model, clips = model_of(), Chosen(partly_still(0)[0], range(3))
    expected = [read(model, clips, None, Runtime(skip_still=s)).features for s in (True, False)]
    model.cache_features(tmp_path)
    for asked, features in zip((True, False), expected, strict=True):
        assert_equal(read(model, clips, None, Runtime(skip_still=asked)).features, features)


def test_models_that_would_give_wrong_tokens_are_refused(tiny_run, tiny_data):
    rotary, unfused = model_of("timm/eva02_tiny_patch14_224", (28, 42)), model_of()
    unfused.host.blocks[0].attn.fused_attn = False
    for model, patch in ((rotary, 14), (unfused, 16)):
        with pytest.raises(InputError, match="needs a plain ViT"), skip_still.set(True):
            model(partly_still(0, patch)[0])
    for command in ("predict", "evaluate"):
        said = cli(command, tiny_run, tiny_data / "test.csv", "--skip-still", fails=True).err
        assert "needs a plain ViT" in said
