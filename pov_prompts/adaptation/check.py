"""The one check: is a candidate view better than the current one, on clips that it has not fitted?

Axes: `N` clips with a label or a teacher, `K` outputs.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional as F

from pov_prompts.adaptation.evidence import Evidence
from pov_prompts.adaptation.targets import effective_classes, first_targets
from pov_prompts.method.view import View
from pov_prompts.training.items import UNLABELLED

SIGNIFICANT = 2.3
"""The z-score at which outputs and targets count as related. Chance reaches it once in 100."""

TOLERANCE = 0.01
"""How much top-1 the classes that the footage lacks may cost, on an even mix of all classes."""

CONTRADICTION = 0.35
"""Targets contradict a view that matches this much less of them than its confidence promises."""


@dataclass
class Candidate:
    """A view, with what a method knows of how it would do.

    Attributes:
        held_out: `[N, K]`, its outputs where the fit left out the clip's fold.
        unfilmed: `[N, K]`, its outputs where the fit left out the clip's whole class.
        everywhere: Its outputs for all the evidence's clips.
    """

    view: View
    held_out: Tensor
    unfilmed: Tensor
    everywhere: Tensor


def stretches(evidence: Evidence) -> Tensor:
    """Number the runs of neighbouring clips that may overlap in time.

    A run goes on while neighbours are more alike than nine in ten other pairs, within one take, and
    for at most an eighth of the footage.
    """
    similarities = evidence.inputs.similarities()
    neighbours, count = similarities.diagonal(1), len(similarities)
    others = similarities[:: 1 + count // 512].flatten()
    cuts = neighbours <= others.quantile(0.9)
    for window in torch.arange(count - 1).split(max(2, count // 16)):
        if len(window) and not cuts[window].any():
            cuts[window[neighbours[window].argmin()]] = True
    if evidence.groups is not None:
        cuts |= evidence.groups.diff() != 0
    return F.pad(cuts.cumsum(0), (1, 0))


def z_score(values: Tensor, groups: Tensor) -> float:
    """Of the sum of `values`, where each group's sum is as likely to be positive as negative."""
    sums = groups.bincount(values.double())
    return (sums.sum() / sums.norm().clamp_min(1e-30)).item()


class Check:
    """Holds what any candidate is compared with: the current view's outputs for all the clips.

    Attributes:
        targets: `[N, K]`, class probabilities, or the outputs to match if not `classify`.
        takes: `[N]`, numbers that clips share if they may show the same moment or person.
        folds: The same, but with no stated takes, a class that is one stretch is cut in two.
        checkable: `[N]`, whether another fold has a clip of the same class to learn from.
    """

    def __init__(self, evidence: Evidence, current: Tensor, classify: bool) -> None:
        known, self.evidence, self.classify = evidence.known, evidence, classify
        self.everywhere, self.current = current, current[known]
        self.targets = first_targets(evidence) if classify else evidence.teacher_outputs[known]
        self.classes = self.targets.argmax(1) if classify else torch.zeros_like(known)
        self.stretches = self.takes = self.folds = stretches(evidence)[known]
        if evidence.groups is not None and len(evidence.groups[known].unique()) > 1:
            self.takes = self.folds = evidence.groups[known]
        else:
            same = (self.classes[:, None] == self.classes).float()
            is_later = 2 * same.tril(-1).sum(1) >= same.sum(1)
            self.folds = 2 * self.takes + (is_later & ~self._repeated(self.takes))
        self.checkable = self._repeated(self.folds)

    def _repeated(self, groups: Tensor) -> Tensor:
        return ((self.classes[:, None] == self.classes) & (groups[:, None] != groups)).any(1)

    def scores(self, outputs: Tensor) -> Tensor:
        """For each clip, whether its class is the target's, or else its part in R²."""
        if self.classify:
            return (outputs.argmax(1) == self.classes).float()
        variance = self.targets.var(0, correction=0).sum().clamp_min(1e-12)
        return 1 - (outputs - self.targets).square().sum(1) / variance

    @cached_property
    def is_real(self) -> bool:
        """Whether the targets are related to the clips more than chance would have it.

        Either the current view or a ridge fit that leaves out the clip's take may show that. A
        stretch counts once, however many windows it has.
        """
        evidence, known = self.evidence, self.evidence.known
        is_taught = (evidence.labels[known] == UNLABELLED).all()
        targets = evidence.teacher_outputs[known] if is_taught else self.targets
        fitted = evidence.ridge(targets).held_out(self.takes)
        for outputs in (self.current, fitted):
            pairs = [one - one.mean(0) for one in (outputs, targets)]
            if self.classify:  # Adding a constant to a clip's logits changes nothing.
                pairs = [one - one.mean(1, keepdim=True) for one in pairs]
            if z_score((pairs[0] * pairs[1]).sum(1), self.stretches) > SIGNIFICANT:
                return True
        return False

    @property
    def is_testable(self) -> bool:
        """Whether true targets would have passed `is_real`: most classes come in several takes."""
        repeated = self._repeated(self.takes).float().mean()
        return bool(repeated > 0.5) and len(self.stretches.unique()) > SIGNIFICANT**2

    def keeps_classes(self, held_out: Tensor, unfilmed: Tensor) -> bool:
        """Whether rare classes, and those that the footage lacks, would do as well as now."""
        if not self.classify:
            return True
        counts, before = self.classes.bincount(), self.scores(self.current)
        shares = 1 / (counts[self.classes] * self.targets.shape[1])  # As on an even mix.
        seen, unseen = (
            shares @ (self.scores(outputs) - before) for outputs in (held_out, unfilmed)
        )
        unseen = unseen * (1 - shares.sum()) / shares.sum()
        return bool(unseen >= -TOLERANCE and seen + unseen >= -TOLERANCE)

    def _contradiction(self, candidate: Candidate) -> str | None:
        """A view that seems to work is overruled only by targets that are shown to be right."""
        probabilities = self.everywhere.softmax(1)
        variety = effective_classes(probabilities) / effective_classes(self.targets)
        promised = probabilities.amax(1).mean().item() * min(1.0, variety)
        matched = self.scores(self.current).mean().item()
        if promised - matched < CONTRADICTION:
            return None
        disagree = f"it is confident, yet agrees with only {matched:.0%} of the labels or teachers"
        if not self.is_real:
            return (
                f"{disagree}, and too few separate clips of each class show them to be right. Add "
                "more, or if neighbouring clips are separate takes, say so with groups="
            )
        if self.evidence.taught.any() or len(self.current) == len(self.everywhere):
            return None
        # The labels may be just the view's mistakes. On the other clips, it can only be right
        # where the candidate agrees with it or is wrong.
        right = self.scores(candidate.held_out).mean().item()
        alike = (candidate.everywhere.argmax(1) == probabilities.argmax(1)).float().mean().item()
        if right > min(promised, alike + 1 - right):
            return None
        return (
            f"{disagree}. If only its mistakes were labelled, they say little of the other clips. "
            "Label some that `suggest` picks as well"
        )

    def objection(self, candidate: Candidate) -> str | None:
        """Why the current view should stay, or None if the candidate should take its place."""
        if self.classify and len(self.classes.unique()) < 2:
            return "the labels and teachers name only one class"
        if self.classify and (reason := self._contradiction(candidate)):
            return reason
        if not self.keeps_classes(candidate.held_out, candidate.unfilmed):
            return "a change would cost the classes that are rare or missing in the footage"
        gains = (self.scores(candidate.held_out) - self.scores(self.current))[self.checkable]
        if self.classify and self.checkable.float().mean() <= 0.5:  # Mostly one label a class.
            is_better = gains.sum() >= 0 and not self.scores(self.current).all()
        else:
            is_better = z_score(gains, self.stretches[self.checkable]) > 0.5
        return None if is_better else "a change would not do better on held-out clips"
