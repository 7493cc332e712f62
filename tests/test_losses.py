import math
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
