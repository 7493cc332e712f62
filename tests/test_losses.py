import math
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from pov_prompts import (
    InputError,
    cross_view_loss,
    information_maximization_loss,
    view_tuning_loss,
)
from pov_prompts.method.corrections import ViewHead
from tests.hosts import VIEWS, assert_equal, wrapped

LABELS = torch.tensor([0, 3, 1])


def logits(*rows):
    return torch.tensor(rows).log()


def test_cross_view_loss_by_hand():
    own, other = logits([0.5, 0.5]), logits([0.9, 0.1])
    expected = 0.5 * math.log(0.5 / 0.9) + 0.5 * math.log(0.5 / 0.1)
    assert cross_view_loss(own, other).item() == pytest.approx(expected)
    assert cross_view_loss(own, torch.stack([other, own, other])).item() == pytest.approx(
        2 * expected
    )


def test_view_tuning_loss_is_the_papers():
    model, clips = wrapped()
    own, *others = (model(clips, view).log_softmax(1) for view in VIEWS)
    divergence = sum(
        F.kl_div(other, own, log_target=True, reduction="batchmean") for other in others
    )
    found = view_tuning_loss(model, clips, LABELS, "front", weight=5, cross_view="all")
    assert_equal(found, F.nll_loss(own, LABELS) + 5 * divergence)


@pytest.mark.parametrize(("cross_view", "batch"), [("sampled", 1), ("partial", 3)])
def test_a_drawn_term_is_unbiased(cross_view, batch):
    model, clips = wrapped()
    loss = partial(view_tuning_loss, model, clips[:batch], LABELS[:batch], VIEWS[:batch], weight=50)
    draws = {loss(cross_view=cross_view).item() for _ in range(20 * batch)}
    assert len(draws) == 2 * batch  # One clip and one other view, each as likely as the rest.
    assert sum(draws) / len(draws) == pytest.approx(loss(cross_view="all").item(), rel=1e-5)


@pytest.mark.parametrize("cross_view", ["sampled", "all", "partial"])
def test_identical_prompts_have_no_cross_view_term_under_dropout(cross_view):
    model, clips = wrapped("timm_vit", dropout=0.5)
    model.train().token_dropout = 0.5
    for view in VIEWS:
        model.view_prompts[view] = deepcopy(model.view_prompts[0])
    losses = []
    for weight in (1, 1000):
        torch.manual_seed(0)
        losses.append(
            view_tuning_loss(model, clips, LABELS, VIEWS, weight=weight, cross_view=cross_view)
        )
    assert_equal(*losses, 1e-3)


def test_added_views_and_views_with_heads_stay_out_of_the_cross_view_term():
    model, clips = wrapped()
    model.add_view("wrist")
    inputs = model.read(clips, describe=True).descriptors.shape[1]
    head = ViewHead(torch.randn(5, inputs) / 20, torch.zeros(5), torch.tensor(0.5))
    model.view_prompts["top"].head = head
    views = ["wrist", "front", "top"]
    divergence = cross_view_loss(model(clips[1:2], "front"), model(clips[1:2], "side")) / 3
    expected = F.cross_entropy(model(clips, views), LABELS) + 50 * divergence
    for cross_view in ("all", "sampled"):
        found = view_tuning_loss(model, clips, LABELS, views, weight=50, cross_view=cross_view)
        assert_equal(found, expected, 1e-4)


@pytest.mark.parametrize("labels", [torch.full((3, 5), -0.5), torch.ones(3, 5), torch.ones(3)])
def test_regression_targets_are_refused_and_soft_labels_are_not(labels):
    model, clips = wrapped()
    loss = partial(view_tuning_loss, model, clips, view=0, weight=0)
    with pytest.raises(InputError, match="regression"):
        loss(labels=labels)
    assert_equal(loss(labels=F.one_hot(LABELS, 5).float()), loss(labels=LABELS))


def test_a_model_with_no_classes_is_refused():
    for model, clips in (wrapped("timm_vit_headless"), wrapped(classes=["speed"])):
        with pytest.raises(InputError, match="embeddings"):
            view_tuning_loss(model, clips, LABELS * 0, 0)


def test_losses_take_output_objects_and_tuples():
    model, clips = wrapped("videomae")
    own, other = model(clips, 0), model(clips, 1, labels=LABELS, return_dict=False)
    assert information_maximization_loss(own) == information_maximization_loss(own.logits)
    assert cross_view_loss(own, other) == cross_view_loss(own.logits, other[1]) > 0


def test_one_view_leaves_cross_entropy_and_no_view_is_refused():
    model, clips = wrapped(views=1)
    assert_equal(view_tuning_loss(model, clips, LABELS, 0), F.cross_entropy(model(clips), LABELS))
    with pytest.raises(InputError, match="view of every clip"):
        view_tuning_loss(model, clips, LABELS, None)


def test_information_maximization_by_hand():
    confident = torch.tensor([[10.0, 0.0]])
    assert information_maximization_loss(confident, diversity=0).item() == pytest.approx(
        5e-4, abs=1e-5
    )
    each = -(0.9 * math.log(0.9) + 0.1 * math.log(0.1))
    found = information_maximization_loss(logits([0.9, 0.1], [0.1, 0.9]))
    assert found.item() == pytest.approx(each - math.log(2))


def test_the_diversity_term_is_lowest_at_the_prior():
    def term(share):
        x, prior = logits([share, 1 - share]), torch.tensor([0.9, 0.1])
        return information_maximization_loss(x, prior=prior) - information_maximization_loss(
            x, diversity=0
        )

    assert min([0.5, 0.8, 0.85, 0.9, 0.95, 0.99], key=term) == 0.9
