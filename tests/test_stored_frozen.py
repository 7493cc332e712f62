"""Adapters of a frozen image model, as earlier releases stored them."""

import json
from pathlib import Path

import pytest
import torch

from pov_prompts import load_pretrained

STORED = Path(__file__).parent / "stored"


def waves(*shape):
    """Values that look random, and do not depend on any generator."""
    index = torch.arange(torch.Size(shape).numel())
    return ((index * index % 1009) / 1009 - 0.5).view(shape)


@pytest.mark.parametrize("name", ["frozen-v3", "frozen-v4"])
def test_it_gives_the_logits_that_it_gave_then_and_after_saving_again(name, tmp_path):
    model = load_pretrained(STORED / name)
    model.save_pretrained(tmp_path)
    expected = torch.tensor(json.loads((STORED / name / "outputs.json").read_text()))
    for one in (model, load_pretrained(tmp_path)):
        found = one(waves(3, 3, 4, 32, 32), ["front", "wrist", None])
        torch.testing.assert_close(found, expected, atol=0.02, rtol=0.01)
