"""Fitting a view's head: its own outputs, reweighted, plus a ridge regression to soft targets.

A clip's logits are a weighted sum of the `Terms`, whose weights are chosen on held-out folds and
on held-out classes. Axes: `N` clips, `K` outputs, `T` terms.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.adaptation.check import Candidate, Check
from pov_prompts.adaptation.similarity import resemblance, z_scores
from pov_prompts.adaptation.targets import centred, evened, sharpened, with_labels
from pov_prompts.method.corrections import ViewHead
from pov_prompts.method.view import View
from pov_prompts.training.ridge import Ridge


class Terms(NamedTuple):
    """The terms of a clip's logits, or a number for each of them.

    Attributes:
        outputs: The view's own logits.
        targets: The ridge fit of the targets.
        bias: The ridge fit of those logits, which is the part of them that is due to the camera.
        prior: The log of each class's count.
        filmed: 1 for each class that was filmed.
        profiles: For the other classes, the ridge fit of their `profiles`.
    """

    outputs: Any
    targets: Any
    bias: Any
    prior: Any
    filmed: Any
    profiles: Any


PRIOR = Terms(
    outputs=(1, 2, 0.01, 9),  # Above 0, so that classes with no footage keep their order.
    targets=(10, 5, 0, 99),
    bias=(0, 1, -9, 0),
    prior=(0, 1, -9, 9),
    filmed=(0, 3, -99, 99),
    profiles=(0, 3, 0, 99),
)
"""The Gaussian prior on each term's weight: its mean, standard deviation, least and most."""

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
    """Logistic regression on `terms: [N, K, T]` under the `PRIOR`, by Newton's method.

    A row counts as much as its `targets` add up to.
    """
    mean, deviation, least, most = torch.tensor(PRIOR).T
    weights, terms = torch.zeros_like(mean), (terms - terms.mean(1, keepdim=True)) * deviation
    observed, counts = torch.einsum("nk,nkt->t", targets, terms), targets.sum(1, keepdim=True)
    for _ in range(25):
        p = (terms @ weights).softmax(1)
        spread = terms - (expected := torch.einsum("nk,nkt->nt", p, terms))[:, None]
        curvature = (spread * (counts * p)[..., None]).flatten(0, 1).T @ spread.flatten(0, 1)
        slope = (counts * expected).sum(0) - observed + weights - mean / deviation
        step = torch.linalg.solve(curvature + torch.eye(len(mean)), slope)
        weights = weights - step / (2 * step.norm()).clamp_min(1)
        if step.norm() < 1e-3:
            break
    return (weights * deviation).clamp(least, most)


def profiles(check: Check) -> Tensor:
    """For every clip and class, a z-score of how much the clip's moment resembles that class.

    It comes from the classes' similarities and the teachers' logits. A filmed class's own moments
    get 0, so that it can stand in for an unfilmed one in cross-validation.
    """
    evidence = check.evidence
    known, counted = evidence.known, torch.zeros_like(check.everywhere, dtype=torch.bool)
    alike, counted[known] = torch.zeros_like(check.everywhere), True
    counted[known, check.classes] = ~check.filmed[check.classes]
    gram = evidence.inputs.gram[known[:, None], known]
    similarities, weight = resemblance(evidence.similarities, gram, check.targets)
    alike[known] = check.targets @ similarities
    said = z_scores(centred(evidence.teacher_outputs), counted & evidence.taught[:, None])
    return z_scores(weight * z_scores(alike, counted) + said, counted)


class _Fit:
    """Gives the `Terms` as `[N, K, T]`, from a ridge fit to the `targets` of `rows`.

    `own` and `alike` are every clip's logits and `profiles`.
    """

    def __init__(
        self,
        check: Check,
        own: Tensor,
        alike: Tensor,
        rows: Tensor,
        targets: Tensor,
        penalty: float,
    ):
        self.check, self.own, self.rows, self.classes = check, own, rows, targets.argmax(1)
        counts = self.classes.bincount(minlength=own.shape[1])
        self.prior = check.confirmed * (1 + 2 * counts).log() / (1 + 2 * counts.max()).log()
        # Smoothed inverse class frequency: a class with only a clip or two may be a wrong label.
        weights = 1 / (counts[self.classes] + counts[counts > 0].float().mean())
        weights = weights / weights.mean()
        targets = targets - weights @ targets / len(targets)
        fitted = torch.cat([targets, own[rows] * check.confirmed, alike[rows]], 1)
        self.ridge = Ridge(
            check.evidence.inputs.gram[rows[:, None], rows], fitted, weights, penalty
        )

    def terms(self, own: Tensor, fitted: Tensor) -> Tensor:
        (targets, bias, others), filmed = fitted.chunk(3, 1), self.check.filmed
        terms = Terms(own, targets, bias, self.prior, filmed.float(), others * ~filmed)
        return torch.stack(torch.broadcast_tensors(*terms), 2)

    def everywhere(self) -> Tensor:
        fitted = self.check.evidence.inputs.gram[:, self.rows] @ self.ridge.coefficients
        return self.terms(self.own, fitted + self.ridge.intercept)

    def held_out(self, folds: Tensor) -> Tensor:
        return self.terms(self.own[self.rows], self.ridge.held_out(folds))

    def unfilmed(self) -> Tensor:
        """As if each clip's class had not been filmed."""
        fitted, at = self.ridge.held_out(self.classes), (torch.arange(len(self.rows)), self.classes)
        terms = self.terms(self.own[self.rows], fitted)
        terms[*at, 1:-1], terms[*at, -1] = 0, fitted.chunk(3, 1)[2][at]
        return terms


def _safest(check: Check, weights: Tensor, held_out: Tensor, unfilmed: Tensor) -> Tensor:
    """Lower the filmed classes' logits until the unfilmed classes do as well as before.

    Where that is out of reach, a point lost on them counts as up to three on the filmed ones.
    """
    step = torch.tensor(Terms(0, 0, 0, 0, centred(held_out @ weights).amax(1).mean() / 25, 0))
    best, most = weights, -torch.inf
    for tried in (weights - count * step for count in range(35)):
        if check.is_safe(filmed := held_out @ tried, others := unfilmed @ tried):
            loss = max(0, -check.unfilmed_gain(others)) * 3 * min(1, 2 * check.missing) ** 2
            if (score := check.scores(filmed).mean().item() - loss) > most:
                best, most = tried, score
            if not loss:
                break
    return best


def fit_classes(
    check: Check, view: View, outputs: Tensor, chosen: Hyperparameters | None
) -> tuple[Candidate, Hyperparameters]:
    """Give `view`, whose logits for all the clips are `outputs`, a head for the check's targets."""
    evidence, targets, known = check.evidence, check.targets, check.evidence.known
    unit = 1 / centred(outputs).square().mean().sqrt().clamp_min(1e-9)
    own, penalty = unit * centred(outputs), chosen.penalty if chosen else _penalty(check, targets)
    alike = profiles(check)
    first = _Fit(check, own, alike, known, targets, penalty)
    held_out = first.held_out(check.folds)
    held_out[~check.checkable, :, 1:] = 0  # With no classmate to learn from, these say nothing.
    # The share of clips to come that are taken to be of unfilmed classes. It is small again if few
    # were filmed, since those few are then what the camera is for.
    share = min(check.missing, 1 - check.missing, 1 / 3) * (not check.is_sparse)
    if chosen:
        weights = chosen.weights
    elif share:
        both = torch.cat([(1 - share) * targets, share * targets])
        weights = _likeliest_weights(torch.cat([held_out, first.unfilmed()]), both)
    else:
        weights = _likeliest_weights(held_out, targets)

    # The camera's own held-out predictions correct its teachers, and label the remaining clips.
    guessed = first.everywhere() @ weights
    guessed[known] = held_out @ weights
    taught = sharpened(evidence.teacher_outputs) * evidence.taught[:, None]
    guessed = torch.where(evidence.taught[:, None], 0.5, 1.0) * sharpened(guessed)
    refined = with_labels(evened(taught + guessed), evidence.labels)
    final = _Fit(check, own, alike, torch.arange(len(own)), refined, penalty)
    is_relabelled = (final.classes[known] != check.classes)[:, None, None]
    unfilmed = torch.where(is_relabelled, final.everywhere()[known], final.unfilmed()[known])
    if chosen is None:
        chosen = Hyperparameters(penalty, weights := _safest(check, weights, held_out, unfilmed))

    def logits(fitted: Tensor) -> Tensor:
        return final.terms(torch.zeros(()), fitted) @ weights

    intercept = final.ridge.intercept[None]
    weight, bias = evidence.inputs.linear(logits(final.ridge.coefficients) - logits(0 * intercept))
    view = with_head(view, ViewHead(weight, bias + logits(intercept)[0], weights[0] * unit))
    return Candidate(view, held_out @ weights, unfilmed @ weights), chosen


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
