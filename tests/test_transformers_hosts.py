"""transformers' models: their outputs, their prompts, and loading them, on releases 4 and 5."""

import json

import pytest
import torch
import transformers
from torch.nn import functional as F

from pov_prompts import (
    InputError,
    load_backbone,
    load_pretrained,
    load_view_prompts,
    wrap_with_view_prompts,
)
from pov_prompts.backbones.weights.names import named_weights
from pov_prompts.method.pooling import describe_layer
from tests.hosts import TOWERS, assert_differs, assert_equal, build, tensor_of, wrapped
from tests.test_backbones import assert_round_trips, clips_for
from tests.test_heads import with_head

VIDEO = ["videomae", "vivit", "timesformer", "vjepa2"]
HALVES = {"mean": [0.5] * 3, "std": [0.5] * 3}


@pytest.mark.parametrize("name", [*VIDEO, "vit", "dinov2_classifier", "clip_classifier"])
def test_keywords_and_outputs_are_kept(name):
    model, clips = wrapped(name)
    keyword = "pixel_values_videos" if name == "vjepa2" else "pixel_values"
    call = {keyword: clips, "labels": torch.tensor([0, 1, 4]), "output_hidden_states": True}
    with model.prompts_disabled():
        ours, theirs = model(**call), model.backbone(**call)
    assert_equal(ours.loss, theirs.loss)
    assert len(ours.hidden_states) == len(theirs.hidden_states) == 5
    # Some releases give the last one after the final norm.
    torch.testing.assert_close(ours.hidden_states[:-1], theirs.hidden_states[:-1])
    prompted = model(**call, view="top")
    assert_equal(prompted.loss, F.cross_entropy(prompted.logits, call["labels"]))
    assert len({state.shape for state in prompted.hidden_states}) == 1
    assert isinstance(model(clips, return_dict=False), tuple)


@pytest.mark.parametrize("name", ["vit", "clip", "siglip"])
def test_a_tower_stretches_its_positions_only_when_asked(name):
    model, images = wrapped(name)[0], torch.randn(1, 3, 16, 40)
    with model.prompts_disabled():
        found = model(images, interpolate_pos_encoding=True)
    assert_equal(found, model.backbone(images, interpolate_pos_encoding=True))
    with pytest.raises(InputError, match="shape"):
        model(images)


@pytest.mark.parametrize("name", ["dinov2", "clip", "siglip", "clip_projection", "vit_headless"])
def test_the_pooled_output_follows_a_views_head(name):
    model, clips = wrapped(name)
    expected = with_head(model, clips)
    if name == "vit_headless":
        expected = model.backbone.pooler(expected[:, None])
    place = 0 if name == "clip_projection" else 1
    assert_equal(model(clips, "side")[place], expected, 1e-4)
    assert_equal(model(clips, "side", return_dict=False)[place], expected, 1e-4)


def test_timesformer_prompts_act_as_more_class_tokens():
    """The stock layer gives the reference, with the prompt put into its attention over space."""
    model, clips = wrapped("timesformer", level="model", num_tokens=1)
    host = build("timesformer")[0]
    prompt = model.view_prompts.tokens["0"][1].expand(3, -1, -1)
    x = host.timesformer.embeddings(clips)
    for block in host.timesformer.encoder.layer:
        front, added = block.layernorm_before(prompt).repeat_interleave(4, 0), []

        def take(_, __, output, added=added):
            added.append(output[0][:, :1].unflatten(0, (3, 4)).mean(1))
            return (output[0][:, 1:],)

        block.attention.register_forward_pre_hook(lambda _, a, f=front: torch.cat([f, a[0]], 1))
        block.attention.register_forward_hook(take)
        x, prompt = block(x)[0], prompt + added[0]
        prompt = prompt + block.output(block.intermediate(block.layernorm_after(prompt)))
    assert_equal(model(clips, "side"), host.classifier(host.timesformer.layernorm(x[:, 0])))


def test_timesformer_with_no_output_for_a_clip_is_refused():
    with pytest.raises(InputError, match=r"space_only.*num_tokens=0"):
        wrap_with_view_prompts(build("timesformer", attention_type="space_only")[0])


def test_vjepa2_patches_keep_their_rotation_and_prompts_get_none():
    model, clips = wrapped("vjepa2_headless", level="model")
    encoder = build("vjepa2_headless")[0].encoder
    x = encoder.embeddings(clips)
    for layer in encoder.layer:
        rotate, ids = layer.attention.apply_rotary_embeddings, layer.attention.get_position_ids(x)
        layer.attention.apply_rotary_embeddings = lambda qk, _, rotate=rotate, ids=ids: torch.cat(
            [rotate(qk[:, :, :-2], ids), qk[:, :, -2:]], 2
        )
    x = torch.cat([x, model.view_prompts.tokens["0"][1].expand(3, -1, -1)], 1)
    for layer in encoder.layer:
        x = layer(x)[0]
    assert_equal(model(clips, "side"), encoder.layernorm(x[:, :-2]))
    assert model(clips[:, :2]).last_hidden_state.shape == (3, 16, 32)
    with pytest.raises(InputError, match="shape"):
        model(clips[..., :16])


@pytest.mark.parametrize("name", [*VIDEO, "vit", "dinov3", "clip"])
def test_lora_takes_effect_and_is_saved(name, tmp_path):
    model, clips = wrapped(name)
    before = model(clips)
    model.add_lora(2)
    trained = [p for p in model.backbone.parameters() if p.requires_grad]
    for parameter in trained:
        parameter.data.normal_(std=0.2)
    expected = model(clips)
    assert_differs(expected, before)
    torch.autograd.grad(tensor_of(expected).square().sum(), trained)  # Raises if one is unused.
    model.save_pretrained(tmp_path)
    assert_equal(load_view_prompts(build(name)[0], tmp_path)(clips), expected)
    model.merge_lora()
    assert_equal(model(clips), expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("videomae", "videomae.encoder.layer.0.attention.attention.query.bias"),
        ("vivit", "vivit.layers.0.attention.q_proj.weight"),
        ("vivit", "vivit.layers.0.attention.o_proj.weight"),
        ("vit", "vit.layers.0.mlp.fc2.weight"),
        ("dinov2", "encoder.layer.0.attention.v_proj.bias"),
        ("dinov3", "model.layer.0.attention.q_proj.weight"),
        ("clip", "encoder.layers.0.mlp.fc1.weight"),
        ("clip_projection", "vision_model.encoder.layers.0.mlp.fc1.weight"),
    ],
)
def test_weights_keep_the_names_that_adapters_store(name, expected):
    assert expected in named_weights(build(name)[0])


@pytest.mark.parametrize("name", VIDEO)
def test_video_models_load_and_fit_other_shapes(name, tmp_path):
    host, clips = build(name)
    host.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="mean= and std="):
        load_backbone(tmp_path)
    assert_equal(load_backbone(tmp_path, **HALVES)[0](clips), host(clips))

    size = (16, 16) if name == "vjepa2" else (16, 40)
    small, preprocessing = load_backbone(tmp_path, num_frames=2, size=size, num_classes=3, **HALVES)
    assert tensor_of(small(clips_for(preprocessing))).shape == (2, 3)
    config = assert_round_trips(small, preprocessing, tmp_path / "run")
    assert str(tmp_path) not in json.dumps(config)


def test_vjepa2_at_another_size_equals_one_built_for_it(tmp_path):
    host = build("vjepa2")[0]
    host.save_pretrained(tmp_path)
    native = build("vjepa2", crop_size=24)[0]
    native.load_state_dict(host.state_dict())
    backbone, preprocessing = load_backbone(tmp_path, size=24, **HALVES)
    assert_equal(backbone(clips_for(preprocessing)), native(clips_for(preprocessing)))
    with pytest.raises(InputError, match="square"):
        load_backbone(tmp_path, size=(16, 40), **HALVES)


@pytest.mark.parametrize(
    "kind",
    [f"{a}{b}Processor" for a in ("VideoMAE", "Vivit", "VJEPA2") for b in ("Image", "Video")],
)
def test_pixels_are_those_of_the_folders_processor(kind, tmp_path):
    if not hasattr(transformers, kind):
        pytest.skip(f"This release has no {kind}")
    build("vivit")[0].save_pretrained(tmp_path)
    statistics = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2] * 3}
    processor = getattr(transformers, kind)(do_resize=False, do_center_crop=False, **statistics)
    processor.save_pretrained(tmp_path)
    frames = torch.randint(256, (4, 3, 32, 32)).byte()
    [theirs] = processor(list(frames.permute(0, 2, 3, 1).numpy()), return_tensors="pt").values()
    assert_equal(load_backbone(tmp_path)[1](frames[None]), theirs, 1e-4)


@pytest.mark.parametrize("name", ["videomae_pretraining", "vjepa2_headless"])
def test_a_model_that_was_only_pretrained_gives_its_tokens_mean(name, tmp_path):
    host, clips = build(name)
    expected = host(clips).last_hidden_state.mean(1)
    host.save_pretrained(tmp_path)
    backbone, preprocessing = load_backbone(tmp_path, **HALVES)
    assert_equal(backbone(clips), expected)
    for model in map(wrap_with_view_prompts, (host, backbone)):
        with model.prompts_disabled():
            assert_equal(model.features(clips), expected)
    headed = load_backbone(tmp_path, num_classes=3, **HALVES)[0]
    assert_round_trips(headed, preprocessing, tmp_path / "run")
    headed.save_pretrained(tmp_path / "tuned")
    assert_equal(load_backbone(tmp_path / "tuned", **HALVES)[0](clips), headed(clips))


def test_an_adapter_that_read_the_first_patch_still_does(tmp_path):
    host, clips = build("videomae_first_token")
    host.videomae.save_pretrained(tmp_path)
    old = wrap_with_view_prompts(host, train_head=True)
    old.save_pretrained(tmp_path / "old")
    backbone = load_backbone(tmp_path, **HALVES)[0]
    own = backbone(clips)
    loaded = load_view_prompts(backbone, tmp_path / "old")
    assert_equal(loaded(clips), old(clips))
    assert_equal(backbone(clips), own)
    loaded.save_pretrained(tmp_path / "again")
    assert_equal(load_pretrained(tmp_path / "again")(clips), old(clips))


@pytest.mark.parametrize(
    "name", [*TOWERS, "dinov2_registers", "clip_classifier", "siglip_classifier"]
)
def test_towers_load_frame_by_frame(name, tmp_path):
    host = build(name)[0]
    host.save_pretrained(tmp_path)
    backbone, preprocessing = load_backbone(tmp_path, num_frames=3, size=(16, 40), **HALVES)
    clip = clips_for(preprocessing, batch=1)
    tower = getattr(host, "vision_model", host)
    options = {} if name.startswith("dino") else {"interpolate_pos_encoding": True}
    states = []
    for module in tower.modules():
        if type(module).__name__.endswith("Layer"):
            module.register_forward_hook(lambda _, __, output: states.append(tensor_of(output)))
    tower(clip[0].transpose(0, 1), **options)
    expected = torch.cat([describe_layer(state[None, :, -10:]) for state in states[1:3]], -1)
    assert_equal(backbone(clip), expected.flatten(1), 1e-4)
    backbone(clip).square().sum().backward()
    assert all(parameter.grad is not None for parameter in backbone.parameters())
    assert_round_trips(backbone, preprocessing, tmp_path / "run")
