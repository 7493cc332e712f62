"""Fitting a view's head: its own outputs, reweighted, plus a ridge regression to soft targets.

A clip's logits are a weighted sum of four terms: the view's outputs, the ridge fit of the targets,
the ridge fit of those outputs (the part of them that is due to the camera), and the log of each
class's count. The weights are chosen on held-out folds. Axes: `N` clips, `K` outputs.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.adaptation.check import TOLERANCE, Candidate, Check
from pov_prompts.adaptation.targets import centred, evened, sharpened, with_labels
from pov_prompts.method.corrections import ViewHead
from pov_prompts.method.view import View
from pov_prompts.training.ridge import Ridge

PRIOR = ((1.0, 10.0, 0.0, 0.0), (2.0, 5.0, 1.0, 1.0))
"""The means and standard deviations of the Gaussian prior on the four terms' weights."""

PENALTIES = (0.01, 0.1, 1.0)


class Hyperparameters(NamedTuple):
    """What cross-validation chooses: the ridge penalty, and the weights of the terms."""

    penalty: float
    weights: Tensor


def with_head(view: View, head: ViewHead) -> View:
    """A copy of `view` that applies `head` after any head of its own. The two are merged."""
    view = copy.deepcopy(view)
    if (first := view.head) is not None:
        weight = F.pad(first.weight.cpu(), (0, head.weight.shape[1] - first.weight.shape[1]))
        head.weight += head.gain * weight
        head.bias += head.gain * first.bias.cpu()
        head.missing += head.gain * first.missing.cpu()
        head.gain *= first.gain.cpu()
    view.head = head
    return view


def _penalty(check: Check, targets: Tensor) -> float:
    """The ridge penalty with the least cross-validated squared error, on at most 1,024 clips."""
    some = slice(None, None, 1 + len(targets) // 1024)
    rows, scored = check.evidence.known[some], check.checkable[some]

    def error(penalty: float) -> float:
        ridge = Ridge(check.evidence.inputs.gram[rows[:, None], rows], targets[some], None, penalty)
        return (ridge.held_out(check.folds[some]) - targets[some])[scored].square().sum().item()

    return min(PENALTIES, key=error) if 2 * scored.sum() > len(scored) else PENALTIES[1]


def _likeliest_weights(terms: Tensor, targets: Tensor) -> Tensor:
    """Logistic regression on `terms: [N, K, 4]` under the `PRIOR`, by Newton's method."""
    mean, deviation = torch.tensor(PRIOR)
    weights, terms = torch.zeros(4), (terms - terms.mean(1, keepdim=True)) * deviation
    observed, mean = torch.einsum("nk,nki->i", targets, terms), mean / deviation
    for _ in range(25):
        p = (terms @ weights).softmax(1)
        spread = terms - (expected := torch.einsum("nk,nki->ni", p, terms))[:, None]
        curvature = (spread * p[..., None]).flatten(0, 1).T @ spread.flatten(0, 1) + torch.eye(4)
        step = torch.linalg.solve(curvature, expected.sum(0) - observed + weights - mean)
        weights = weights - step / (2 * step.norm()).clamp_min(1)
        if step.norm() < 1e-3:
            break
    # The outputs keep some weight, so that classes with no footage keep their order.
    return (weights * deviation).clamp(torch.tensor([0.01, 0, -9, -9]), torch.tensor([9, 99, 0, 9]))


class _Terms:
    """The four terms of the logits, `[N, K, 4]`, from a ridge fit to the `targets` of `rows`."""

    def __init__(self, check: Check, own: Tensor, rows: Tensor, targets: Tensor, penalty: float):
        self.check, self.own, self.rows, self.classes = check, own, rows, targets.argmax(1)
        counts = self.classes.bincount(minlength=own.shape[1])
        self.tilt = check.confirmed * (1 + 2 * counts).log() / (1 + 2 * counts.max()).log()
        # Smoothed inverse class frequency: a class with only a clip or two may be a wrong label.
        weights = 1 / (counts[self.classes] + counts[counts > 0].float().mean())
        weights = weights / weights.mean()
        both = [targets - weights @ targets / len(targets), own[rows] * check.confirmed]
        gram = check.evidence.inputs.gram[rows[:, None], rows]
        self.ridge = Ridge(gram, torch.cat(both, 1), weights, penalty)

    def _stacked(self, own: Tensor, fitted: Tensor) -> Tensor:
        return torch.stack([own, *fitted.chunk(2, 1), self.tilt.expand_as(own)], 2)

    def everywhere(self) -> Tensor:
        fitted = self.check.evidence.inputs.gram[:, self.rows] @ self.ridge.coefficients
        return self._stacked(self.own, fitted + self.ridge.intercept)

    def held_out(self, folds: Tensor) -> Tensor:
        return self._stacked(self.own[self.rows], self.ridge.held_out(folds))

    def unfilmed(self) -> Tensor:
        """As if each clip's class had not been filmed."""
        terms = self.held_out(self.classes)
        terms[torch.arange(len(terms)), self.classes, 1:] = 0
        return terms


def _safest(check: Check, weights: Tensor, held_out: Tensor, unfilmed: Tensor) -> Tensor:
    """Shrink the ridge terms, or lower the filmed classes' logits, until `check.is_safe`.

    Of the safe weights, it takes those with the best held-out accuracy less the expected loss on
    unfilmed classes. That loss counts in full once half of the classes are unfilmed.
    """
    # The class prior is capped by the share of classes that were filmed, to protect the others.
    weights[3] = weights[3].clamp(max=weights[3].abs() * check.confirmed.float().mean())
    step = torch.tensor([0, 0, 0, centred(held_out @ weights).amax(1).mean() / 25])
    best, most = weights, -torch.inf
    for share in (1.0, 0.5, 0.25):
        for lowered in range(35):
            tried = weights * torch.tensor([1, share, share, share]) - lowered * step
            filmed, others = held_out @ tried, unfilmed @ tried
            if not check.is_safe(filmed, others):
                continue
            loss = max(0, -check.unfilmed_gain(others)) * min(1, 2 * check.missing)
            if not loss and share == 1 and not lowered:
                return tried
            score = check.scores(filmed).mean().item() - loss
            best, most = (tried, score) if score > most else (best, most)
            if not loss:
                break
    return best


def _unit(outputs: Tensor) -> Tensor:
    """The factor that gives centred logits a standard deviation of 1."""
    return 1 / centred(outputs).square().mean().sqrt().clamp_min(1e-9)


def fit_classes(
    check: Check, view: View, outputs: Tensor, chosen: Hyperparameters | None
) -> tuple[Candidate, Hyperparameters]:
    """Give `view`, whose logits for all the clips are `outputs`, a head for the check's targets."""
    evidence, targets, known = check.evidence, check.targets, check.evidence.known
    unit = _unit(outputs)
    own, penalty = unit * centred(outputs), chosen.penalty if chosen else _penalty(check, targets)
    first = _Terms(check, own, known, targets, penalty)
    held_out = first.held_out(check.folds)
    held_out[~check.checkable, :, 1:] = 0  # With no classmate to learn from, these say nothing.
    weights = chosen.weights if chosen else _likeliest_weights(held_out, targets)

    # The camera's own held-out predictions correct its teachers, and label the remaining clips.
    guessed = first.everywhere() @ weights
    guessed[known] = held_out @ weights
    taught = sharpened(evidence.teacher_outputs) * evidence.taught[:, None]
    share = torch.where(evidence.taught[:, None], 0.5, 1.0)
    refined = with_labels(evened(taught + share * sharpened(guessed)), evidence.labels)
    final = _Terms(check, own, torch.arange(len(own)), refined, penalty)
    is_relabelled = (final.classes[known] != check.classes)[:, None, None]
    unfilmed = torch.where(is_relabelled, final.everywhere()[known], final.unfilmed()[known])
    if chosen is None:
        chosen = Hyperparameters(penalty, weights := _safest(check, weights, held_out, unfilmed))

    def weighed(fitted: Tensor) -> Tensor:
        return torch.stack(fitted.chunk(2, -1), -1) @ weights[1:3]

    weight, bias = evidence.inputs.linear(weighed(final.ridge.coefficients))
    bias = bias + weighed(final.ridge.intercept) + weights[3] * final.tilt
    view = with_head(view, ViewHead(weight, bias, weights[0] * unit))
    return Candidate(view, held_out @ weights, unfilmed @ weights), chosen


def blended(
    check: Check, candidate: Candidate, chosen: Hyperparameters, outputs: Tensor, rows: Tensor
) -> Hyperparameters:
    """Weights that mix the candidate's logits with `outputs`, those of its view with no head.

    A head favours the filmed classes, so it can undo what prompts gain on the others. Of the mixes
    that cost the filmed classes at most `TOLERANCE`, it takes the one with the best
    `check.balanced` score on `rows`, which the prompts did not train on.
    """
    own = outputs[check.evidence.known]

    def score(share: float) -> float:
        mixed = (logits.lerp(own, share) for logits in (candidate.held_out, candidate.unfilmed))
        return check.balanced(*mixed)[rows].mean().item()

    def filmed(share: float) -> Tensor:
        return check.scores(candidate.held_out.lerp(own, share)).mean()

    shares = (0.0, 0.5, 0.75, 0.9) if check.missing else (0.0,)
    share = max((share for share in shares if filmed(share) >= filmed(0) - TOLERANCE), key=score)
    alone = torch.tensor([1 / _unit(outputs), 0, 0, 0])
    return chosen._replace(weights=chosen.weights.lerp(alone, share))


def fit_outputs(
    check: Check, view: View, outputs: Tensor, chosen: Hyperparameters | None
) -> tuple[Candidate, Hyperparameters]:
    """The same for outputs that are not classes, which match the teachers' by least squares."""
    evidence, targets, start = check.evidence, check.targets, outputs[check.evidence.known]
    if chosen is None:
        own, theirs = start - start.mean(0), targets - targets.mean(0)
        gain = ((own * theirs).sum() / own.square().sum().clamp_min(1e-12)).clamp(0, 1)
        chosen = Hyperparameters(_penalty(check, targets - gain * start), gain)
    ridge = evidence.ridge(targets - chosen.weights * start, chosen.penalty)
    rows = evidence.inputs.rows[evidence.known]
    weight, bias = evidence.inputs.linear(ridge.coefficients, rows)
    view = with_head(view, ViewHead(weight, bias + ridge.intercept, chosen.weights))
    held_out = chosen.weights * start + ridge.held_out(check.folds)
    return Candidate(view, held_out, held_out), chosen
