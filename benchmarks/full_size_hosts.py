"""Check that full-size hosts, with random weights, equal their wrapped form with prompts off.

python benchmarks/full_size_hosts.py
"""

from functools import partial

import timm
import torch
import transformers
from pytorchvideo.models import hub
from torchvision.models import video

from pov_prompts import wrap_with_view_prompts
from pov_prompts.method.losses import logits_of

TIMM = [
    *(f"mvitv2_{size}" for size in ("tiny", "small", "base", "large")),
    *(f"mvitv2_{size}_cls" for size in ("small", "base", "large", "huge")),
    *("vit_base_patch16_224", "eva02_small_patch14_224", "vit_small_patch16_dinov3"),
]
HOSTS = {
    "mvit_v1_b": video.mvit_v1_b,
    "mvit_v2_s": video.mvit_v2_s,
    "mvit_base_16x4": hub.mvit_base_16x4,
    "mvit_base_32x3": hub.mvit_base_32x3,
    "mvit_base_16": hub.mvit_base_16,
    **{name: partial(timm.create_model, name, num_classes=10) for name in TIMM},
    "videomae": lambda: transformers.VideoMAEForVideoClassification(transformers.VideoMAEConfig()),
    "vivit": lambda: transformers.VivitForVideoClassification(transformers.VivitConfig()),
}

if __name__ == "__main__":
    for name, build in HOSTS.items():
        model = wrap_with_view_prompts(build()).eval()
        clip = torch.randn(1, *model.host.input_shape)
        with torch.no_grad(), model.prompts_disabled():
            ours, theirs = logits_of(model(clip)), logits_of(model.backbone(clip))
        gap = (ours - theirs).norm() / theirs.norm()
        print(
            f"{name:26} relative gap {gap:.0e}  layer: width {model.view_prompts.widths}",
            flush=True,
        )
        assert gap < 1e-4, name
