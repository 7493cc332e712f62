"""Solving a view's head, and checking it on clips that it has not fitted.

The head keeps as much of the view's outputs as the evidence bears out, and ridge regression adds
what they still get wrong. So a camera that already works is changed little.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.adaptation.evidence import Evidence
from pov_prompts.adaptation.targets import coverage, estimated, sharpened
from pov_prompts.method.corrections import ViewHead
from pov_prompts.training.ridge import Ridge, Standardised, balancing_weights, best_scale

STEPS = (16.0, 8.0, 4.0, 2.0)
"""The logits by which to move for an error of 1 in probability, on footage of every class."""

LIKENESS = 0.2
PENALTIES = (0.01, 0.1, 1.0)


@dataclass
class Solution:
    """A head, with its check. Tensors have a row for each of the evidence's known clips.

    Attributes:
        targets: Class shares, or the outputs to match.
        held_out: The head's outputs where it had not seen the clip.
        before: Each clip's score at the start: 1 is full agreement.
        after: The same for `held_out`.
        expected: The head's mean score on footage of every class, as far as that can be told.
        coverage: The share of the classes that the footage covers.
        checkable: Whether the clip's class has another clip to learn it from.
    """

    head: ViewHead
    targets: Tensor
    held_out: Tensor
    before: Tensor
    after: Tensor
    expected: float
    coverage: float
    checkable: Tensor

    @property
    def beats_start(self) -> bool:
        """Whether the expected gain is more than its standard error."""
        error = (self.after - self.before).std(correction=0) / len(self.after) ** 0.5
        return bool(self.expected > self.before.mean() + error + 1e-6)


def agreement(outputs: Tensor, classes: Tensor) -> Tensor:
    return (outputs.argmax(1) == classes).float()


def explained(outputs: Tensor, targets: Tensor, variance: Tensor) -> Tensor:
    """For each row, 1 less its squared error over `variance`. The mean of these is R²."""
    return 1 - (outputs - targets).square().sum(1) / variance.clamp_min(1e-12)


def correction(
    inputs: Standardised, start: Tensor, shares: Tensor, gain: float, step: float
) -> ViewHead:
    """The head that moves `gain * start` towards class shares."""
    ridge = Ridge(inputs.gram, shares - (gain * start).softmax(1), balancing_weights(shares))
    # With no intercept, which would favour the classes that the footage happens to hold.
    return ViewHead(*inputs.linear(step * ridge.coefficients), torch.tensor(gain))


def solve_classes(evidence: Evidence) -> Solution:
    """Leaving out one clip shows how its class will fare; leaving out its class, a missing one."""
    inputs, known, classes = Standardised(evidence.descriptors), evidence.known, evidence.classes
    start, count = evidence.start[known], evidence.start.shape[1]
    said = sharpened(evidence.teachers[known]) if evidence.taught.any() else torch.zeros_like(start)
    labelled = evidence.labelled[known]
    shares = torch.where(labelled[:, None], F.one_hot(classes, count).float(), said.softmax(1))
    gain, covered = best_scale(start, shares), coverage(classes, count)
    errors = shares - (gain * start).softmax(1)
    ridge = Ridge(inputs.gram[known][:, known], errors, balancing_weights(shares))
    by_clip, by_class = (ridge.held_out(groups, intercept=False) for groups in (None, classes))
    checkable = classes.bincount()[classes] > 1
    # A class's only label cannot be held out. Suppose that the class's next clip is partly like it.
    fitted = inputs.gram[known][:, known] @ ridge.coefficients
    by_clip = by_clip.lerp(fitted, LIKENESS * (labelled & ~checkable)[:, None].float())

    def expected(step: float) -> float:
        seen, unseen = (
            agreement(gain * start + step * fit, classes) for fit in (by_clip, by_class)
        )
        return (covered * seen + (1 - covered) * unseen).mean().item()

    step = max((covered * step for step in STEPS), key=expected)
    logits = gain * evidence.start + step * inputs.gram[:, known] @ ridge.coefficients
    logits = sharpened(logits).index_copy(0, known, said)
    targets = estimated(logits, evidence.labels, inputs.similarities())
    held_out = gain * start + step * by_clip
    return Solution(
        correction(inputs, evidence.start, targets, gain, step),
        targets[known],
        held_out,
        agreement(start, classes),
        agreement(held_out, classes),
        expected(step),
        covered,
        checkable,
    )


def solve_outputs(evidence: Evidence) -> Solution:
    """For a model with no classes: match the teachers' outputs."""
    known = evidence.known
    inputs = Standardised(evidence.descriptors[known])
    start, targets = evidence.start[known], evidence.teachers[known]
    own, theirs = start - start.mean(0), targets - targets.mean(0)
    gain = ((own * theirs).sum() / own.square().sum().clamp_min(1e-12)).clamp(0, 1)
    errors, variance = targets - gain * start, theirs.square().sum(1).mean()
    fits = (Ridge(inputs.gram, errors, penalty=penalty) for penalty in PENALTIES)
    ridge = min(fits, key=lambda fit: (fit.held_out() - errors).square().sum().item())
    weight, bias = inputs.linear(ridge.coefficients)
    held_out = gain * start + ridge.held_out()
    before, after = (explained(outputs, targets, variance) for outputs in (start, held_out))
    head, everywhere = ViewHead(weight, bias + ridge.intercept, gain), torch.ones(len(known)).bool()
    return Solution(head, targets, held_out, before, after, after.mean().item(), 1.0, everywhere)


def beats_chance(matches: Tensor) -> bool:
    """Whether the diagonal of `[N, N]` scores is higher than all but a few random pairings give."""
    count, generator = len(matches), torch.Generator().manual_seed(0)
    orders = torch.rand(2000, count, generator=generator).argsort(1)
    shuffled = matches[torch.arange(count), orders].mean(1)
    # A handful of clips has too few pairings for a strict level.
    level = min(0.1, max(count**-1.5, 0.002))
    return (shuffled >= matches.diagonal().mean() - 1e-7).float().mean().item() <= level


def stacked(first: ViewHead | None, second: ViewHead) -> ViewHead:
    """The one head that does what `first` and then `second` do."""
    if first is None:
        return second
    weight, bias, gain = (
        second.gain * part.cpu() for part in (first.weight, first.bias, first.gain)
    )
    return ViewHead(weight + second.weight, bias + second.bias, gain, first.support.cpu())
