"""Made-up moments of some classes, seen by a known camera and by one that is turned away."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from pov_prompts import wrap_with_view_prompts

WIDTH = 64


class World:
    """`gap` is 0 for a new camera that is like the known one, and 1 for one that is unrelated."""

    def __init__(self, classes=10, gap=0.55, seed=0):
        self.classes, (self.centres, self.network) = classes, _trained(classes, seed % 2)
        torch.manual_seed(seed)
        turn = torch.linalg.qr(torch.randn(WIDTH, WIDTH)).Q
        self.mix = ((1 - gap) * torch.eye(WIDTH) + gap * turn) / ((1 - gap) ** 2 + gap**2) ** 0.5
        self.shift = 0.5 * gap * torch.randn(WIDTH)

    def shares(self, mix):
        rank = torch.arange(self.classes)
        return {
            "even": rank >= 0,
            "one class": rank == 0,
            "three classes": rank < 3,
            "half": rank < self.classes / 2,
            "other half": rank >= self.classes / 2,
            "long tail": (rank + 1) ** -1.3,
            "background": 1 + (rank == 0) * 5.7 * self.classes,
        }[mix].float()

    def draw(self, count, mix="even"):
        labels = torch.multinomial(self.shares(mix), count, True)
        return _noisy(self.centres[labels]), labels

    def known(self, moments, noise=0.7):
        return _noisy(moments, noise)

    def new(self, moments):
        return _noisy(moments) @ self.mix + self.shift

    def model(self):
        names = [f"class{number}" for number in range(self.classes)]
        return wrap_with_view_prompts(self.network, ["front"], num_tokens=0, classes=names).eval()

    @torch.no_grad()
    def top1(self, classify, mix="even"):
        """In points, on the same fresh clips each time."""
        with torch.random.fork_rng():
            torch.manual_seed(99)
            moments, labels = self.draw(2000, mix)
            return 100 * (classify(self.new(moments)).argmax(1) == labels).float().mean().item()

    def gain(self, model, mix="even"):
        return self.top1(model.for_view("new"), mix) - self.top1(model, mix)


def _noisy(values, noise=0.7):
    return values + noise * torch.randn_like(values)


@cache
def _trained(classes, smoothed):
    torch.manual_seed(smoothed)
    centres = (0.6 if classes <= 10 else 0.8) * torch.randn(classes, WIDTH)
    layers = [nn.Linear(WIDTH, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, classes)]
    network = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-2)
    for _ in range(150):
        labels = torch.randint(classes, (256,))
        optimizer.zero_grad()
        logits = network(_noisy(_noisy(centres[labels])))
        F.cross_entropy(logits, labels, label_smoothing=0.1 * smoothed).backward()
        optimizer.step()
    return centres, network.eval().requires_grad_(False)


@torch.no_grad()
def plain_ridge(model, clips, targets):
    """The normal equations on the standardised input of the last layer."""
    deviation, mean = torch.std_mean(model.features(clips), 0)

    def rows(given):
        return (model.features(given) - mean) / (deviation + 1e-3)

    x = rows(clips)
    weight = torch.linalg.solve(x.T @ x + 0.3 * x.shape[1] * torch.eye(x.shape[1]), x.T @ targets)
    return lambda given: rows(given) @ weight + targets.mean(0)
