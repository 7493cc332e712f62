"""Tiny, seeded instances of the real host classes. A new host needs one entry in HOSTS.

Their weights are drawn anew: stock initialisers give near-zero logits, which would hide errors.
"""

from functools import partial

import torch
from torch import nn

from pov_prompts.backbones.pytorchvideo_models import import_pytorchvideo

CLASSES = 5
VIEWS = ["front", "side", "top"]


def torchvision_mvit(v2, frames=4, size=(32, 32)):
    from torchvision.models.video.mvit import MSBlockConfig, MViT

    widths = (8, 8, 16, 16, 32) if v2 else (8, 16, 16, 32, 32)
    blocks = []
    for i, (heads, q, kv) in enumerate([(1, 1, 4), (2, 2, 2), (2, 1, 2), (4, 2, 1)]):
        kernel, stride = ([3, 3, 3], [1, q, q]) if v2 or q > 1 else ([], [])
        blocks.append(
            MSBlockConfig(heads, widths[i], widths[i + 1], kernel, [3, 3, 3], stride, [1, kv, kv])
        )
    model = MViT(
        size, frames, blocks, v2, False, v2, v2, stochastic_depth_prob=0.2, num_classes=CLASSES
    )
    return model, (3, frames, *size)


def pytorchvideo_mvit(**overrides):
    settings = {
        "spatial_size": 32,
        "temporal_size": 4,
        "depth": 4,
        "patch_embed_dim": 8,
        "embed_dim_mul": [[1, 2.0], [3, 2.0]],
        "atten_head_mul": [[1, 2.0], [3, 2.0]],
        "pool_q_stride_size": [[1, 1, 2, 2], [3, 1, 2, 2]],
        "pool_kv_stride_adaptive": [1, 4, 4],
        "pool_kvq_kernel": [3, 3, 3],
        "head_num_classes": CLASSES,
    } | overrides
    shape = (3, 32, 32) if settings.get("use_2d_patch") else (3, 4, 32, 32)
    return import_pytorchvideo().create_multiscale_vision_transformers(**settings), shape


def timm_mvit(size=32, num_classes=CLASSES, global_pool=None, **overrides):
    from timm.models.mvitv2 import MultiScaleVit, MultiScaleVitCfg

    config = MultiScaleVitCfg(depths=(1, 2, 1), embed_dim=8, num_heads=1, **overrides)
    model = MultiScaleVit(config, (size, size), num_classes=num_classes, global_pool=global_pool)
    return model, (3, size, size)


def timm_flat(name, **overrides):
    import timm.models

    settings = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 4, "num_heads": 2}
    return getattr(timm.models, name)(**settings | {"num_classes": CLASSES} | overrides), (
        3,
        32,
        32,
    )


def transformers_model(name, **overrides):
    import transformers

    settings = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2}
    if name.startswith("VJEPA2"):
        settings |= {
            "crop_size": 32,
            "frames_per_clip": 4,
            "mlp_ratio": 2.0,
            "num_pooler_layers": 1,
        }
        settings |= {"pred_hidden_size": 24, "pred_num_attention_heads": 2}
        settings |= {"pred_num_hidden_layers": 1}
    else:
        settings |= {"image_size": 32, "intermediate_size": 64}
    if name.startswith(("VideoMAE", "Vivit", "Timesformer")):
        settings |= {"num_frames": 4}
    settings |= {"tubelet_size": [2, 8, 8]} if name.startswith("Vivit") else {"patch_size": 8}
    settings |= overrides
    model_class = getattr(transformers, name)
    if "vision_config" in model_class.config_class.sub_configs:
        text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        settings = {"vision_config": settings, "text_config": text}
    config = model_class.config_class(num_labels=CLASSES, **settings)
    is_video = settings.keys() & {"num_frames", "frames_per_clip"}
    return model_class(config), (4, 3, 32, 32) if is_video else (3, 32, 32)


vit, eva = partial(timm_flat, "VisionTransformer"), partial(timm_flat, "Eva", use_rot_pos_emb=True)

HOSTS = {
    "torchvision_v1": partial(torchvision_mvit, False),
    "torchvision_v2": partial(torchvision_mvit, True),
    "pytorchvideo": pytorchvideo_mvit,
    "timm_mvit": timm_mvit,
    "timm_vit": vit,
    "timm_eva": eva,
    "videomae": partial(transformers_model, "VideoMAEForVideoClassification"),
    "vivit": partial(transformers_model, "VivitForVideoClassification"),
    "timesformer": partial(transformers_model, "TimesformerForVideoClassification"),
    "vjepa2": partial(transformers_model, "VJEPA2ForVideoClassification"),
}
"""One of each family, but for the towers."""

TOWERS = {
    "vit": partial(transformers_model, "ViTForImageClassification"),
    "dinov2": partial(transformers_model, "Dinov2Model"),
    "dinov3": partial(transformers_model, "DINOv3ViTModel", num_register_tokens=2),
    "clip": partial(transformers_model, "CLIPVisionModel"),
    "siglip": partial(transformers_model, "SiglipVisionModel"),
}
"""transformers' image models."""

MVIT_VARIANTS = {
    "torchvision_v2_uneven": partial(torchvision_mvit, True, frames=6, size=(40, 28)),
    "pytorchvideo_no_class": partial(pytorchvideo_mvit, cls_embed_on=False),
    "pytorchvideo_pool_first": partial(pytorchvideo_mvit, pool_first=True),
    "pytorchvideo_max": partial(pytorchvideo_mvit, pooling_mode="max"),
    "pytorchvideo_avg": partial(pytorchvideo_mvit, pooling_mode="avg", pool_kvq_kernel=[1, 3, 3]),
    "pytorchvideo_images": partial(
        pytorchvideo_mvit,
        use_2d_patch=True,
        temporal_size=1,
        conv_patch_embed_kernel=[7, 7],
        conv_patch_embed_stride=[4, 4],
        conv_patch_embed_padding=[3, 3],
    ),
    "timm_mvit_class": partial(timm_mvit, use_cls_token=True),
    "timm_mvit_late_widening": partial(timm_mvit, expand_attn=False, use_abs_pos=True),
    "timm_mvit_max": partial(timm_mvit, mode="max", size=48),
}

VARIANTS = MVIT_VARIANTS | TOWERS
VARIANTS |= {
    "pytorchvideo_headless": partial(pytorchvideo_mvit, head=None),
    "timm_mvit_tokens": partial(timm_mvit, num_classes=0, global_pool=""),
    "timm_vit_registers": partial(vit, reg_tokens=2, no_embed_class=True),
    "timm_vit_no_prefix": partial(vit, class_token=False, global_pool="avg"),
    "timm_vit_map": partial(vit, class_token=False, global_pool="map"),
    "timm_vit_max": partial(vit, global_pool="max"),
    "timm_vit_avgmax": partial(vit, global_pool="avgmax", dynamic_img_size=True),
    "timm_vit_headless": partial(vit, num_classes=0),
    "timm_eva_mixed": partial(eva, rope_type="mixed", num_reg_tokens=2, global_pool="token"),
    "timm_eva_dinov3": partial(
        eva, rope_type="dinov3", rope_rotate_half=True, dynamic_img_size=True
    ),
    "timm_eva_no_rope": partial(eva, use_rot_pos_emb=False),
    "videomae_first_token": partial(HOSTS["videomae"], use_mean_pooling=False),
    "videomae_headless": partial(transformers_model, "VideoMAEModel"),
    "vivit_headless": partial(transformers_model, "VivitModel"),
    "videomae_pretraining": partial(transformers_model, "VideoMAEModel", use_mean_pooling=False),
    "timesformer_headless": partial(transformers_model, "TimesformerModel"),
    "timesformer_joint": partial(
        transformers_model, "TimesformerModel", attention_type="joint_space_time"
    ),
    "vjepa2_headless": partial(transformers_model, "VJEPA2Model"),
    "vit_headless": partial(transformers_model, "ViTModel"),
    "dinov2_classifier": partial(transformers_model, "Dinov2ForImageClassification"),
    "dinov2_registers": partial(transformers_model, "Dinov2WithRegistersForImageClassification"),
    "clip_classifier": partial(transformers_model, "CLIPForImageClassification"),
    "clip_projection": partial(transformers_model, "CLIPVisionModelWithProjection"),
    "siglip_classifier": partial(transformers_model, "SiglipForImageClassification"),
}


def build(name="torchvision_v2", seed=0, batch=3, **overrides):
    """A host in eval mode and a batch for it, the same on every call."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        model, shape = (HOSTS | VARIANTS)[name](**overrides)
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
        for module in model.modules():
            if isinstance(module, nn.Linear):
                module.weight.normal_(std=module.in_features**-0.5)
        return model.eval(), torch.randn(batch, *shape)


def wrapped(name="torchvision_v2", **options):
    """A wrapped host whose views' prompts are far apart, and a batch for it."""
    from pov_prompts import wrap_with_view_prompts

    host, clips = build(name)
    torch.manual_seed(0)
    model = wrap_with_view_prompts(host, **{"views": VIEWS} | options)
    for parameter in model.view_prompts.parameters():
        nn.init.normal_(parameter)
    return model, clips


def tensor_of(output):
    return output if isinstance(output, torch.Tensor) else output[0]


def assert_equal(first, second, tolerance=1e-5):
    torch.testing.assert_close(tensor_of(first), tensor_of(second), atol=tolerance, rtol=tolerance)


def assert_differs(first, second):
    assert (tensor_of(first) - tensor_of(second)).abs().max() > 1e-4
