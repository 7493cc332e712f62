"""Cutting batches to fit in memory, which must not change the gradient."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from pov_prompts._utils.errors import InputError
from pov_prompts.method.losses import information_maximization_loss
from pov_prompts.training import gradients
from pov_prompts.training.loop import Objective, Schedule, fit
from pov_prompts.training.runtime import Runtime

SCHEDULE = Schedule(epochs=2, batch_size=8, learning_rate=0.05)
ITEMS = torch.randn(15, 1000, generator=torch.Generator().manual_seed(0))
CPU = Runtime("float32", device="cpu")


class Spread(Objective):
    """Keeps about 4 kB an item. Past `most` items, it fails as a Mac does."""

    def __init__(self, divisible, middle=None, most=8):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(1000, 6, bias=False), middle or nn.Tanh())
        self.head, self.divisible, self.most = nn.Linear(6, 3), divisible, most
        self.encoded, self.scored = [], []

    def encode(self, batch):
        if len(batch) > self.most:
            raise RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)")
        rows = self.body(batch)
        self.encoded.append(rows.detach())
        return rows, rows.square(), batch[:, 0] > 0

    def loss(self, rows, ignored, flags):
        self.scored.append(len(flags))
        diversity = 0.0 if self.divisible else 1.0
        return information_maximization_loss(self.head(rows), diversity=diversity)


def fitted(objective, **changes):
    losses = fit(objective, ITEMS, replace(SCHEDULE, **changes), CPU)
    return {"losses": torch.tensor(losses), **objective.state_dict()}


@pytest.mark.parametrize("divisible", [True, False])
@pytest.mark.parametrize("cause", ["asked", "budget", "failure"])
def test_parts_give_the_whole_batchs_result(divisible, cause, monkeypatch):
    expected = fitted(Spread(divisible))
    if cause == "budget":
        monkeypatch.setattr(gradients, "SHARED_MEMORY_BYTES", 10_000)
    cut = Spread(divisible, most=3 if cause == "failure" else 8)
    found = fitted(cut, accumulation=4 if cause == "asked" else 1)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert max(map(len, cut.encoded)) == 2
    assert divisible or cut.scored == [8, 7, 8, 7]


def test_a_cached_part_runs_again_under_the_same_draws():
    fitted(objective := Spread(False, nn.Dropout()), accumulation=2)
    first, second, first_again, second_again = objective.encoded[:4]
    assert first.equal(first_again) and second.equal(second_again)
    assert not (first == 0).equal(second == 0)


def test_batch_norm_is_only_cut_when_asked(monkeypatch):
    expected = fitted(Spread(False, nn.BatchNorm1d(6)))
    monkeypatch.setattr(gradients, "SHARED_MEMORY_BYTES", 10_000)
    torch.testing.assert_close(fitted(Spread(False, nn.BatchNorm1d(6))), expected, atol=0, rtol=0)
    asked = fitted(Spread(False, nn.BatchNorm1d(6)), accumulation=2)
    assert asked["body.1.num_batches_tracked"] == 8


def test_one_item_may_pass_the_budget_but_not_the_device(monkeypatch):
    monkeypatch.setattr(gradients, "SHARED_MEMORY_BYTES", 1)
    fitted(objective := Spread(True))
    assert objective.scored == [1] * 30
    with pytest.raises(RuntimeError, match="out of memory"):
        fitted(Spread(True, most=0))


def test_a_loss_on_whole_batches_alone_is_never_cut(monkeypatch):
    class Whole(Objective):
        divisible = False

        def forward(self, batch):
            sizes.append(len(batch))
            return self.layer(batch).var()

    monkeypatch.setattr(gradients, "SHARED_MEMORY_BYTES", 1)
    objective, sizes = Whole(), []
    objective.layer = nn.Linear(1000, 1)
    fitted(objective)
    assert sizes == [8, 7, 8, 7]
    with pytest.raises(InputError, match="cannot be accumulated"):
        fitted(objective, accumulation=2)
