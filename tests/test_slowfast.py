"""PySlowFast's MViT against its own forward. It is not on PyPI, so these run only if it imports."""

import pytest
import torch

from pov_prompts import InputError, wrap_with_view_prompts
from tests.hosts import assert_differs, assert_equal

builder = pytest.importorskip("slowfast.models.video_model_builder")
defaults = pytest.importorskip("slowfast.config.defaults")

V1 = {
    "DEPTH": 4,
    "EMBED_DIM": 8,
    "PATCH_KERNEL": [3, 7, 7],
    "PATCH_STRIDE": [2, 4, 4],
    "PATCH_PADDING": [1, 3, 3],
    "DIM_MUL": [[1, 2.0], [3, 2.0]],
    "HEAD_MUL": [[1, 2.0], [3, 2.0]],
    "POOL_KVQ_KERNEL": [3, 3, 3],
    "POOL_KV_STRIDE_ADAPTIVE": [1, 4, 4],
    "POOL_Q_STRIDE": [[1, 1, 2, 2], [3, 1, 2, 2]],
}
V2 = V1 | {
    "POOL_Q_STRIDE": [[0, 1, 1, 1], [1, 1, 2, 2], [2, 1, 1, 1], [3, 1, 2, 2]],
    "USE_ABS_POS": False,
    **dict.fromkeys(["REL_POS_SPATIAL", "REL_POS_TEMPORAL"], True),
    **dict.fromkeys(["RESIDUAL_POOLING", "DIM_MUL_IN_ATT"], True),
}
IMAGES = {"PATCH_2D": True, "PATCH_KERNEL": [7, 7], "PATCH_STRIDE": [4, 4], "PATCH_PADDING": [3, 3]}
VARIANTS = {
    "v1": V1 | {"SEP_POS_EMBED": True, "DROPOUT_RATE": 0.1},
    "v1_one_table": V1 | {"NORM_STEM": True, "SEPARATE_QKV": True},
    "v1_pool_first": V1 | {"POOL_FIRST": True},
    "v1_max": V1 | {"MODE": "max"},
    "v1_sines": V1 | {"USE_FIXED_SINCOS_POS": True, "EMBED_DIM": 16},
    "v2": V2,
    "v2_mean": V2 | {"USE_MEAN_POOLING": True},
    "v2_no_class": V2 | {"CLS_EMBED_ON": False},
    "v2_images": V2 | IMAGES | {"REL_POS_TEMPORAL": False, "POOL_KVQ_KERNEL": [1, 3, 3]},
}


def build(settings):
    config, images = defaults.get_cfg(), settings.get("PATCH_2D")
    config.MVIT.update(settings)
    config.DATA.update(NUM_FRAMES=1 if images else 4, TRAIN_CROP_SIZE=32, TEST_CROP_SIZE=32)
    config.MODEL.NUM_CLASSES = 5
    torch.manual_seed(0)
    model = builder.MViT(config).eval()
    for parameter in model.parameters():
        parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model, torch.randn(2, 3, *([] if images else [4]), 32, 32)


@pytest.mark.parametrize("name", VARIANTS)
def test_outputs_and_gradients_are_its_own(name):
    host, clips = build(VARIANTS[name])
    expected = host([clips])
    model = wrap_with_view_prompts(host, ["a", "b"])
    weights = list(host.requires_grad_(True).parameters())
    with model.prompts_disabled():
        found = model([clips]).softmax(1)
    assert_equal(found, expected)
    ours, theirs = (torch.autograd.grad(y[:, 0].sum(), weights) for y in (found, host([clips])))
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4)
    torch.nn.init.normal_(model.view_prompts["a"].tokens["3"])
    assert list(model.view_prompts.widths) == [0, 1, 3]
    assert_differs(model(clips, "a"), model(clips, "b"))
    assert_equal(model([clips], ["a", "b"])[1:], model(clips[1:], "b"))


def test_a_detection_head_is_refused():
    host = build(V2)[0]
    host.enable_detection = True
    with pytest.raises(InputError, match="num_tokens=0"):
        wrap_with_view_prompts(host)
