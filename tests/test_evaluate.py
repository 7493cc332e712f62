"""`evaluate` from Python, on data sets as people write them."""

import pickle

import numpy as np
import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

from pov_prompts import InputError, evaluate, load_backbone, paired_gain, wrap_with_view_prompts
from pov_prompts.method.corrections import ViewHead
from pov_prompts.training.items import group_numbers, inputs_of, label_tensor

NAMES = list("abcdefgh")


@pytest.fixture
def task():
    """A plain model in training mode, inputs, labels that it often gets right, and its logits."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 8)).eval()
    inputs = torch.randn(90, 6)
    logits = model(inputs).detach()
    return model.train(), inputs, (logits + 0.5 * torch.randn(90, 8)).argmax(1), logits


def test_scores_are_scikit_learns_and_the_model_is_left_alone(task):
    model, inputs, labels, logits = task
    model[1].eval(), model[2].bias.requires_grad_(False)
    for given in (model, None):
        given = given or wrap_with_view_prompts(model, num_tokens=0).train()
        flags = [m.training for m in given.modules()], [p.requires_grad for p in given.parameters()]
        result = evaluate(given, TensorDataset(inputs, labels), labels, classes=NAMES)
        assert flags[0] == [m.training for m in given.modules()]
        assert flags[1] == [p.requires_grad for p in given.parameters()]
    assert not model[0].num_batches_tracked
    guesses = logits.argmax(1)
    assert torch.equal(result.predictions, guesses) and torch.equal(result.hits, guesses == labels)
    recalls = metrics.recall_score(labels, guesses, labels=labels.unique(), average=None)
    assert [result.top1, result.top5, result.mean_class] == pytest.approx(
        [
            metrics.accuracy_score(labels, guesses),
            metrics.top_k_accuracy_score(labels, logits, k=5, labels=range(8)),
            recalls.mean(),
        ]
    )
    assert [entry["top1"] for entry in result.per_class.values()] == pytest.approx(recalls)
    assert result.per_class["a"]["clips"] == (labels == 0).sum()
    assert f"{result.top1:.1%}" in str(result)


def test_views_are_compared_on_the_labelled_clips_by_groups(task):
    backbone, inputs, labels, logits = task
    model = wrap_with_view_prompts(backbone, ["front"], num_tokens=0, classes=NAMES).eval()
    model.add_view("mirror")
    width = model.read(inputs, describe=True).descriptors.shape[1]
    head = ViewHead(torch.zeros(8, width), torch.zeros(8), torch.tensor(-1.0))
    model.view_prompts["mirror"].head = head
    names = {i: NAMES[labels[i]] for i in range(30, 90)}
    takes = [f"take {i // 10}" for i in range(90)]
    front, mirror = (evaluate(model, inputs, names, view, takes) for view in ("front", "mirror"))
    assert torch.equal(mirror.predictions, logits[30:].argmin(1))
    assert front.indices.tolist() == list(names)
    assert front.against(mirror) == paired_gain(mirror.hits, front.hits, takes[30:])
    assert front.against(mirror).gain == pytest.approx(front.top1 - mirror.top1)
    assert evaluate(model.for_view("mirror"), inputs, names).top1 == mirror.top1
    mixed = evaluate(model, inputs, names, ["mirror"] * 60 + [None] * 30).predictions
    assert torch.equal(mixed, torch.cat([mirror.predictions[:30], front.predictions[30:]]))
    with pytest.raises(InputError, match="same clips"):
        front.against(evaluate(model, inputs, labels))
    with pytest.raises(InputError, match="different groups"):
        front.against(evaluate(model, inputs, names, groups=range(90)))


def test_what_cannot_be_scored_is_refused(task):
    model, inputs, labels, _ = task
    for arguments, message in [
        ((labels, "front"), "no views"),
        (([None] * 90,), "nothing to score"),
        ((labels + 8,), "8 outputs"),
        ((labels, None, [1, 2]), "groups has 2 values"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(model, inputs, *arguments)
    assert all(p.requires_grad for p in model.parameters()) and model.training


def test_a_known_host_finds_its_clip_in_any_item():
    backbone, _ = load_backbone("mvit-tiny", num_frames=4, size=(32, 32))
    model, clip = wrap_with_view_prompts(backbone), torch.randn(3, 4, 32, 32)
    bare = [clip]
    assert inputs_of(model, bare) is bare
    for item in (
        clip.numpy(),
        (clip, 3, "take"),
        ([clip], torch.ones(5)),
        {"label": 1, "name": None, "boxes": torch.ones(4, 3, 4), "video": clip},
        ({"rgb": clip, "label": torch.tensor(1)}, 1),
    ):
        assert torch.equal(pickle.loads(pickle.dumps(inputs_of(model, [item])))[0], clip)
    some = inputs_of(model, {4: (clip, 1)})
    assert list(some.keys()) == [4] and 0 not in some and some[4] is clip
    for clips in ([{"left": clip, "right": clip}], ["a.mp4"], {"video": clip}):
        with pytest.raises(InputError, match=r"'left', 'right'|Found str|key 'video'"):
            inputs_of(model, clips)


class Takes(nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


A, B = torch.tensor([1.0, 2.0]), torch.tensor([10.0, 20.0])


@pytest.mark.parametrize(
    ("forward", "whole", "others", "expected"),
    [
        (lambda x: x.abs(), A, [(A, 1), (A, B), {"clip": A, "label": 1, "name": None}], A),
        (lambda x, mask=None: x.abs(), {"x": A}, [(A, torch.tensor(1)), {"x": A, "y": B}], A),
        (lambda a, b: a + b, (A, B), [(A, B, 1), ((A, B), 1), {"a": A, "b": B, "id": "x"}], A + B),
        (lambda paths: sum(paths[i] for i in (0, 1)).abs(), [A, B], [([A, B], "wave")], A + B),
        (lambda batch: batch["a"] + batch["b"], {"a": A, "b": B}, [({"a": A, "b": B}, 1)], A + B),
        (
            lambda pixel_values=None, labels=0, **more: pixel_values + more["state"] + labels,
            {"pixel_values": A, "state": B},
            [{"pixel_values": A, "state": B, "labels": 1}],
            A + B,
        ),
    ],
)
def test_an_opaque_model_gets_what_it_takes(forward, whole, others, expected):
    model, bare = wrap_with_view_prompts(Takes(forward), num_tokens=0), [whole]
    assert inputs_of(model, bare) is bare
    for item in others:
        batch = torch.utils.data.default_collate([inputs_of(model, [item])[0]])
        assert torch.equal(model(batch)[0], expected)


def test_a_model_that_runs_on_no_part_gives_its_own_error():
    model = wrap_with_view_prompts(nn.Linear(3, 2), num_tokens=0)
    with pytest.raises(InputError, match="shapes cannot be multiplied"):
        inputs_of(model, [(A, 1)])


def test_labels_come_in_many_forms():
    for labels in (["b", None, 0], {np.int64(0): "b", 2: torch.tensor(0)}, np.array([1, None, 0])):
        assert label_tensor(labels, 3, ["a", "b"]).tolist() == [1, -1, 0]
    assert label_tensor(np.array(["b", "a"]), 2, ["a", "b"]).tolist() == [1, 0]
    assert label_tensor(None, 2).tolist() == [-1, -1]


@pytest.mark.parametrize(
    "labels",
    [
        *([True, False], torch.tensor([True, False]), [0.0, 1.0], np.ones(2), torch.eye(2).long()),
        *([0], [0, -1], [0, 2], ["a", "z"], "ab", {2: 0}, {-1: 0}, {True: 0}, {"0": 0}, 1),
    ],
    ids=repr,
)
def test_doubtful_labels_are_refused(labels):
    with pytest.raises(InputError, match="labels"):
        label_tensor(labels, 2, ["a", "b"])


def test_groups_are_numbered_by_value():
    for groups in (["x", "y", "x"], torch.tensor([7, 3, 7]), list(torch.tensor([7, 3, 7]))):
        assert group_numbers(groups, 3).tolist() == [0, 1, 0]
    assert group_numbers([("ann", 1), ("ann", 2), ("ann", 1)], 3).tolist() == [0, 1, 0]
    for groups in (["x", None], [1.0, float("nan")]):
        with pytest.raises(InputError, match=r"groups\[1\]"):
            group_numbers(groups, 2)
