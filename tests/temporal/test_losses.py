import math

import numpy as np
import pytest
import torch

from pov_prompts.temporal.graph import Nodes, pool
from pov_prompts.temporal.tasks.moments import assign, distance_iou_loss, soft_nms
from pov_prompts.temporal.tasks.narration import alignment_loss, thread_loss


def unit(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], 1)


def anchor_loss(positives, negatives):
    """From the angles between an anchor and the others."""
    good, bad = (
        sum(math.exp(math.cos(math.radians(a)) / 0.05) for a in s) for s in (positives, negatives)
    )
    return -math.log(good / (good + bad))


def test_the_thread_loss_leaves_out_the_anchor_lone_nodes_and_padding():
    nodes = Nodes.regular(unit(0.0, 30, 20, 5)[None], torch.tensor([[True] * 3 + [False]]), 1.0)
    expected = (anchor_loss([30], [20]) + anchor_loss([30], [10])) / 2
    assert thread_loss(nodes, torch.tensor([[0, 0, 1, 0]])).item() == pytest.approx(expected, 1e-4)
    assert thread_loss(nodes, torch.tensor([[0, 1, 2, 0]])) == 0


def test_alignment_goes_both_ways_and_drops_what_has_no_positive():
    video, text = unit(0.0, 25, 3), unit(10.0, 20, 1)
    positive = torch.diag(torch.tensor([True, True, False]))
    to_text = anchor_loss([10], [20]) + anchor_loss([5], [15])
    to_video = anchor_loss([10], [15]) + anchor_loss([5], [20])
    loss = alignment_loss(video, text, positive, torch.arange(3))
    assert loss.item() == pytest.approx((to_text + to_video) / 2, 1e-4)


def test_equal_sentences_are_not_each_others_negatives():
    arguments = unit(0.0, 25), unit(10.0, 10), torch.eye(2, dtype=torch.bool)
    assert alignment_loss(*arguments, torch.tensor([0, 0])) == 0
    assert alignment_loss(*arguments, torch.tensor([0, 1])) > 1


def test_distance_iou_loss_by_hand():
    # [-1, 3] against [-2, 1]: they share 2 of 5, and their centres are 1.5 apart.
    loss = distance_iou_loss(torch.tensor([[1.0, 3]]), torch.tensor([[2.0, 1]]))
    assert loss.item() == pytest.approx(1 - 2 / 5 + (1.5 / 5) ** 2)


def test_nodes_take_the_shortest_segment_that_suits_their_level():
    fine = Nodes.regular(torch.zeros(1, 8, 1), torch.ones(1, 8, dtype=torch.bool), 1.0)
    positive, owner, extent = assign([fine, pool(fine)], torch.tensor([[[0.0, 7], [2, 3]]]))
    assert owner.where(positive, -1).tolist() == [[-1, -1, 1, 0, -1, -1, -1, -1, 0, 0, 0, 0]]
    assert extent[0, 3].tolist() == [3.5, 3.5]


def test_soft_nms_by_hand():
    kept = soft_nms(np.array([[0, 2, 0.8], [0, 4, 0.9], [6, 7, 0.75]]))
    np.testing.assert_allclose(kept, [[0, 4, 0.9], [6, 7, 0.75], [0, 2, 0.8 * math.exp(-1 / 8)]])
