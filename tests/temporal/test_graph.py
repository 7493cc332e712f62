import pytest
import torch
from torch.nn.functional import leaky_relu
from torch.testing import assert_close

from pov_prompts.temporal.graph import Nodes, along_threads, interpolate, pool, span_mean
from pov_prompts.temporal.layers import GatedConv, SageConv
from pov_prompts.temporal.models.backbones import find_threads, with_future


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def line(*values, padding=2):
    x = torch.tensor([*values] + [torch.nan] * padding).view(1, -1, 1)
    return Nodes.regular(x, ~x.isnan()[..., 0], 1.0)


def padded(lengths=(9, 4, 1), width=5):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return Nodes.regular(torch.randn(*mask.shape, width, requires_grad=True), mask, 0.5)


def edge_by_edge(layer, x, times):
    """The papers' formulas, for one video."""
    rows = []
    for i in range(len(x)):
        heard = []
        for j in range(len(x)):
            if 0 < abs(i - j) <= layer.reach:
                gap = (times[j] - times[i])[None]
                if isinstance(layer, GatedConv):
                    heard.append(
                        gap.sign() * layer.gate(gap.abs()) * leaky_relu(layer.project(x[j]), 0.2)
                    )
                else:
                    heard.append(layer.mix(layer.project(x[j]).relu()))
        rows.append(layer.root(x[i]) + sum(heard) / max(len(heard), 1))
    return torch.stack(rows)


@pytest.mark.parametrize("kind", [GatedConv, SageConv])
@pytest.mark.parametrize("reach", [1, 3])
@pytest.mark.parametrize("regular", [True, False])
def test_convolutions_and_their_gradients_equal_a_loop_over_edges(kind, reach, regular):
    layer, nodes = kind(5, reach), padded()
    if not regular:
        nodes = Nodes(nodes.x, nodes.mask, torch.rand(nodes.mask.shape).cumsum(1))
    videos = zip(nodes.x, nodes.times, nodes.mask, strict=True)
    slow = torch.cat([edge_by_edge(layer, x[mask], times[mask]) for x, times, mask in videos])
    fast, inputs = layer(nodes)[nodes.mask], [nodes.x, *layer.parameters()]
    assert_close(fast, slow)
    assert_close(*(torch.autograd.grad(y.square().mean(), inputs) for y in (fast, slow)))


def test_pooling_keeps_even_nodes_and_their_times():
    nodes = line(1.0, 3, 8, 1, 0)
    coarse = pool(nodes)
    assert coarse.x[coarse.mask].flatten().tolist() == [2, 4, 0.5]
    assert (coarse.times[coarse.mask].tolist(), coarse.spacing) == ([0.5, 2.5, 4.5], 2)
    assert pool(nodes, "max").x[coarse.mask].flatten().tolist() == [3, 8, 1]


def test_interpolation_copies_halves_and_extends():
    found = interpolate(line(0.0, 10), torch.tensor([[0.5, 1.0, 1.5, 2.0]]))
    assert_close(found.flatten(), torch.tensor([0.0, 5, 10, 9]))
    assert interpolate(line(7.0), torch.tensor([[90.0]]), 3).item() == pytest.approx(7)


def test_spans_are_closed_and_fall_back_on_the_nearest_node():
    spans = torch.tensor([[[0.5, 1.5], [1.6, 1.9], [3.0, 9.0]]])
    assert span_mean(line(1.0, 3, 8), spans).flatten().tolist() == [2, 3, 8]


def test_interleaved_threads_are_convolved_as_separate_videos():
    layer, nodes = GatedConv(5, 2), padded()
    threads = torch.randint(4, nodes.mask.shape)
    found = along_threads(layer, nodes, threads, 2)
    for video in range(3):
        for thread in threads[video, nodes.mask[video]].unique():
            own = nodes.mask[video] & (threads[video] == thread)
            ranks = torch.arange(float(own.sum()))
            assert_close(found[video, own], edge_by_edge(layer, nodes.x[video, own], ranks))


def test_threads_recover_interleaved_activities_and_short_videos_have_one():
    truth = torch.tensor([0, 1, 0, 2, 1, 3, 2, 3]).repeat_interleave(8)
    x = (torch.eye(8)[truth] + 0.05 * torch.randn(64, 8)).expand(2, -1, -1)
    mask = torch.arange(64) < torch.tensor([[64], [3]])
    threads = find_threads(Nodes.regular(x, mask, 1.0), 4)
    matches = torch.zeros(4, 4).index_put_((truth, threads[0]), torch.ones(()), accumulate=True)
    assert len(matches.argmax(1).unique()) == 4
    assert matches.amax(1).sum() >= 60
    assert not threads[1].any()


def test_future_nodes_hear_their_band_and_the_last_observed_node():
    nodes, edges = with_future(line(1.0, 3), 3, reach=1)
    assert nodes.x[nodes.mask].flatten().tolist() == [1, 3, 2, 2, 2]
    heard = [row.nonzero().flatten().tolist() for row in edges[0, :5]]
    assert heard == [[1], [0, 2], [1, 3], [1, 2, 4], [1, 3]]
