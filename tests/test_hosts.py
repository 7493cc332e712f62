"""Every host, against its own output and against a slow, plain reference."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pov_prompts import Host, InputError, register_host, wrap_with_view_prompts
from pov_prompts.hosts import host_of
from pov_prompts.hosts.transformers_video import VJEPA2
from tests.hosts import (
    HOSTS,
    MVIT_VARIANTS,
    VARIANTS,
    assert_differs,
    assert_equal,
    build,
    tensor_of,
    transformers_model,
    wrapped,
)

every_host = pytest.mark.parametrize("name", HOSTS | VARIANTS)


@every_host
def test_with_prompts_off_the_output_is_the_hosts(name):
    model, clips = wrapped(name)
    expected = build(name)[0](clips)
    with model.prompts_disabled():
        output = model(clips)
    assert type(output) is type(expected)
    assert_equal(output, expected)
    assert tensor_of(model(clips)).shape == tensor_of(expected).shape
    assert_differs(model(clips), expected)
    assert model.features(clips).ndim == 2


@every_host
def test_a_mixed_batch_equals_its_clips_run_alone(name):
    model, clips = wrapped(name)
    views = ["front", None, "top"]
    alone = [tensor_of(model(clip[None], view)) for clip, view in zip(clips, views, strict=True)]
    assert_equal(model(clips, views), torch.cat(alone))
    assert_differs(model(clips, "front"), model(clips, "top"))


@pytest.mark.parametrize("name", [*HOSTS, *MVIT_VARIANTS])
def test_weight_gradients_are_the_hosts(name):
    model, clips = wrapped(name)
    host = build(name)[0]
    model.backbone.requires_grad_(True)
    with model.prompts_disabled():
        tensor_of(model(clips)).square().sum().backward()
    tensor_of(host(clips)).square().sum().backward()
    for ours, theirs in zip(model.backbone.parameters(), host.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=2e-4, rtol=2e-4)


def plain_block(block, x, grid, num_prompts):
    """torchvision's block as the method describes it, a head at a time, with prompts last."""
    attn, count = block.attn, 1 + grid[0] * grid[1] * grid[2]

    def pooled(pool, tokens):
        if pool is None:
            return tokens, grid
        own, new_grid = pool(tokens[:, :count], grid)
        prompts = tokens[:, count:]
        return torch.cat([own, pool.norm_act(prompts) if pool.norm_act else prompts], 1), new_grid

    from torchvision.models.video.mvit import _add_rel_pos

    normed, heads = block.norm1(x), []
    qkv = attn.qkv(normed).unflatten(-1, (3, attn.num_heads, -1))
    for head in range(attn.num_heads):
        q, q_grid = pooled(attn.pool_q, qkv[:, :, 0, head])
        k, k_grid = pooled(attn.pool_k, qkv[:, :, 1, head])
        v, _ = pooled(attn.pool_v, qkv[:, :, 2, head])
        scores = attn.scaler * q @ k.mT
        if attn.rel_pos_h is not None:
            zeros = torch.zeros_like(scores[:, None, :-num_prompts, :-num_prompts])
            tables = (attn.rel_pos_h, attn.rel_pos_w, attn.rel_pos_t)
            bias = _add_rel_pos(zeros, q[:, None, :-num_prompts], q_grid, k_grid, *tables)
            scores = scores + F.pad(bias[:, 0], (0, num_prompts, 0, num_prompts))
        residual = F.pad(q[:, 1:], (0, 0, 1, 0)) if attn.residual_pool else 0
        heads.append(scores.softmax(-1) @ v + residual)
    shortcut = block.project(normed) if block.project and block.proj_after_attn else x
    x = pooled(block.pool_skip, shortcut)[0] + attn.project(torch.cat(heads, -1))
    normed = block.norm2(x)
    shortcut = block.project(normed) if block.project and not block.proj_after_attn else x
    return shortcut + block.mlp(normed), q_grid


@pytest.mark.parametrize("name", ["torchvision_v1", "torchvision_v2", "torchvision_v2_uneven"])
@pytest.mark.parametrize("level", ["model", "block", "layer", [1, 3]])
def test_the_prompted_step_equals_a_plain_reference(name, level):
    model, clips = wrapped(name, level=level, num_tokens=3)
    model.backbone.requires_grad_(True)
    exact, ids = copy.deepcopy(model).double(), torch.tensor([2, 0, 2])
    host, encoding = exact.backbone, exact.backbone.pos_encoding
    x = encoding(host.conv_proj(clips.double()).flatten(2).mT)
    grid, held = (encoding.temporal_size, *encoding.spatial_size), 0
    for index, block in enumerate(host.blocks):
        if str(index) in model.view_prompts.tokens:
            new = exact.view_prompts.tokens[str(index)][ids]
            x, held = torch.cat([x[:, : x.shape[1] - held], new], 1), 3
        x, grid = plain_block(block, x, grid, held) if held else block(x, grid)
    expected, found = host.head(host.norm(x)[:, 0]), model(clips, ids)
    assert_equal(found, expected.float())
    ours, theirs = (
        torch.autograd.grad(y.square().sum(), list(owner.parameters()))
        for y, owner in ((found, model), (expected, exact))
    )
    torch.testing.assert_close(ours, theirs, atol=2e-4, rtol=2e-4, check_dtype=False)


def test_eva_prompts_act_as_unrotated_prefix_tokens():
    model, clips = wrapped("timm_eva", level="model")
    host = build("timm_eva")[0]
    x, rope = host._pos_embed(host.patch_embed(clips))
    x = torch.cat([model.view_prompts.tokens["0"][1].expand(3, -1, -1), x], 1)
    for block in host.blocks:
        block.attn.num_prefix_tokens += 2
        x = block(x, rope=rope)
    assert_equal(model(clips, "side"), host.forward_head(host.norm(x[:, 2:])))


@pytest.mark.parametrize(
    ("name", "widths"),
    [
        ("torchvision_v1", {0: 8, 1: 16, 3: 32}),
        ("torchvision_v2", {0: 8, 1: 8, 3: 16}),
        ("pytorchvideo", {0: 8, 1: 16, 3: 32}),
        ("timm_mvit", {0: 8, 1: 8, 3: 16}),
        ("vivit", {0: 32, 1: 32, 2: 32, 3: 32}),
    ],
)
def test_block_level_prompts_go_to_the_start_of_each_stage(name, widths):
    assert wrapped(name)[0].view_prompts.widths == widths


@pytest.mark.parametrize(
    "shape",
    [(2, 3, 8, 32, 32), (2, 3, 4, 40, 40), (2, 4, 3, 32, 32), (2, 3, 1, 64, 32), (3, 4, 32, 32)],
)
def test_a_wrong_shape_is_named_beside_the_right_one(shape):
    with pytest.raises(InputError) as error:
        wrapped()[0](torch.zeros(shape))
    assert "(B, 3, 4, 32, 32)" in str(error.value) and str(shape) in str(error.value)


def test_timm_mvit_takes_the_smaller_images_that_its_host_takes():
    model, _ = wrapped("timm_mvit")
    images = torch.randn(2, 3, 16, 32)
    with model.prompts_disabled():
        assert_equal(model(images), model.backbone(images))
    with pytest.raises(InputError, match="shape"):
        model(torch.randn(2, 3, 64, 64))


@pytest.mark.parametrize("training", [False, True])
def test_a_final_softmax_is_left_off(training):
    host, clips = build("pytorchvideo", head_activation=nn.Softmax)
    probabilities = host(clips)
    model = wrap_with_view_prompts(host).train(training)
    with model.prompts_disabled():
        assert_equal(model(clips).softmax(1), probabilities)


def test_other_architectures_are_refused_by_name():
    with pytest.raises(
        InputError, match=r"torch\.Linear cannot .*Eva.*register_host.*num_tokens=0"
    ):
        wrap_with_view_prompts(nn.Linear(2, 2))


def test_a_host_that_differs_is_refused_even_behind_a_head_of_zeros():
    host, _ = build()
    nn.init.zeros_(host.head[1].weight)
    host.train().blocks[1].attn.scaler *= 2
    with pytest.raises(InputError, match="differs from its own forward"):
        wrap_with_view_prompts(host)
    assert host.training and all(p.requires_grad for p in host.parameters())


def test_hooks_on_a_hosts_layers_still_apply():
    model, clips = wrapped()
    attn = model.backbone.blocks[1].attn
    for layer in (attn.qkv, attn.pool_k.pool):
        layer.register_forward_hook(lambda module, inputs, output: output.square())
    with model.prompts_disabled():
        assert_equal(model(clips), model.backbone(clips))


@pytest.mark.parametrize("name", [*HOSTS, "dinov2_registers", "dinov3", "clip", "siglip", "vit"])
def test_patch_tokens_are_sorted_by_time_and_place(name):
    """A change in the last frame's top right corner must show there, and in no earlier step."""
    model, clips = build(name, batch=1)
    host, changed = host_of(model), clips.clone()
    last = changed.select(host.layout.index("T"), -1) if "T" in host.layout else changed
    last[..., 0, -1] += 5
    before, after = (host.by_time(host.embed(x)[0]) for x in (clips, changed))
    moved = (after - before)[0].norm(dim=-1) > 1e-4
    side = round(moved.shape[1] ** 0.5)
    assert moved.nonzero().tolist() == [[len(moved) - 1, side - 1]] and side**2 == moved.shape[1]


def test_the_check_refuses_prompts_that_shift_rotary_positions():
    """Even with stock initial weights, whose attention is all but even."""
    torch.manual_seed(0)
    model, _ = transformers_model("VJEPA2ForVideoClassification")

    class Shifting(VJEPA2):
        def run_block(self, index, tokens, context, num_prompts):
            return self.blocks[index](tokens)[0], None

    model.__class__ = type("Mine", (type(model),), {})
    register_host(type(model), Shifting)
    with pytest.raises(InputError, match="swapping two prompts changes layer 0"):
        wrap_with_view_prompts(model)


@pytest.mark.parametrize(
    ("layer", "stated_width", "message"),
    [
        (nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Flatten(1, 2)), 8, "with prompts failed"),
        (nn.Identity(), 6, "with prompts failed"),
        (nn.AdaptiveAvgPool2d((4, 8)), 8, "prompts change the shape|swapping"),
    ],
)
def test_the_check_refuses_a_host_that_works_only_without_prompts(layer, stated_width, message):
    class Mine(nn.Sequential):
        pass

    class MyHost(Host):
        layout, input_shape = "BNC", (4, 3)
        blocks = property(lambda self: self.model[1:])

        def width(self, index):
            return stated_width

        def embed(self, clips):
            return self.model[0](clips), None

        def pool(self, tokens):
            return tokens

    register_host(Mine, MyHost)
    with pytest.raises(InputError, match=message):
        wrap_with_view_prompts(Mine(nn.Linear(3, 8), layer))
