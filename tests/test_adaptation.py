"""`adapt`, `suggest_labels` and `train_frozen` from Python, on made-up cameras.

A class is a random picture, and a clip is that picture under a little noise. The source cameras
show it as it is. The strange one shows the next class's picture, so only evidence can help.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from pov_prompts import (
    InputError,
    adapt,
    load_view_prompts,
    suggest_labels,
    train_frozen,
    wrap_with_view_prompts,
)
from pov_prompts.adaptation import targets
from pov_prompts.adaptation.evidence import Footage
from pov_prompts.adaptation.fit import with_head
from pov_prompts.adaptation.folds import relatedness, stretches
from pov_prompts.adaptation.published import method_named, shot
from pov_prompts.adaptation.suggest import facility_location
from pov_prompts.method.bottlenecks import new_bottleneck
from pov_prompts.method.corrections import MAX_INPUTS, ViewHead
from pov_prompts.method.view import View
from pov_prompts.training import ridge
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.stages import Stages
from pov_prompts.training.tuning import Tuning
from tests.hosts import assert_equal, build, wrapped

CLASSES = list("abcdefgh")
_DRAWN = torch.randn(8, 3, 32, 32, generator=torch.Generator().manual_seed(0))
PICTURES = torch.stack([_DRAWN, _DRAWN.roll(1, 0)])


def film(labels, seed, strange=False):
    noise = torch.randn(len(labels), 3, 32, 32, generator=torch.Generator().manual_seed(seed))
    return PICTURES[int(strange), labels] + 0.05 * noise


def each(count, classes=8):
    return torch.arange(classes).repeat(count)


def top1(model, view, strange):
    return (model(film(each(4), 99, strange), view).argmax(1) == each(4)).float().mean().item()


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    model = wrap_with_view_prompts(build("timm_vit")[0], ["left", "right"], classes=CLASSES)
    train_frozen(model, film(each(4), 0), each(4), ["left", "right"] * 16)
    assert top1(model, None, False) == 1 and top1(model, None, True) == 0
    return model


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


def test_teachers_add_a_camera_and_change_no_other(model, tmp_path):
    clips, flags = film(each(1), 5), [p.requires_grad for p in model.parameters()]
    before, state = model(clips, ["left", "right", None, "left"] * 2), torch.get_rng_state()
    result = adapt(
        model, "wrist", film(each(4), 1, True), teachers={"left": film(each(4), 2)}, refine=False
    )
    assert result.applied and result.kept == "head" and result.before == 0 and result.after == 1
    assert top1(model, "wrist", True) == 1 and not result.missing_classes
    assert torch.equal(model(clips, ["left", "right", None, "left"] * 2), before)
    assert [p.requires_grad for p in model.parameters()][: len(flags)] == flags
    assert torch.equal(torch.get_rng_state(), state) and "100% after" in str(result)
    model.save_pretrained(tmp_path)
    assert top1(load_view_prompts(build("timm_vit")[0], tmp_path), "wrist", True) == 1


@pytest.mark.parametrize("seed", range(5))
def test_wrongly_paired_cameras_are_named_and_change_nothing(model, seed):
    shuffled = each(6)[torch.randperm(48, generator=torch.Generator().manual_seed(seed))]
    result = adapt(model, "side", film(each(6), 1), teachers={"left": film(shuffled, 2)})
    assert result.wrongly_paired and not result.applied and "wrongly paired" in str(result)
    assert_equal(model(PICTURES[0], "side"), model(PICTURES[0]))


def test_labels_still_count_beside_wrongly_paired_teachers(model):
    teachers = {"left": film(each(8).sort().values, 2)}
    labels = dict(enumerate(each(2)))
    result = adapt(model, "wrist", film(each(8), 1, True), teachers=teachers, labels=labels)
    assert result.wrongly_paired and top1(model, "wrist", True) == 1


@pytest.mark.parametrize("evidence", ["teachers", "labels", "none"])
@pytest.mark.parametrize("classes", [1, 2, 5])
def test_footage_of_few_classes_does_not_spoil_a_camera_that_works(model, evidence, classes):
    labels = each(8, classes)
    given = {"teachers": {"left": film(labels, 2)}, "labels": dict(enumerate(labels.tolist()))}
    result = adapt(model, "side", film(labels, 1), **{k: given[k] for k in given if k == evidence})
    assert top1(model, "side", False) == 1
    assert evidence == "none" or classes == 1 or result.missing_classes == CLASSES[classes:]


def test_suggested_labels_cover_the_classes_and_a_view_learns_more_as_they_arrive(model):
    labels, clips = each(5), film(each(5), 1, True)
    chosen = suggest_labels(model, clips, 8)
    assert sorted(labels[chosen].tolist()) == list(range(8))
    first = {index: labels[index] for index in chosen}
    # The camera is sure of the wrong classes, and one label a class could as well be a slip.
    assert "it is confident" in adapt(model, "wrist", clips, labels=first).reason
    more = suggest_labels(model, clips, 16, view="wrist", labelled=first)
    mask = torch.isin(torch.arange(40), torch.tensor(chosen))
    assert suggest_labels(model, clips, 16, labelled=mask) == more
    assert adapt(model, "wrist", clips, labels=first | {i: labels[i] for i in more}).applied
    assert top1(model, "wrist", True) == 1 and model.views == ["left", "right", "wrist"]


def test_a_few_later_labels_do_not_cost_a_view_what_many_clips_taught_it(model):
    adapt(model, "wrist", film(each(4), 1, True), teachers={"left": film(each(4), 2)})
    few = each(3, classes=2)
    adapt(model, "wrist", film(few, 3, True), labels=dict(enumerate(few)))
    assert top1(model, "wrist", True) == 1


def test_a_dataset_in_many_parts_with_a_teacher_that_missed_some_moments(model, monkeypatch):
    monkeypatch.setattr(ridge, "MOST_ROWS", 32)
    monkeypatch.setattr("pov_prompts.adaptation.evidence.MOST_ROWS", 32)
    sizes, build_inputs = [], ridge.Standardised.__init__
    monkeypatch.setattr(
        ridge.Standardised,
        "__init__",
        lambda s, x, w: sizes.append(len(x)) or build_inputs(s, x, w),
    )
    clips = torch.utils.data.Subset(film(each(12), 1, True), range(96))
    teachers = {"left": dict(enumerate(film(each(12), 2)[:88]))}
    assert adapt(model, "wrist", clips, teachers=teachers, refine=False).paired == 88
    assert sizes == [32] * 3 and top1(model, "wrist", True) == 1


def test_no_refine_takes_no_gradient_step(model, monkeypatch):
    monkeypatch.delattr(torch.optim, "AdamW")
    clips = film(each(4), 1, True)
    assert adapt(
        model, "a", clips, teachers={"left": film(each(4), 2)}, refine=False, epochs=9
    ).applied
    adapt(model, "b", clips, refine=False)


def test_unlabelled_clips_undo_a_camera_bias_that_hides_classes(model):
    head = model.host.classifier
    head.weight.data /= 20
    head.bias.data = head.bias.data / 20 + 2 * F.one_hot(torch.tensor(0), 8)
    assert top1(model, None, False) == 1 / 8
    assert adapt(model, "side", film(each(4), 1), refine=False).kept == "head"
    assert top1(model, "side", False) == 1


def test_a_model_with_no_classes_matches_its_teachers():
    model, _ = wrapped("timm_vit_headless")
    with pytest.raises(InputError, match="only adapt to teachers"):
        adapt(model, "wrist", film(each(4), 1, True))
    result = adapt(model, "wrist", film(each(4), 1, True), teachers={"top": film(each(4), 2)})
    assert result.measure == "R²" and result.before < 0 and result.after > 0.8
    wanted = model(film(each(1), 3), "top")
    assert torch.cdist(model(film(each(1), 4, True), "wrist"), wanted).argmin(1).tolist() == [
        *range(8)
    ]


def test_any_module_with_a_regression_output():
    torch.manual_seed(0)
    policy = nn.Sequential(nn.Linear(4, 32), nn.Linear(32, 2))
    model = wrap_with_view_prompts(policy, ["front"], num_tokens=0)
    states, turn = torch.randn(90, 4), torch.linalg.qr(torch.randn(4, 4))[0]
    assert adapt(model, "wrist", states[:80] @ turn, teachers={"front": states[:80]}).applied
    assert_equal(model(states[80:] @ turn, "wrist"), policy(states[80:]), 0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "left"}, "already has the view"),
        ({"teachers": {"top": PICTURES[0]}}, "Unknown view 'top'"),
        ({"teachers": {"left": PICTURES[0, :3]}}, "has 3 clips and the new camera has 8"),
        ({"labels": {8: 0}}, "the clips are 0 to 7"),
        ({"labels": {0: 8}}, "the classes are 0 to 7"),
        ({"labels": {0: "z"}}, "not among the classes"),
        ({"labels": [0] * 7}, "has 7 values"),
        ({"groups": [0] * 7}, "has 7 values"),
        ({"teachers": {"left": {8: PICTURES[0, 0]}}}, "has the key 8"),
        ({"clips": torch.utils.data.DataLoader(PICTURES[0])}, "pass its .dataset"),
        ({"clips": [{"name": "a"}] * 8}, "one input"),
        ({"clips": PICTURES[0] * torch.nan}, "not finite"),
        ({"method": "tent", "refine": False}, "gradient steps"),
    ],
)
def test_bad_input_is_named_and_adds_no_view(model, options, message):
    with pytest.raises(InputError, match=message):
        adapt(model, **{"view": "wrist", "clips": PICTURES[1]} | options)
    assert model.views == ["left", "right"]


def test_a_view_with_100_classes_fits_in_4_mb(tmp_path):
    backbone, _ = build("timm_vit", embed_dim=480, depth=6, num_classes=100)
    model = wrap_with_view_prompts(backbone, ["a"])
    clips = PICTURES[0]
    model.add_view("b")
    model.view_prompts["b"].bottleneck = new_bottleneck(model.host.widths, None)
    assert model.read(clips, describe=True).descriptors.shape[1] <= MAX_INPUTS
    model.view_prompts["b"].head = ViewHead(torch.ones(100, MAX_INPUTS), torch.ones(100), 1)
    model.save_pretrained(tmp_path)
    assert 3.5e6 < (tmp_path / "adapter_model.safetensors").stat().st_size < 4e6


def test_frozen_training_changes_the_head_and_only_if_asked_the_prompts(model):
    before = {name: tensor.clone() for name, tensor in model.named_parameters()}
    for options, parts in (({}, ("head",)), ({"epochs": 1}, ("head", "tokens"))):
        train_frozen(model, film(each(3), 1, True), each(3), "left", **options)
        for name, tensor in model.named_parameters():
            assert torch.equal(tensor, before[name]) != any(f".{part}." in name for part in parts)
        assert top1(model, "left", True) == 1


@pytest.mark.parametrize("seed", range(3))
def test_ridge_equals_the_normal_equations_and_refits(seed):
    torch.manual_seed(seed)
    features, wanted, weights = torch.randn(12, 5) + 3, torch.randn(12, 2), torch.rand(12) + 0.5
    inputs, groups = ridge.Standardised(features), torch.arange(12) % 4

    def refit(rows):
        x = F.pad(inputs.rows, (0, 1), value=1)
        left = x[rows].T * weights[rows]
        penalty = torch.tensor([ridge.PENALTY] * 5 + [0]).diag()
        return x @ torch.linalg.solve(left @ x[rows] + penalty, left @ wanted[rows])

    fit = ridge.Ridge(inputs.gram, wanted, weights)
    assert_equal(
        F.linear(features, *inputs.linear(fit.coefficients)) + fit.intercept,
        refit(groups >= 0),
        1e-3,
    )
    assert_equal(fit.held_out()[3], refit(torch.arange(12) != 3)[3], 1e-3)
    assert_equal(fit.held_out(groups)[groups == 1], refit(groups != 1)[groups == 1], 1e-3)


def test_facility_location_equals_the_plain_greedy_search():
    points = F.normalize(torch.randn(30, 4, generator=torch.Generator().manual_seed(0)).double())
    similarities, chosen = points @ points.T, [7]
    for _ in range(5):
        chosen.append(
            max(range(30), key=lambda i: similarities[[*chosen, i]].amax(0).clamp_min(0).sum())
        )
    assert facility_location(similarities, 5, torch.arange(30) == 7) == chosen[1:]


def test_small_parts_by_hand():
    assert targets.effective_classes(torch.eye(8)[[0, 0, 3, 3]]) == pytest.approx(2)
    logits = torch.tensor([[3.0, 0], [1, 0], [0, 0.2], [0, 0.1]])
    assert_equal(targets.evened(logits).sum(0), torch.tensor([2.0, 2]), 1e-3)
    first, second = (ViewHead(torch.randn(2, 3), torch.randn(2), torch.tensor(g)) for g in (0.5, 3))
    x, view = torch.randn(4, 3), View({})
    expected, view.head = second(first(logits, x), x), first
    assert_equal(with_head(view, second).head(logits, x), expected)


def test_windows_of_one_moment_are_one_stretch_and_count_once():
    generator = torch.Generator().manual_seed(0)
    moments = torch.arange(40).repeat_interleave(2)
    same = (moments[:, None] == moments).float()
    assert torch.equal(stretches(same, torch.tensor(0.5), None), moments)
    scores = [
        relatedness(*torch.randn(2, 20, 5, generator=generator).repeat_interleave(9, 1), groups)
        for groups in [torch.arange(20).repeat_interleave(9)] * 100
    ]
    assert sum(score > 2.4 for score in scores) <= 3  # Counted by window, one in five would pass.


def test_the_published_losses_by_hand():
    def method(name):
        footage = Footage("top", [], [], torch.zeros(0))
        stages = Stages(Runtime(device="cpu"), Tuning(epochs=10))
        return method_named(name)(wrapped()[0], footage, stages)

    p = torch.tensor([[0.5, 0.5], [0.9, 0.1], [0.2, 0.8]])
    features, index = torch.tensor([[1.0, 0], [1, 0.1], [0, 1]]), torch.arange(3)
    entropy = (0.69315 + 0.32508 + 0.50040) / 3
    assert method("tent").loss(features, p.log(), index) == pytest.approx(entropy, abs=1e-4)
    # The mean prediction is (8, 7) / 15.
    assert method("infomax").loss(features, p.log(), index) == pytest.approx(
        entropy - 0.69092, abs=1e-4
    )
    aad = method("aad")
    aad.neighbours, aad.bank, aad.predictions, aad.progress = 1, torch.zeros(3, 2), p.clone(), 1.0
    attraction, repulsion = 0.5 + 0.5 + 0.26, 2 * (0.5 + 0.5 + 0.26)
    assert aad.loss(features, p.log(), index) == pytest.approx((repulsion / 2 - attraction) / 3)

    features = torch.tensor([[1.0, 0.1], [1, 0], [1, -0.1], [-1, 0.1], [-1, 0]])
    probabilities, clustering = torch.eye(10)[[3, 3, 7, 7, 7]], method("shot")
    assert shot.nearest_centroids(features, probabilities).tolist() == [3, 3, 3, 7, 7]
    clustering.labels = probabilities.argmax(1)
    assert clustering.loss(features, 200 * probabilities, torch.arange(5)).isfinite()
