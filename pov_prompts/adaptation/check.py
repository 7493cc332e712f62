"""Cross-validation: is a candidate view better than the current one, on held-out clips?

Axes: `N` clips with a label or a teacher, `K` outputs.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.adaptation.evidence import Evidence
from pov_prompts.adaptation.folds import relatedness, stretches, z_score
from pov_prompts.adaptation.targets import centred, effective_classes, first_targets
from pov_prompts.method.view import View
from pov_prompts.training.items import UNLABELLED
from pov_prompts.training.ridge import best_scale

SIGNIFICANT = 2.4
"""The z-score at which outputs and targets count as related. Chance reaches it once in 100."""

TOLERANCE = 0.02
"""The largest loss of top-1 accuracy that still counts as no loss."""

CONTRADICTION = 0.25
"""Targets are suspect if the view's mean confidence exceeds twice its accuracy on them by this."""


@dataclass
class Candidate:
    """A proposed view, with its cross-validated outputs.

    Attributes:
        held_out: `[N, K]`, its outputs where the fit left out the clip's fold.
        unfilmed: `[N, K]`, its outputs where the fit left out the clip's whole class.
    """

    view: View
    held_out: Tensor
    unfilmed: Tensor


class Check:
    """Compares candidates with the current view, whose outputs for all the clips are `current`.

    Attributes:
        targets: `[N, K]`, class probabilities, or the outputs to match if not `classify`.
        stretches: `[N]`, a number for each run of neighbouring clips that look alike (more than 90%
            of all pairs do). Such clips may overlap in time, so tests count each run only once.
        takes: `[N]`, the groups that the user gave, or else the stretches.
        folds: `[N]`, the cross-validation folds: the user's groups, or else runs of clips that are
            more alike than classmates usually are. Stretches would hold out whole classes of a
            data set that is sorted by class.
        checkable: `[N]`, whether another fold has a clip of the same class to learn from.
        filmed: `[K]`, the classes that targets name over three times, or over a third as often as
            the median named class. Weak teachers name the others now and then by mistake.
        missing: The share of the classes that are not `filmed`.
    """

    def __init__(self, evidence: Evidence, current: Tensor, classify: bool) -> None:
        known, self.evidence, self.classify = evidence.known, evidence, classify
        self.everywhere, self.current = current, current[known]
        self.targets = first_targets(evidence) if classify else evidence.teacher_outputs[known]
        self.classes = self.targets.argmax(1) if classify else torch.zeros_like(known)
        alike, groups = evidence.inputs.similarities(), evidence.groups
        usual = alike[:: 1 + len(alike) // 512].quantile(0.9)
        self.stretches = self.takes = self.folds = stretches(alike, usual, groups)[known]
        if groups is not None and len(groups[known].unique()) > 1:
            self.takes = self.folds = groups[known]
        elif (classmates := (self.classes[:, None] == self.classes).tril(-1)).any():
            usual = alike[known[:, None], known][classmates].median().clamp_min(usual)
            self.folds = stretches(alike, usual, groups)[known]
        self.checkable = self._repeated(self.folds)
        counts = self.classes.bincount(minlength=current.shape[1] if classify else 1)
        self.filmed = counts > (counts[counts > 0].median() / 3).clamp_max(3)
        self.missing = 1 - self.filmed.float().mean().item()
        self.is_mostly_unlabelled = len(known) < len(current) / 2

    def _repeated(self, groups: Tensor) -> Tensor:
        return ((self.classes[:, None] == self.classes) & (groups[:, None] != groups)).any(1)

    def scores(self, outputs: Tensor) -> Tensor:
        """For each clip, whether its class is the target's, or for regression its term of R²."""
        if self.classify:
            return (outputs.argmax(1) == self.classes).float()
        variance = self.targets.var(0, correction=0).sum().clamp_min(1e-12)
        return 1 - (outputs - self.targets).square().sum(1) / variance

    def balanced(self, held_out: Tensor, unfilmed: Tensor) -> Tensor:
        """For each clip, its expected score if its class is unfilmed as often as any class is."""
        return self.scores(held_out).lerp(self.scores(unfilmed), self.missing)

    @cached_property
    def is_real(self) -> bool:
        """Whether the targets pass a permutation test of being related to the clips.

        They pass if they correlate with the current outputs, or with a cross-validated ridge fit.
        """
        evidence, known = self.evidence, self.evidence.known
        is_taught = (evidence.labels[known] == UNLABELLED).all()
        targets = evidence.teacher_outputs[known] if is_taught else self.targets
        targets = centred(targets) if self.classify else targets
        return any(
            relatedness(outputs, targets, self.stretches) > SIGNIFICANT
            for outputs in (self.current, evidence.ridge(targets).held_out(self.takes))
        )

    @property
    def is_testable(self) -> bool:
        """Whether there are enough takes for correct targets to pass `is_real`."""
        repeated = self._repeated(self.takes).float().mean()
        return bool(repeated > 0.5) and len(self.stretches.unique()) > SIGNIFICANT**2

    @cached_property
    def confirmed(self) -> Tensor:
        """`[K]`, the classes that were surely filmed, as opposed to named by a wrong target.

        Their recall, by the current view or a cross-validated ridge fit, is near the mean recall.
        """
        fitted = self.evidence.ridge(self.targets).held_out(self.folds) - self.targets.mean(0)
        found = torch.maximum(self.scores(self.current), self.scores(fitted))
        right, counts = (self.classes.bincount(w, self.targets.shape[1]) for w in (found, None))
        return (right > 1) & (right >= 0.7 * found.mean() * counts)

    @cached_property
    def is_sparse(self) -> bool:
        """Whether there is only about one target a class, which is too little to hold out."""
        if not self.classify:
            return False
        few_labels = self.is_mostly_unlabelled and self.confirmed.sum() < 2
        return bool(few_labels or self.checkable.float().mean() <= 0.5)

    def unfilmed_gain(self, unfilmed: Tensor) -> float:
        """A lower bound on the gain for an unfilmed class, from leaving out one class at a time."""
        counts, before = self.classes.bincount()[self.classes], self.scores(self.current)
        gains, estimates = self.scores(unfilmed) - before, []
        # A class that makes up most of the footage is a poor stand-in, so it gets little weight.
        every = 1 / counts - 1 / len(counts)
        for shares in filter(Tensor.any, (every, every * self.confirmed[self.classes])):
            shares = shares / shares.sum()
            # With few clips the standard error may be 0, so the cost of one more error is added.
            error = torch.hypot((shares * gains).norm(), shares.max() * before.mean())
            caution = self.checkable.float().mean() if self.is_mostly_unlabelled else 1
            estimates.append((shares @ gains - caution * error).item())
        return min(estimates, default=-1.0)

    def is_safe(self, held_out: Tensor, unfilmed: Tensor) -> bool:
        """Whether accuracy on a class-balanced test set would fall by at most `TOLERANCE`."""
        total, before = self.targets.shape[1], self.scores(self.current)
        gains, shares = self.scores(held_out) - before, 1 / self.classes.bincount()[self.classes]
        # Rare classes rest on few clips, so allow for the standard error that they add.
        noise = ((shares * gains).norm() - shares.mean() * gains.norm()).clamp_min(0)
        gain, lacking = (shares @ gains - noise) / total, 1 - self.confirmed.float().mean().item()
        if self.is_sparse:  # No cross-validation: assume that a label fixes a fifth of the errors.
            is_labelled = self.evidence.labels[self.evidence.known] != UNLABELLED
            gain = (shares * is_labelled) @ (1 - before) / (5 * total)
            lacking = self.missing
        if self.is_mostly_unlabelled:  # A class may be filmed, though it has no label.
            lacking = min(lacking, 1 - effective_classes(self.everywhere.softmax(1)) / total)
        return bool(gain + lacking * self.unfilmed_gain(unfilmed) >= -TOLERANCE)

    def _contradiction(self, candidate: Candidate) -> str | None:
        """Why the targets should not overrule a confident view, or None if they may."""
        probabilities, matched = self.current.softmax(1), self.scores(self.current).mean().item()
        variety = effective_classes(probabilities) / effective_classes(self.targets)
        promised = self.everywhere.softmax(1).amax(1).mean().item() * min(1.0, variety)
        if promised - 2 * matched > CONTRADICTION and not self.is_real:
            return (
                f"it is confident, yet agrees with only {matched:.0%} of the labels or teachers, "
                "and too few separate clips of each class show those to be right. Add more or, if "
                "neighbouring clips are separate takes, say so with groups="
            )
        if self.evidence.taught.any() or len(self.current) == len(self.everywhere):
            return None
        # If users labelled only the view's mistakes, its accuracy is far below its confidence.
        calibrated = (best_scale(self.current, self.targets) * self.current).softmax(1).amax(1)
        is_selected = matched < (calibrated.mean() - 1 / self.targets.shape[1]) / 2
        is_better = self.scores(candidate.held_out).mean() > promised
        if not is_selected or (is_better and self.confirmed.float().mean() > 0.8):
            return None
        return (
            "the labelled clips seem to be mostly its mistakes, which say little of the other "
            "clips. Label some that `suggest` picks as well"
        )

    def objection(self, candidate: Candidate) -> str | None:
        """Why the current view should stay, or None if the candidate should take its place."""
        if self.classify:
            if len(self.classes.unique()) < 2 or not (self.is_sparse or self.confirmed.sum() > 1):
                return "the labels or teachers clearly show no more than one class"
            if reason := self._contradiction(candidate):
                return reason
            if not self.is_safe(candidate.held_out, candidate.unfilmed):
                return "a change would cost the classes that are rare or missing in the footage"
        gains = (self.scores(candidate.held_out) - self.scores(self.current))[self.checkable]
        if self.is_sparse:
            is_better = (
                z_score(gains, self.stretches[self.checkable]) > -1
                and not self.scores(self.current).all()
            )
        else:  # Unfilmed classes can only lose, so with more of them the gain must be surer.
            lacking = 1 - self.confirmed.float().mean().item() if self.classify else 0
            is_better = z_score(gains, self.stretches[self.checkable]) > 0.5 + 2 * lacking
            if self.classify:  # Beating a view that does no better than chance is not enough.
                said, wanted = (
                    F.one_hot(t.argmax(1), t.shape[1]) for t in (candidate.held_out, self.targets)
                )
                is_better &= relatedness(said.float(), wanted.float(), self.stretches) > SIGNIFICANT
        return None if is_better else "a change would not do better on held-out clips"
