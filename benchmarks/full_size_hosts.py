"""Check that full-size hosts, with random weights, equal their wrapped form with prompts off.

python benchmarks/full_size_hosts.py [NAME ...]
"""

import sys
from functools import partial

import timm
import torch
import transformers
from pytorchvideo.models import hub
from torchvision.models import video

from pov_prompts import wrap_with_view_prompts
from pov_prompts.method.outputs import main_tensor

TIMM = [
    *(f"mvitv2_{size}" for size in ("tiny", "small", "base", "large")),
    *(f"mvitv2_{size}_cls" for size in ("small", "base", "large", "huge")),
    *("vit_base_patch16_224", "eva02_small_patch14_224", "vit_small_patch16_dinov3"),
]
TRANSFORMERS = {
    "videomae": transformers.VideoMAEForVideoClassification,
    "vivit": transformers.VivitForVideoClassification,
    "timesformer": transformers.TimesformerForVideoClassification,
    "vjepa2": transformers.VJEPA2ForVideoClassification,
    "vit": transformers.ViTForImageClassification,
    "dinov2": transformers.Dinov2Model,
    "dinov3": transformers.DINOv3ViTModel,
    "clip": transformers.CLIPVisionModelWithProjection,
    "siglip": transformers.SiglipVisionModel,
}


def stock(model_class):
    return model_class(model_class.config_class())


HOSTS = {
    "mvit_v1_b": video.mvit_v1_b,
    "mvit_v2_s": video.mvit_v2_s,
    "mvit_base_16x4": hub.mvit_base_16x4,
    "mvit_base_32x3": hub.mvit_base_32x3,
    "mvit_base_16": hub.mvit_base_16,
    **{name: partial(timm.create_model, name, num_classes=10) for name in TIMM},
    **{name: partial(stock, model_class) for name, model_class in TRANSFORMERS.items()},
}

if __name__ == "__main__":
    for name in sys.argv[1:] or HOSTS:
        torch.manual_seed(0)
        model = wrap_with_view_prompts(HOSTS[name]()).eval()
        clip = torch.randn(1, *model.host.trial_shape)
        with torch.no_grad(), model.prompts_disabled():
            outputs = model(clip), model.backbone(clip)
        ours, theirs = map(main_tensor, outputs)
        gap = (ours - theirs).norm() / theirs.norm()
        widths = model.view_prompts.widths
        print(f"{name:26} relative gap {gap:.0e}  layer: width {widths}", flush=True)
        assert gap < 1e-4, name
