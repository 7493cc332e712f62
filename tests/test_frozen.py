"""The frozen recipe: motion, simulated views, the feature cache, and keeping cameras."""

import copy
import json

import pytest
import torch
from torch.nn import functional as F

from pov_prompts import (
    adapt,
    evaluate,
    export_onnx,
    load_backbone,
    load_pretrained,
    train_frozen,
    wrap_with_view_prompts,
)
from pov_prompts.method import motion
from pov_prompts.method.mixture import MixedHeads
from pov_prompts.runs.settings import KINETICS, RECOMMENDED, TrainSettings
from pov_prompts.training.heads import Sample, solve_heads
from pov_prompts.training.ridge import PENALTY, Standardised
from pov_prompts.training.simulation import following
from tests.clips import action_frames, write_csv, write_video
from tests.conftest import TINY, cli
from tests.hosts import assert_equal

STEPS = [(1, 0), (-1, 0), (0, 1), (0, -1)]


def drifting(step, seed, frames=4, side=32):
    """`[3, T, H, W]`: a smooth random texture that moves by `step` pixels, right and down."""
    coarse = torch.randn(1, 3, 12, 12, generator=torch.Generator().manual_seed(seed))
    texture = F.interpolate(coarse, 2 * side, mode="bicubic")[0]
    moved = [texture.roll((t * step[1], t * step[0]), (1, 2)) for t in range(frames)]
    return torch.stack(moved, 1)[..., side // 2 : -side // 2, side // 2 : -side // 2]


def footage(count, seed):
    labels = torch.arange(count) % 4
    return torch.stack([drifting(STEPS[k], seed + i) for i, k in enumerate(labels)]), labels


def fresh():
    torch.manual_seed(0)
    options = {"num_frames": 4, "size": 32, "framewise": True, "pretrained": False}
    backbone, _ = load_backbone("timm/test_vit", **options)
    return wrap_with_view_prompts(backbone, ["front"], num_tokens=0, classes=list("rldu")).eval()


@pytest.fixture(scope="module")
def trained():
    train_frozen(model := fresh(), *footage(32, 0), "front")
    return model


@pytest.mark.parametrize("step", [(1, 0), (-2, 1), (0, -4)])
def test_flow_finds_a_known_shift(step):
    flow = motion.optical_flow(drifting(step, 0, side=48).mean(0)[None])
    found = flow[..., 10:-10, 10:-10].flatten(3).median(3).values
    assert_equal(found, torch.tensor(step).float().expand(1, 3, 2), 0.25)


def test_a_still_or_black_clip_has_no_motion():
    clips = torch.stack([drifting((0, 0), 0).mean(0), torch.zeros(4, 32, 32)])
    described = motion.describe_motion(clips)
    assert described.shape == (2, motion.SIZE) and described[:, :288].abs().max() < 2e-3


def test_the_head_tells_directions_on_textures_that_it_never_saw(trained):
    assert isinstance(trained.host.classifier, MixedHeads)
    assert evaluate(trained, *footage(40, 100)).top1 > 0.75


def test_heads_for_simulated_views_survive_saving_state_dicts_and_export(trained, tmp_path):
    clips, other = footage(3, 50)[0], fresh()
    trained.save_pretrained(tmp_path / "adapter")
    other.load_state_dict(trained.state_dict())
    for loaded in (load_pretrained(tmp_path / "adapter"), other):
        assert torch.equal(loaded(clips), trained(clips))
    export_onnx(trained, tmp_path / "model.onnx")  # It compares the file with PyTorch.


def test_each_clip_gets_the_head_of_its_kind_and_one_kind_is_plain_ridge():
    torch.manual_seed(0)
    labels, emphasis = torch.arange(60) % 3, torch.full((40,), 1 / 40)
    centres, shares = torch.randn(3, 40), torch.eye(3)[labels]
    first, second = (
        centres[(labels + turn) % 3] + shift + 0.3 * torch.randn(60, 40)
        for turn, shift in ((0, 0), (1, 5))
    )
    heads, _ = solve_heads([Sample(x, shares, torch.arange(60)) for x in (first, second)], emphasis)
    mixed = MixedHeads(40, 3, 2)
    values = (heads.weights[0], heads.biases[0], *heads[2:], emphasis, *(t[1:] for t in heads[:2]))
    mixed.load_state_dict(dict(zip(mixed.state_dict(), values, strict=True)))
    assert all(torch.equal(mixed(x).argmax(1), labels) for x in (first, second))

    inputs = Standardised(first)
    system = inputs.rows.T @ inputs.rows + PENALTY * torch.eye(40)
    plain = torch.linalg.solve(system, inputs.rows.T @ shares).T / inputs.scale
    alone = solve_heads([Sample(first, shares, torch.arange(60))], emphasis)[0].weights[0]
    assert_equal(F.normalize(alone), F.normalize(plain), 1e-3)


def test_a_simulated_head_camera_keeps_the_boxes_in_the_middle():
    torch.manual_seed(0)
    clip, boxes = torch.zeros(3, 4, 64, 96), torch.full((4, 3, 4), torch.nan)
    for step in range(4):
        x, y = 20 + 16 * step, 40 - 6 * step
        clip[:, step, y - 4 : y + 4, x - 4 : x + 4] = 1
        boxes[step, 1] = torch.tensor([x - 4, y - 4, x + 4, y + 4])
    assert following(clip, boxes)[:, :, 32, 48].min() > 0.9


@pytest.fixture
def counted(trained, tmp_path):
    """A model with a cache, and a list that gets the size of each batch that its backbone runs."""
    model, batches = copy.deepcopy(trained), []
    model.cache_features(tmp_path / "cache")
    layer = model.host.blocks[0].mlp.fc1
    layer.register_forward_hook(lambda _, x, __: batches.append(len(x[0]) // 4))
    return model, batches


def test_cached_features_give_the_same_results_without_the_backbone(trained, counted):
    (model, batches), (clips, labels), plain = counted, footage(16, 200), copy.deepcopy(trained)
    evaluate(model, clips[:10], labels[:10])
    for one in (model, plain):
        adapt(one, "wrist", clips.flip(3), teachers={"front": clips}, refine=False)
    assert sum(batches) == 32
    train_frozen(model, clips, labels.flip(0), "front", simulate=False)
    train_frozen(plain, clips, labels.flip(0), "front", simulate=False)
    found, wanted = (evaluate(one, clips.flip(3), labels, "wrist") for one in (model, plain))
    assert sum(batches) == 32 and torch.equal(found.predictions, wanted.predictions)
    assert_equal(model(clips, "wrist"), plain(clips, "wrist"), 1e-2)


@pytest.mark.parametrize("change", ["pixels", "weights", "prompts", "precision"])
def test_the_cache_is_not_used_once_anything_has_changed(counted, change):
    (model, batches), (clips, labels) = counted, footage(4, 300)
    model.add_view("wrist", rank=2)
    evaluate(model, clips, labels, "wrist")
    if change == "pixels":
        clips[:, 0, 0, 0, 0] += 1
    elif change == "weights":
        model.host.blocks[1].mlp.fc1.weight.data[0, 0] += 0.1
    elif change == "prompts":
        model.view_prompts["wrist"].bottleneck.up[0].data[0, 0] = 0.1
    precision = "bfloat16" if change == "precision" else "float32"
    evaluate(model, clips, labels, "wrist", precision=precision)
    assert sum(batches) == 8


def test_commands_share_a_cache_and_notice_a_replaced_file(tiny_run, tmp_path, monkeypatch):
    rows = [{"video": tmp_path / "a.mp4", "view": "a", "label": "open"}]
    write_video(rows[0]["video"], action_frames(0), 8)
    manifest, cache = write_csv(tmp_path / "a.csv", rows), ["--cache", tmp_path / "cache"]

    def best(*options):
        return cli("predict", tiny_run, manifest, "--json", *options).json[0]["predictions"][0]

    cli("evaluate", tiny_run, manifest, *cache)
    first = best()
    with monkeypatch.context() as patch:
        patch.delattr("pov_prompts.training.reading._run")
        assert best(*cache) == first | {"probability": pytest.approx(first["probability"])}
        patch.delattr("pov_prompts.data.dataset.ClipDataset.__getitem__")
        cli("evaluate", tiny_run, manifest, *cache)
    write_video(rows[0]["video"], action_frames(1), 8)
    assert best(*cache)["label"] == best()["label"] != first["label"]


def test_the_default_recipe_is_the_frozen_one_and_the_papers_keep_their_mvit():
    def recipe(source=None, **flags):
        settings = TrainSettings.load(source, flags)
        return settings.backbone_name, settings.is_frozen

    assert recipe() == recipe(stage="views") == (RECOMMENDED, True)
    assert recipe("paper-h2o") == recipe(stage="all") == recipe(lora=4) == (KINETICS, False)
    assert recipe(backbone="mvit-tiny") == ("mvit-tiny", False)
    wide = load_backbone("timm/test_vit", framewise=True, pretrained=False, aspect=9 / 16)
    assert wide[1].size == (6 * 16, 11 * 16)


def test_training_a_run_on_one_more_class_keeps_its_added_camera(tmp_path):
    def manifest(name, classes, views):
        rows = []
        for take in range(6 * classes):
            for view in views:  # The new camera shows the first two actions in each other's colour.
                frames = action_frames((take % classes) ^ (view == "c"), seed=take)
                video = write_video(tmp_path / f"{name}-{view}-{take}.mp4", frames, 8)
                rows.append({"video": video, "view": view, "label": take % classes, "event": take})
        return write_csv(tmp_path / f"{name}.csv", rows)

    first, second, third = (tmp_path / name for name in ("first", "second", "third"))
    two = manifest("two", 2, "ac")
    cli("train", two, "--views", "a", *TINY, "--stage", "views", "--out", first)
    assert json.loads((first / "config.json").read_text())["num_tokens"] == 0
    cli("adapt", first, two, "--view", "c", "--no-refine", "--out", second)
    more = ["train", manifest("three", 3, "a"), "--backbone", second]
    said = cli(*more, "--stage", "views", "--out", third).err
    assert "its head for 2 of the 3 classes" in said and "teach it '2'" in said
    assert cli("evaluate", third, two, "--json").json["views"]["c"]["action"]["top1"] == 1
    said = cli(*more, "--epochs", 1, "--no-starter", "--out", tmp_path / "tuned").err
    assert "'c' must be adapted again" in said
