"""The one fit: a head that weighs a view's own outputs, and adds a ridge fit to soft targets.

A clip's logits are a weighted sum of four terms: the view's outputs, the ridge fit of the targets,
the ridge fit of those outputs (the part of them that is due to the camera), and the log of each
class's count. The weights are chosen on held-out folds. Axes: `N` clips, `K` outputs.
"""

import copy
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.adaptation.check import Candidate, Check
from pov_prompts.adaptation.targets import centred, evened, sharpened, with_labels
from pov_prompts.method.corrections import ViewHead
from pov_prompts.method.view import View
from pov_prompts.training.ridge import Ridge

PRIOR = ((1.0, 10.0, 0.0, 0.0), (2.0, 5.0, 1.0, 1.0))
"""The mean and standard deviation of each term's weight, before any held-out clip has a say."""

PENALTIES = (0.01, 0.1, 1.0)


class Numbers(NamedTuple):
    """All that held-out folds choose: the ridge penalty, and the weights of the terms."""

    penalty: float
    weights: Tensor


def with_head(view: View, head: ViewHead) -> View:
    """A copy of `view` whose one head does what its own and then `head` would do."""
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
    """The one with the least squared error on held-out folds, of at most 1,024 clips."""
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
    weights = weights * deviation
    weights[0].clamp_(min=0.01)  # So that classes with no footage keep their order.
    return weights


def fit_classes(
    check: Check, view: View, outputs: Tensor, numbers: Numbers | None
) -> tuple[Candidate, Numbers]:
    """Give `view`, whose logits for all the clips are `outputs`, a head for the check's targets."""
    evidence, targets, classes = check.evidence, check.targets, check.classes
    known, gram, count = evidence.known, evidence.inputs.gram, targets.shape[1]
    unit = 1 / centred(outputs).square().mean().sqrt().clamp_min(1e-9)
    counts = classes.bincount(minlength=count)
    filmed, tilt = counts > 0, (1 + 2 * counts).log() / (1 + 2 * counts.max()).log()
    own, penalty = unit * centred(outputs), numbers.penalty if numbers else _penalty(check, targets)
    both = torch.cat([targets - targets.mean(0), own[known] * filmed], 1)
    ridge = evidence.ridge(both, penalty)

    def terms(rows: Tensor | slice, fitted: Tensor) -> Tensor:
        return torch.stack([own[rows], *fitted.split(count, 1), tilt.expand_as(own[rows])], 2)

    held_out, unfilmed = (terms(known, ridge.held_out(groups)) for groups in (check.folds, classes))
    unfilmed[torch.arange(len(known)), classes, 1:] = 0
    held_out[~check.checkable] = unfilmed[~check.checkable]
    if numbers is None:
        informative = held_out.clone()
        informative[~check.checkable, :, 1:] = 0
        weights = _likeliest_weights(informative, targets)
        # Lower the frequent classes' logits until they take no clips from the rare or missing ones.
        span = (held_out @ weights).amax(1).mean() - (held_out @ weights).mean()
        for _ in range(60):
            if check.keeps_classes(held_out @ weights, unfilmed @ weights):
                break
            weights[3] -= span / 40
        numbers = Numbers(penalty, weights)
    alpha, beta, gamma, delta = weights = numbers.weights
    everywhere = terms(slice(None), gram[:, known] @ ridge.coefficients + ridge.intercept) @ weights
    everywhere[known] = held_out @ weights

    # The camera's own held-out predictions correct its teachers, and label the remaining clips.
    taught = sharpened(evidence.teacher_outputs) * evidence.taught[:, None]
    share = torch.where(evidence.taught[:, None], 0.5, 1.0)
    refined = with_labels(evened(taught + share * sharpened(everywhere)), evidence.labels)
    wanted = beta * (refined - refined.mean(0)) + gamma * own * filmed
    final = Ridge(gram, wanted, None, penalty)
    weight, bias = evidence.inputs.linear(final.coefficients)
    head = ViewHead(weight, bias + final.intercept + delta * tilt, alpha * unit)
    view = with_head(view, head)
    return Candidate(view, held_out @ weights, unfilmed @ weights, everywhere), numbers


def fit_outputs(
    check: Check, view: View, outputs: Tensor, numbers: Numbers | None
) -> tuple[Candidate, Numbers]:
    """The same for outputs that are not classes, which match the teachers' by least squares."""
    evidence, targets, start = check.evidence, check.targets, outputs[check.evidence.known]
    if numbers is None:
        own, theirs = start - start.mean(0), targets - targets.mean(0)
        gain = ((own * theirs).sum() / own.square().sum().clamp_min(1e-12)).clamp(0, 1)
        numbers = Numbers(_penalty(check, targets - gain * start), gain)
    ridge = evidence.ridge(targets - numbers.weights * start, numbers.penalty)
    rows = evidence.inputs.rows[evidence.known]
    weight, bias = evidence.inputs.linear(ridge.coefficients, rows)
    view = with_head(view, ViewHead(weight, bias + ridge.intercept, numbers.weights))
    held_out = numbers.weights * start + ridge.held_out(check.folds)
    return Candidate(view, held_out, held_out, outputs), numbers
