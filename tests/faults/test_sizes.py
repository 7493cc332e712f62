"""Long videos and large tables fit in memory that a square of their size would not."""

import numpy as np
import torch

from pov_prompts.data.leaks import find_leaks, footprint
from pov_prompts.data.manifest import read_manifest
from pov_prompts.data.splits import split_rows
from pov_prompts.temporal.graph import Nodes, span_mean
from pov_prompts.temporal.tasks.metrics import segmentation_scores
from tests.faults.forks import cap, forked


def capped(work):
    return forked(lambda: cap(2**27) or work())


def test_many_segments_are_scored():
    truth = np.tile(np.repeat([1, 2], 10), 3000)
    late = np.tile(np.repeat([0, 1, 0, 2], [6, 4, 2, 8]), 3000)  # Overlaps of 0.4 and 0.8.
    scores = capped(lambda: segmentation_scores([truth], [late]))
    assert (scores["F1@0.25"], scores["F1@0.50"], scores["edit"]) == (100, 50, 100)


def test_many_spans_are_averaged():
    x = torch.arange(100_000.0)[None, :, None].repeat(2, 1, 1)
    nodes = Nodes.regular(x, x[..., 0] < torch.tensor([[100_000], [99_000]]), 1.0)
    starts = torch.arange(0.0, 100_000, 50)
    spans = torch.stack([starts + 0.5, starts + 2.5], 1).expand(2, -1, -1)
    means = torch.tensor(capped(lambda: span_mean(nodes, spans)[..., 0].tolist()))
    assert means.equal(torch.stack([starts + 1, (starts + 1).clamp(max=98_999)]))


def test_many_rows_are_read_split_and_searched(tmp_path):
    lines = (f"{row // 100}.mp4,view{row % 2000},{row},{row + 1}\n" for row in range(50_000))
    (tmp_path / "m.csv").write_text("video,view,start,end\n" + "".join(lines))

    def work():
        kept, held_out = split_rows(read_manifest(tmp_path / "m.csv").rows, 0.2)
        return len(held_out), find_leaks(footprint(kept), held_out)

    assert capped(work) == (10_000, [])
