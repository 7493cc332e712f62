"""torchvision's Kinetics MViTs, and `mvit-tiny`, which is built from the same class."""

from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.backbones.family import KINETICS_CROP, KINETICS_STATISTICS, Built, resize_parameter
from pov_prompts.backbones.preprocessing import Preprocessing
from pov_prompts.hosts.pooling.host import grid_after

NAMES = ("mvit_v2_s", "mvit_v1_b")
AS_TRAINED = Preprocessing(16, (224, 224), *KINETICS_STATISTICS, crop=KINETICS_CROP, rate=7.5)


def _resize(model: Any, shape: tuple[int, int, int]) -> None:
    """Resize v1's absolute position embeddings. v2 interpolates its relative ones on each call."""
    encoding, grid = model.pos_encoding, grid_after(model.conv_proj, shape)
    resize_parameter(encoding, "temporal_pos", [encoding.temporal_size], grid[:1])
    resize_parameter(encoding, "spatial_pos", encoding.spatial_size, grid[1:])
    encoding.temporal_size, encoding.spatial_size = grid[0], grid[1:]


def build(name: str, pretrained: bool) -> Built:
    from torchvision.models import get_model, get_model_weights

    if name not in NAMES:
        raise InputError(f"Unknown torchvision model {name!r}. Choose from {listed(NAMES)}.")
    model, classes = get_model(name), None
    if pretrained:
        weights = get_model_weights(name).KINETICS400_V1
        model.load_state_dict(weights.get_state_dict(weights_only=True, check_hash=True))
        classes = list(weights.meta["categories"])
    preprocessing = AS_TRAINED if pretrained else AS_TRAINED.for_a_new_head()
    return Built(model, f"torchvision/{name}", preprocessing, _resize, classes)


def build_tiny() -> Built:
    """An MViTv2 of 0.5 million weights, for 8 frames of 64 x 64."""
    from torchvision.models.video.mvit import MSBlockConfig, MViT

    # Heads, input width, output width, query stride, key and value stride.
    layers = [(1, 48, 48, 1, 2), (2, 48, 96, 2, 1), (2, 96, 96, 1, 1), (4, 96, 128, 2, 1)]
    model = MViT(
        spatial_size=(64, 64),
        temporal_size=8,
        block_setting=[
            MSBlockConfig(heads, narrow, wide, [3, 3, 3], [3, 3, 3], [1, q, q], [1, kv, kv])
            for heads, narrow, wide, q, kv in layers
        ],
        residual_pool=True,
        residual_with_cls_embed=False,
        rel_pos_embed=True,
        proj_after_attn=True,
        dropout=0.0,
        stochastic_depth_prob=0.1,
        patch_embed_kernel=(3, 11, 11),
        patch_embed_stride=(2, 8, 8),
        patch_embed_padding=(1, 2, 2),
    )
    # Most patch filters start with zero mean over time, so they respond only to motion. A small
    # data set is not enough to learn that.
    moving = model.conv_proj.weight.data[12:]
    moving.copy_(4 * (moving - moving.mean(2, keepdim=True)))
    return Built(model, "mvit-tiny", Preprocessing(8, (64, 64), *KINETICS_STATISTICS), _resize)
