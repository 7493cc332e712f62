"""Prompts that match a new camera's features to the known one's, and sharing them."""

import copy

import pytest
import torch
from torch.nn import functional as F

from pov_prompts import (
    InputError,
    adapt,
    evaluate,
    load_backbone,
    load_cameras,
    train_frozen,
    wrap_with_view_prompts,
)
from pov_prompts.adaptation import matching
from pov_prompts.adaptation.evidence import Footage, Teacher, gather
from pov_prompts.adaptation.variety import training_pairs
from pov_prompts.method.corrections import ViewHead
from pov_prompts.method.view import View
from pov_prompts.training.items import UNLABELLED
from pov_prompts.training.jitter import Jittered
from pov_prompts.training.reading import runtime_for
from tests.hosts import assert_equal, build
from tests.worlds import World


def scenes(count, seed):
    """Pictures of one colour each, under a little texture, and the strongest channel of each."""
    generator = torch.Generator().manual_seed(seed)
    colours = torch.randn(count, 3, generator=generator)
    texture = F.interpolate(torch.randn(count, 3, 4, 4, generator=generator), 32)
    return colours[..., None, None] + 0.1 * texture, colours.argmax(1)


def wrist(pictures):
    return pictures.roll(1, 1)


def bare(**options):
    return wrap_with_view_prompts(build("timm_vit_headless")[0], ["front"], **options)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """An adapter from a backbone with no classifier, and footage with no labels."""
    torch.manual_seed(0)
    model, (front, _) = bare(), scenes(120, 0)
    before = model(front[:4], "front")
    result = adapt(model, "wrist", wrist(front), teachers={"front": front}, learning_rate=0.03)
    assert torch.equal(model(front[:4], "front"), before)
    model.save_pretrained(folder := tmp_path_factory.mktemp("shared"))
    return model, result, folder


def test_prompts_learn_to_pick_out_the_same_moment(shared):
    model, result, _ = shared
    assert result.kept == "refined" and result.retrieval[1] > result.retrieval[0] + 0.2
    assert "with trained prompts" in str(result) and model.view_prompts["wrist"].tokens_moved


def test_a_shared_camera_serves_someone_elses_classes(shared):
    theirs, _, folder = shared
    model, (known, labels), (test, truth) = bare(classes=list("rgb")), scenes(90, 1), scenes(200, 2)
    model.view_prompts["front"] = copy.deepcopy(theirs.view_prompts["front"])
    train_frozen(model, known, labels, "front")
    assert load_cameras(model, folder) == ["wrist"] and model.classes == list("rgb")
    before, after = (evaluate(model, wrist(test), truth, view).top1 for view in (None, "wrist"))
    assert before < 0.2 and after > 0.7
    with pytest.raises(InputError, match="already has a view"):
        load_cameras(model, folder)


def test_cameras_are_refused_by_other_weights_or_tokens(shared):
    other = build("timm_vit_headless")[0]
    other.norm.weight.data += 1
    with pytest.raises(InputError, match="other backbone weights"):
        load_cameras(wrap_with_view_prompts(other, ["front"]), shared[2])
    with pytest.raises(InputError, match="have 2 tokens"):
        load_cameras(bare(num_tokens=3), shared[2])


def test_prompts_that_do_not_help_are_dropped():
    torch.manual_seed(0)
    model, (front, _) = bare(), scenes(60, 0)
    noisy = front + 0.05 * torch.randn_like(front)
    result = adapt(model, "side", noisy, teachers={"front": front}, learning_rate=10.0, epochs=2)
    assert result.retrieval and result.kept != "refined" and not model.view_prompts.ranks


@pytest.mark.parametrize(("mix", "kept"), [("even", "refined"), ("half", "head")])
def test_better_retrieval_alone_is_not_enough_if_classes_are_unfilmed(monkeypatch, mix, kept):
    world, ranks = World(20, 0.8), iter([5, 1])
    model, (moments, _) = world.model(), world.draw(200, mix)
    monkeypatch.setattr(matching, "train_prompts", lambda *given: (View({}), given[2]))
    monkeypatch.setattr(matching, "retrieval", lambda _, rows: torch.full_like(rows, next(ranks)))
    result = adapt(model, "new", world.new(moments), teachers={"front": world.known(moments)})
    assert result.retrieval == [0, 1] and result.kept == kept


@pytest.mark.parametrize(("rank", "share"), [(None, 1), (2, 0)])
def test_prompts_begin_from_the_warm_start(monkeypatch, rank, share):
    model, (front, _), seen = bare(), scenes(40, 0), []
    model.add_view("simulated", rank=3)
    model.view_prompts.starter = model.view_prompts["simulated"].bottleneck.requires_grad_(False)
    model.view_prompts.starter.up[0].normal_()
    model.drop_view("simulated")
    monkeypatch.setattr(
        "pov_prompts.training.stages.Stages.learn",
        lambda *_: seen.append(model.view_prompts["wrist"].bottleneck.up[0][-1]),
    )
    adapt(model, "wrist", wrist(front), teachers={"front": front}, rank=rank)
    assert_equal(seen[0], share * model.view_prompts.starter.up[0][-1])


@pytest.mark.parametrize(
    ("change", "refine", "varied", "used"),
    [
        (50, True, True, True),
        (0, True, True, False),
        (50, False, True, False),
        (50, True, False, False),
    ],
)
def test_unlabelled_clips_take_a_warm_start_that_changes_their_classes(
    monkeypatch, change, refine, varied, used
):
    model, (front, _) = bare(classes=list("abcdefghijklmnopqrst")), scenes(40, 0)
    model.add_view("simulated", rank=3)
    model.view_prompts.starter = model.view_prompts["simulated"].bottleneck.requires_grad_(False)
    model.view_prompts.starter.up[0].normal_().mul_(change)
    model.drop_view("simulated")

    def self_trained(evidence, *_):
        weight = torch.zeros(20, evidence.raw.descriptors.shape[1])
        return ViewHead(weight, torch.zeros(20), torch.ones(())) if varied else None

    monkeypatch.setattr("pov_prompts.adaptation.default.self_trained", self_trained)
    assert adapt(model, "wrist", wrist(front), refine=refine).applied == varied
    assert ("wrist" in model.view_prompts.ranks) == used


def training_pairs_for(model, own, theirs):
    model.add_view("new")
    count, runtime = len(own), runtime_for(model)
    teachers = {"front": Teacher(theirs, {n: n for n in range(count)})}
    footage = Footage("new", own, Jittered(own), torch.full((count,), UNLABELLED), teachers)
    evidence = gather(model, footage, torch.arange(count), runtime)
    return training_pairs(model, footage, evidence, torch.tensor([1, 3]), runtime)


def test_a_video_model_also_learns_each_moment_backwards(monkeypatch):
    monkeypatch.setattr("pov_prompts.training.jitter.Jittered.__getitem__", lambda s, i: s.clips[i])
    backbone, _ = load_backbone("mvit-tiny", num_frames=4, size=32, num_classes=2)
    model, (own, theirs) = (
        wrap_with_view_prompts(backbone, ["front"]),
        torch.randn(2, 5, 3, 4, 32, 32),
    )
    clips, targets = training_pairs_for(model, own, theirs)
    own, theirs = (torch.cat([both[[1, 3]], both[[1, 3]].flip(2)]) for both in (own, theirs))
    assert_equal(torch.stack([clips[n]["clip"] for n in range(len(clips))]), own)
    assert_equal(targets, model.features(theirs, "front"))


def test_colours_are_shuffled_only_if_the_backbone_knows_a_clip_without_them():
    coloured = scenes(20, 0)[0]
    grey = torch.randn(20, 1, 32, 32, generator=torch.Generator().manual_seed(0)).expand(
        -1, 3, -1, -1
    )
    for pictures, expected in ((coloured, False), (grey, True)):
        assert training_pairs_for(bare(), pictures, pictures)[0].clips.recolour == expected
