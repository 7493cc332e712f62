"""Whatever the footage, adapting must not spoil a camera, and must not waste good evidence."""

from copy import deepcopy

import pytest
import torch

from pov_prompts import adapt, load_view_prompts, train_frozen, wrap_with_view_prompts
from pov_prompts.adaptation.similarity import class_similarities
from tests.worlds import World, plain_ridge

MIXES = ["even", "one class", "three classes", "half", "long tail", "background"]
seeds = pytest.mark.parametrize("seed", range(2))


def windows(clips, count=4):
    repeated = clips.repeat_interleave(count, 0)
    return repeated + 0.3 * torch.randn_like(repeated)


def evidence_of(kind, world, model, moments, labels):
    clips, count = world.new(moments), len(labels)
    if kind == "unlabelled":
        return clips, {}
    if kind == "labels":
        return clips, {"labels": labels}
    if kind == "mistakes":
        wrong = (model(clips).argmax(1) != labels).nonzero()[:12, 0].tolist()
        return clips, {"labels": {index: labels[index] for index in wrong}}
    if kind == "a wrong label a class":
        firsts = {label: index for index, label in enumerate(labels.tolist())}
        return clips, {"labels": {i: (label + 1) % world.classes for label, i in firsts.items()}}
    if kind == "wrong pairs in windows":
        others = world.known(moments[torch.randperm(count)])
        return windows(clips[:50]), {"teachers": {"front": windows(others[:50])}}
    return clips, {"teachers": {"front": world.known(moments, 0.7 if kind == "teachers" else 2.5)}}


@seeds
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(
    "kind",
    [
        *("unlabelled", "labels", "teachers", "weak teachers"),
        *("mistakes", "a wrong label a class", "wrong pairs in windows"),
    ],
)
def test_no_footage_costs_a_working_camera_three_points(kind, mix, seed):
    world = World(gap=0.4, seed=seed)
    model = world.model()
    clips, given = evidence_of(kind, world, model, *world.draw(200, mix))
    adapt(model, "new", clips, **given)
    assert world.gain(model, mix) > -3 and world.gain(model, "even") > -3


@seeds
@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize(("classes", "gap"), [(10, 0.4), (10, 0.7), (40, 0.65)])
def test_unlabelled_footage_is_safe_and_useful_under_a_solved_head(classes, gap, mix, seed):
    world = World(classes, gap, seed)
    world.network = deepcopy(world.network)
    model, (moments, labels) = world.model(), world.draw(600)
    train_frozen(model, world.known(moments), labels, "front")
    adapt(model, "new", world.new(world.draw(200, mix)[0]))
    assert world.gain(model, mix) > -3 and world.gain(model, "even") > -3
    assert (classes, mix) != (40, "even") or world.gain(model) > 10


@seeds
@pytest.mark.parametrize("order", ["shuffled", "by class"])
@pytest.mark.parametrize(("classes", "gap"), [(10, 0.55), (40, 0.55), (40, 0.8)])
@pytest.mark.parametrize("kind", ["labels", "teachers"])
def test_good_evidence_does_as_well_as_plain_ridge_regression(kind, classes, gap, order, seed):
    world = World(classes, gap, seed)
    model, (moments, labels) = world.model(), world.draw(400)
    rows = labels.argsort() if order == "by class" else torch.arange(400)
    clips, given = evidence_of(kind, world, model, moments[rows], labels[rows])
    result = adapt(model, "new", clips, **given)
    top1 = world.top1(model.for_view("new"))
    assert top1 > world.top1(plain_ridge(model, clips, torch.eye(classes)[labels[rows]])) - 2
    if order == "shuffled":  # The reported gain has a standard error of about two points.
        assert 100 * (result.after - result.before) == pytest.approx(world.gain(model), abs=7)


@seeds
def test_noisy_labels_still_gain(seed):
    world = World(gap=0.75, seed=seed)
    model, (moments, labels) = world.model(), world.draw(300)
    noisy = torch.where(torch.rand(300) < 0.3, torch.randint(10, (300,)), labels)
    adapt(model, "new", world.new(moments), labels=noisy)
    assert world.gain(model) > 25


@seeds
def test_a_few_filmed_classes_gain_and_the_rest_stay_as_they_were(seed):
    world = World(40, 0.7, seed)
    model, (moments, labels) = world.model(), world.draw(200, "three classes")
    adapt(model, "new", world.new(moments), labels=labels)
    assert world.gain(model, "three classes") > 20 and world.gain(model, "even") > -1


@seeds
@pytest.mark.parametrize("gap", [0.4, 0.6, 0.8])
@pytest.mark.parametrize("kind", ["labels", "teachers"])
def test_footage_of_half_of_the_classes_does_not_cost_the_others(kind, gap, seed):
    world = World(40, gap, seed)
    model = world.model()
    clips, given = evidence_of(kind, world, model, *world.draw(200, "half"))
    adapt(model, "new", clips, **given)
    assert world.gain(model, "other half") > -2
    assert gap == 0.4 or world.gain(model, "half") > 20


@seeds
def test_teachers_show_an_unrelated_camera_classes_that_it_never_filmed(seed):
    world = World(40, 1, seed)
    model, (moments, _) = world.model(), world.draw(300, "half")
    adapt(model, "new", world.new(moments), teachers={"front": world.known(moments)})
    assert world.gain(model, "other half") > 20


@pytest.mark.parametrize("kind", ["unlabelled", "labels", "teachers"])
@pytest.mark.parametrize("classes", [2, 3, 200])
@pytest.mark.parametrize("weights", ["random", "zero", "equal rows"])
def test_degenerate_classifiers_and_scant_footage_give_finite_outputs(weights, classes, kind):
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(6, 16), torch.nn.Linear(16, classes))
    weight = network[1].weight.data
    weight.copy_({"random": weight, "zero": 0 * weight, "equal rows": weight[0].clone()}[weights])
    model = wrap_with_view_prompts(
        network, ["a"], num_tokens=0, classes=[*map(str, range(classes))]
    )
    for count in (1, 2, 5, 30):
        clips, labels = torch.randn(count, 6), torch.arange(count) % 2
        given = {"labels": labels, "teachers": {"a": clips + 1}}
        adapt(model, f"{count}", clips, **{k: v for k, v in given.items() if k == kind})
        assert model(clips, f"{count}").isfinite().all()


@pytest.mark.parametrize("seed", range(3))
def test_class_similarities_are_read_off_a_least_squares_head(seed):
    torch.manual_seed(seed)
    means = torch.randn(8, 3) @ torch.randn(3, 200) + torch.randn(8, 200)
    labels, network = torch.arange(8).repeat(30), torch.nn.Sequential(torch.nn.Linear(200, 8))
    model = wrap_with_view_prompts(network, ["front"], num_tokens=0)
    clips = means[labels] + 0.5 * torch.randn(240, 200)
    train_frozen(model, clips, labels, "front")
    unit = torch.nn.functional.normalize((means - means.mean(0)) / clips.std(0))
    expected = unit @ unit.T
    assert expected.triu(1).max() > 0.3
    assert (class_similarities(model, clips.std(0), 8)[0] - expected).abs().max() < 0.1


@pytest.mark.parametrize("seed", range(8))
def test_weak_teachers_are_not_called_wrongly_paired_nor_their_classes_missing(seed):
    world = World(seed=seed)
    model, (moments, _) = world.model(), world.draw(100)
    result = adapt(model, "new", world.new(moments), teachers={"front": world.known(moments, 3)})
    assert not result.wrongly_paired and not result.missing_classes


@pytest.mark.parametrize("groups", [None, torch.arange(40).repeat_interleave(6)])
def test_overlapping_windows_do_not_inflate_the_reported_score(groups):
    excess = []
    for seed in range(12):
        world = World(gap=0.8, seed=seed)
        model, (moments, labels) = world.model(), world.draw(40)
        clips, labels = windows(world.new(moments), 6), labels.repeat_interleave(6)
        result = adapt(model, "new", clips, labels=labels, groups=groups)
        excess.append(100 * result.after - world.top1(model.for_view("new")))
    assert abs(sum(excess) / 12) < 8  # Holding out single windows would report 40 too many.


def test_adapting_again_keeps_what_was_taught_and_gains_from_better_evidence(tmp_path):
    world = World(gap=0.8)
    model, (moments, labels) = world.model(), world.draw(300)
    clips = world.new(moments)
    adapt(model, "new", clips, teachers={"front": world.known(moments, 3)})
    model.save_pretrained(tmp_path)
    model, taught = load_view_prompts(world.network, tmp_path), world.gain(model)
    assert not adapt(model, "new", clips).applied and world.gain(model) == taught > 20
    adapt(model, "new", clips, labels=dict(enumerate(labels[:12])))
    assert world.gain(model) > taught - 3
    result = adapt(model, "new", clips, labels=labels)
    assert result.replaced and world.gain(model) > taught + 5


def test_new_classes_keep_a_camera_and_what_its_head_knew(capsys):
    world = World(gap=0.8)
    model, (moments, labels) = world.model(), world.draw(400)
    known = world.known(moments)
    adapt(model, "new", world.new(moments), teachers={"front": known})
    before = world.top1(model.for_view("new"))
    train_frozen(model, known, (labels + 3) % 10, "front")
    assert world.top1(lambda clips: model(clips, "new").roll(-3, 1)) > before - 5
    assert "its head for 10 of the 10 classes" in capsys.readouterr().err
    train_frozen(model, known, torch.randint(10, (400,)), "front")
    assert model.view_prompts["new"].head is None and model.view_prompts["new"].alignment
    assert "Adapt it again" in capsys.readouterr().err


def test_datasets_of_tuples_and_dicts_with_labels_by_name_give_the_same_view():
    world = World()
    moments, labels = world.draw(100)
    clips, models = world.new(moments), [world.model() for _ in range(3)]
    names = [f"class{label}" for label in labels.tolist()]
    adapt(models[0], "new", clips, labels=labels)
    adapt(models[1], "new", torch.utils.data.TensorDataset(clips, labels), labels=names)
    adapt(models[2], "new", [{"video": clip, "label": 0} for clip in clips], labels=names)
    assert all(torch.equal(m(clips, "new"), models[0](clips, "new")) for m in models[1:])
    with pytest.raises(TypeError, match=r"adapt\(\) got an unexpected keyword argument 'lr'"):
        adapt(models[0], "new", clips, lr=1)


@seeds
@pytest.mark.parametrize("others", [False, True])
def test_exactly_one_label_a_class_helps_a_camera_that_fails(others, seed):
    world = World(gap=1, seed=seed)
    world.network = deepcopy(world.network)
    for parameter in world.network[-1].parameters():
        parameter.data /= 20  # So that it is not confident.
    model, (moments, labels) = world.model(), world.draw(200)
    rows = list({label: index for index, label in enumerate(labels.tolist())}.values())
    clips = world.new(moments)
    if others:
        result = adapt(model, "new", clips, labels={row: labels[row] for row in rows})
    else:
        result = adapt(model, "new", clips[rows], labels=labels[rows])
    assert result.before is None and world.gain(model) > 10
