"""Adapting to labels and teachers: the best of the start, a head and a refined view is kept."""

from copy import deepcopy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pov_prompts.adaptation import closed_form
from pov_prompts.adaptation.closed_form import Solution
from pov_prompts.adaptation.distillation import Distillation
from pov_prompts.adaptation.evidence import Evidence, Footage, gather
from pov_prompts.adaptation.result import Adaptation
from pov_prompts.adaptation.trial import Refinement, Trial
from pov_prompts.method.corrections import ViewHead
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.ridge import Ridge, Standardised, balancing_weights
from pov_prompts.training.stages import Stages
from pov_prompts.training.tuning import Budget

REFINING = Budget(2e-3, clips=1_400, most=20, token_dropout=0.5)
"""Each of two rounds: the first leaves clips out for the check, and the second has them all."""

HELD_OUT = 4
"""One checkable clip in this many is kept from the first round."""

BLEND, GAIN = 16.0, 0.5
"""A refined view's head adds these logits for a class that it is sure of, to this share of the
view's own. The head counts for more, since it carries over better to other people."""


@dataclass
class Supervised:
    """`classify` says whether the outputs are class logits. Other outputs are matched as such."""

    model: PromptedModel
    footage: Footage
    refinement: Refinement
    stages: Stages
    classify: bool

    def adapt(self, result: Adaptation) -> None:
        """A view's earlier head is replaced if there is as much evidence now, or else corrected.

        It may have fitted these very clips, so its score on them would say nothing.
        """
        prompts, view = self.model.view_prompts, self.footage.view
        earlier = prompts[view].head
        prompts[view].head = None
        try:
            self._adapt(earlier, result)
        finally:
            if not result.applied:
                prompts[view].head = earlier

    def _adapt(self, earlier: ViewHead | None, result: Adaptation) -> None:
        prompts, view = self.model.view_prompts, self.footage.view
        first, *rest = self.footage.parts(self.stages.tuning.seed)
        evidence = self._gather(first)
        solution = self._solve(evidence)
        if evidence.taught.any() and not self._is_paired(evidence, solution):
            result.wrongly_paired = True
            if not evidence.labelled.any():
                result.reason = "there is nothing to learn from"
                return
            self.footage = replace(self.footage, teachers={})
            evidence.taught[:], evidence.teacher_features[:] = False, 0
            solution = self._solve(evidence)
        support = solution.coverage * len(self.footage.paired() | self.footage.labels.keys())
        result.replaced = earlier is not None and support > earlier.support.item() - 1e-3
        if earlier is not None and not result.replaced:
            prompts[view].head = earlier
            evidence.start = deepcopy(earlier).cpu()(evidence.start, evidence.descriptors)
            solution = self._solve(evidence)

        result.measure = "agreement" if self.classify else "R²"
        if self.classify:
            names = self.model.classes or [str(k) for k in range(evidence.start.shape[1])]
            named = {*evidence.classes.tolist(), *self.footage.labels.values()}
            if not rest or not self.footage.teachers:  # Or some clips have not been read.
                result.missing_classes = [n for k, n in enumerate(names) if k not in named]
        if not self._refined(evidence, solution, result):
            _note(result, solution.before[solution.checkable], solution.after[solution.checkable])
            if not solution.beats_start:
                result.after = result.before
                result.reason = "a head would not clearly do better on held-out clips"
                return
            head = self._averaged(solution.head, rest)
            prompts[view].head = closed_form.stacked(prompts[view].head, head)
            result.kept = "head"
        kept = prompts[view].head
        assert kept is not None
        kept.support.clamp_(min=support)

    def _averaged(self, first: ViewHead, parts: list[Tensor]) -> ViewHead:
        """The mean of the `first` head and those that the other parts of the footage give."""
        total, count = list(first.buffers()), 1
        for evidence in map(self._gather, parts):
            if len(evidence.known):
                head = self._solve(evidence).head
                total = [a + b for a, b in zip(total, head.buffers(), strict=True)]
                count += 1
        return ViewHead(*(part / count for part in total))

    def _gather(self, indices: Tensor) -> Evidence:
        return gather(self.model, self.footage, indices, self.stages.runtime)

    def _solve(self, evidence: Evidence) -> Solution:
        return (closed_form.solve_classes if self.classify else closed_form.solve_outputs)(evidence)

    def _is_paired(self, evidence: Evidence, solution: Solution) -> bool:
        """Whether the view, as it is or with its head, tells each moment from the others."""
        taught = evidence.taught[evidence.known]
        teachers = evidence.teachers[evidence.taught]
        for outputs in (evidence.start[evidence.taught], solution.held_out[taught]):
            if self.classify:
                matches = (outputs.argmax(1)[:, None] == teachers.argmax(1)).float()
            else:
                matches = (outputs - outputs.mean(0)) @ (teachers - teachers.mean(0)).T
            if closed_form.beats_chance(matches / matches.abs().max().clamp_min(1e-12)):
                return True
        return False

    def _refined(self, evidence: Evidence, solution: Solution, result: Adaptation) -> bool:
        """Refine the view if there is room for a gain that the check could see. Keep any gain."""
        order = solution.checkable.nonzero()[:, 0]
        if self.classify:  # So each class keeps most of its clips.
            order = order[evidence.classes[order].argsort(stable=True)]
        held = order[1::HELD_OUT]
        if not (len(held) and self.refinement.suits(self.model, self.stages)):
            return False
        noise = 0.5 / len(held) ** 0.5  # The largest standard error of a share of these clips.
        # Gradient steps forget the classes that the footage lacks, so those count as lost.
        room = solution.coverage - max(solution.before.mean().item(), solution.expected)
        if room < 2 * noise and not self.stages.tuning.epochs:
            return False

        every = torch.arange(len(solution.targets))
        trial, kept = Trial(self.model, self.footage.view, self.refinement, self.stages), False
        try:
            rest = every[~torch.isin(every, held)]
            after = self._round("refining", evidence, solution, rest)[held]
            score = solution.coverage * after.mean()
            # It has had half its steps and fewer clips, so against the head a near miss will do.
            if score > max(solution.before[held].mean() + noise, solution.expected - noise):
                self._round("refining on all clips", evidence, solution, every)
                _note(result, solution.before[held], after)
                result.kept, kept = "refined", True
        finally:
            if not kept:
                trial.undo()
        return kept

    def _round(self, name: str, evidence: Evidence, solution: Solution, rows: Tensor) -> Tensor:
        """Refine on these known rows, solve a head on them, and give every known row's score."""
        model, view, known = self.model, self.footage.view, evidence.known
        indices, targets = evidence.indices[known], solution.targets
        variance = targets.var(0, correction=0).sum().clamp_min(1e-12)
        features = evidence.teacher_features[known[rows]]
        objective = Distillation(
            model, view, targets[rows], features, None if self.classify else variance.item()
        )
        model.view_prompts[view].head = None
        clips = Chosen(self.footage.augmented, indices[rows].tolist())
        self.stages.learn(f"{view}: {name}", objective, clips, REFINING)

        plain = Chosen(self.footage.clips, indices.tolist())
        _, outputs, descriptors = read(model, plain, view, self.stages.runtime, describe=True)
        assert descriptors is not None
        inputs = Standardised(descriptors[rows])
        if self.classify:  # The view fits these clips already, so its errors would teach nothing.
            ridge = Ridge(inputs.gram, BLEND * targets[rows], balancing_weights(targets[rows]))
        else:
            ridge = Ridge(inputs.gram, (targets - outputs)[rows])
        head = ViewHead(
            *inputs.linear(ridge.coefficients), torch.tensor(GAIN if self.classify else 1)
        )
        outputs = head(outputs, descriptors)
        model.view_prompts[view].head = head
        if self.classify:
            return closed_form.agreement(outputs, evidence.classes)
        return closed_form.explained(outputs, targets, variance)


def _note(result: Adaptation, before: Tensor, after: Tensor) -> None:
    if len(before):
        result.before, result.after = before.mean().item(), after.mean().item()
        result.checked = len(before)
