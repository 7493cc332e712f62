"""The default way to adapt: propose views, and keep the best one that passes the check."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts.adaptation import matching, memory
from pov_prompts.adaptation.alignment import align
from pov_prompts.adaptation.check import SIGNIFICANT, TOLERANCE, Candidate, Check
from pov_prompts.adaptation.evidence import Evidence, Footage, gather, read_own
from pov_prompts.adaptation.fit import Hyperparameters, fit_classes, fit_outputs, with_head
from pov_prompts.adaptation.folds import z_score
from pov_prompts.adaptation.result import Adaptation
from pov_prompts.adaptation.targets import effective_classes
from pov_prompts.adaptation.unlabelled import self_trained
from pov_prompts.hosts.opaque.host import MAX_FLAT_OUTPUTS
from pov_prompts.method.familiarity import rejection_from
from pov_prompts.method.view import View
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.appearance import appearance_of
from pov_prompts.training.reading import Chosen
from pov_prompts.training.stages import Stages

CONFIRMED = 0.6
"""An unlabelled camera gets the warm start only if under this share of its labels stay the same."""


@dataclass
class Proposal:
    """A candidate, with the view that its head was fitted on and the fit's hyperparameters."""

    candidate: Candidate
    base: View
    chosen: Hyperparameters | None


@dataclass
class Adapting:
    """One call of `adapt`. `run` fills in `result`, and gives the new view, or None to keep it."""

    model: PromptedModel
    footage: Footage
    stages: Stages
    result: Adaptation

    def run(self) -> View | None:
        model, footage = self.model, self.footage
        first, *rest = footage.parts(self.stages.tuning.seed)
        evidence = gather(model, footage, first, self.stages.runtime)
        view, own = model.view_prompts[footage.view], Chosen(footage.clips, first.tolist())
        seen = appearance_of(
            model, footage.view, own, evidence.raw.descriptors, self.stages.runtime
        )
        view.appearance = view.appearance or seen  # An old one stays if adapting is refused.
        self.current = copy.deepcopy(view)
        self.current.appearance = seen or view.appearance
        self.result.read = model.host.head_sources
        # Sigmoid outputs are independent labels, so teachers' logits are matched as they are.
        is_one_of = bool(model.classes) and model.host.ending != "sigmoid"
        self.classify = is_one_of or bool(footage.labelled()) or not footage.teachers
        if not len(evidence.known):
            return self._unlabelled(*self._warmed(evidence))
        check = self._check(evidence)
        if evidence.taught.any():
            pairs = self._check(evidence.unlabelled()) if footage.labelled() else check
            self.result.wrongly_paired = not pairs.is_real and pairs.is_testable
        if self.result.wrongly_paired:
            if not footage.labelled():
                self.result.reason = "there is nothing else to learn from"
                return None
            self.footage = replace(footage, teachers={})
            check = self._check(evidence.untaught())
        best, aligned = self._closed_form(check)
        self.result.note(check, best.candidate if best else None, model.classes, complete=not rest)
        if self.stages.tuning.refine and check.evidence.taught.any() and check.is_real:
            best = self._with_prompts(check, aligned, best) or best
        return self._over_all_parts(best, rest) if best else None

    @torch.no_grad()
    def _outputs(self, evidence: Evidence, view: View) -> Tensor:
        return self.model.correct(evidence.raw, view).outputs

    @torch.no_grad()
    @cpu_by_default()
    def _check(self, evidence: Evidence) -> Check:
        outputs = memory.as_held_out(self.current, evidence, self._outputs(evidence, self.current))
        return Check(evidence, outputs, self.classify)

    @torch.no_grad()
    @cpu_by_default()
    def _aligned(self, evidence: Evidence, view: View) -> View:
        view = copy.deepcopy(view)
        view.head, view.alignment = None, align(self.model, evidence)
        return view

    @torch.no_grad()
    @cpu_by_default()
    def _propose(self, check: Check, base: View, chosen: Hyperparameters | None = None) -> Proposal:
        evidence = check.evidence
        outputs = check.everywhere if base is self.current else self._outputs(evidence, base)
        if not self.classify and outputs.shape[1] > MAX_FLAT_OUTPUTS:  # A head would be huge.
            known = outputs[evidence.known]
            return Proposal(Candidate(base, known, known), base, None)
        fit = fit_classes if self.classify else fit_outputs
        candidate, chosen = fit(check, base, outputs, chosen)
        if self.classify:
            memory.remember(candidate, evidence, self.current if base is self.current else None)
            candidate.view.rejection = rejection_from(candidate.held_out[check.checkable])
        return Proposal(candidate, base, chosen)

    def _closed_form(self, check: Check) -> tuple[Proposal | None, Proposal]:
        """The best proposal that passes the check, if any, and the one with a new alignment."""
        bases, count = [self._aligned(check.evidence, self.current)], check.targets.shape[1]
        if self.classify and effective_classes(check.targets) < min(4, count / 2):
            bases = [self.current]  # The statistics of a few classes would misalign the others.
        elif self.current.corrects or bases[0].corrects:
            bases.append(self.current)
        proposals = [self._propose(check, base) for base in bases]
        with cpu_by_default():
            objections = [check.objection(proposal.candidate) for proposal in proposals]
        passed = [p for p, objection in zip(proposals, objections, strict=True) if not objection]
        if not passed:
            self.result.reason = objections[0]
            return None, proposals[0]
        self.result.kept = "head" if passed[0].candidate.view.head else "alignment"
        # A fresh alignment also serves the classes with no footage, so it wins a near tie.
        scores = [
            check.balanced(p.candidate.held_out, p.candidate.unfilmed).mean()
            + TOLERANCE * (p is proposals[0])
            for p in passed
        ]
        return passed[scores.index(max(scores))], proposals[0]

    def _with_prompts(
        self, check: Check, aligned: Proposal, best: Proposal | None
    ) -> Proposal | None:
        """Train the view's prompts on most of the moments, and check them on the rest.

        They are kept if retrieval or accuracy gains, and neither clearly loses. They tend to cost
        unfilmed classes, so if there are many, accuracy must clearly gain on the held-out classes.
        """
        evidence, is_held = check.evidence, matching.held_out(check)
        taught, now = evidence.taught[evidence.known], check.scores(check.current)
        fair, rows = (evidence.known[taught & part] for part in (is_held, ~is_held))
        if min(len(fair), len(rows)) < 4 or now.min() >= 1:
            return None
        trained = matching.train_prompts(self.model, self.footage, evidence, rows, self.stages)
        if trained is None:
            return None
        view, again = trained[0], copy.copy(check)
        again.evidence = trained[1]
        # The prompts were trained on these clips, so choosing hyperparameters on them would leak.
        proposal = self._propose(again, self._aligned(again.evidence, view), aligned.chosen)
        before, after = (matching.retrieval(one.evidence, fair) for one in (check, again))
        own, rival = (
            check.balanced(one.candidate.held_out, one.candidate.unfilmed) if one else now
            for one in (proposal, best)
        )
        gains = (
            z_score(before.log() - after.log(), check.stretches[taught & is_held]),
            z_score((own - rival)[is_held], check.stretches[is_held]),
        )
        is_kept = max(gains) > 0.5 and min(gains) > -1.5 and bool((own - now)[is_held].sum() >= 0)
        if matching.lacks_classes(check):
            is_kept &= gains[1] > SIGNIFICANT
        if self.classify:  # Set the threshold only on clips that the prompts were not trained on.
            unseen = proposal.candidate.held_out[is_held & check.checkable]
            proposal.candidate.view.rejection = rejection_from(unseen)
        self.result.note_retrieval(before, after, is_kept)
        return proposal if is_kept else None

    def _over_all_parts(self, first: Proposal, parts: list[Tensor]) -> View:
        """Average the head of the first part of the footage with those of the others."""
        view, model, count = first.candidate.view, self.model, 1
        for part in parts if view.head else ():
            model.view_prompts[self.footage.view] = view  # It is read with its new prompts.
            evidence = gather(model, self.footage, part, self.stages.runtime)
            if len(evidence.known) > 1:
                other = self._propose(self._check(evidence), first.base, first.chosen).candidate
                count += 1
                for name in ("weight", "bias", "gain"):
                    getattr(view.head, name).lerp_(getattr(other.view.head, name), 1 / count)
        return view

    def _warmed(self, evidence: Evidence) -> tuple[Evidence, View]:
        """Use the warm start if it changes many predictions, as it does for a very new angle."""
        model, tuning, view = self.model, self.stages.tuning, copy.deepcopy(self.current)
        if tuning.refine and not view.corrects and view.bottleneck is None:
            view.bottleneck = matching.warm_start(model, tuning)
            if view.bottleneck is not None:
                model.view_prompts[self.footage.view] = view
                raw = read_own(model, self.footage, evidence.indices, self.stages.runtime)
                same = raw.outputs.argmax(1) == evidence.raw.outputs.argmax(1)
                if same.float().mean() < CONFIRMED:
                    return replace(evidence, raw=raw), view
        return evidence, self.current

    @torch.no_grad()
    @cpu_by_default()
    def _unlabelled(self, evidence: Evidence, start: View) -> View | None:
        if self.current.corrects:
            self.result.reason = (
                "it was adapted before, and unlabelled clips cannot show that a change is better"
            )
            return None
        view = self._aligned(evidence, start)
        head = self_trained(evidence, self._outputs(evidence, view))
        if head is None:
            self.result.reason = (
                "the clips may be mostly of a few classes, which cannot be told from the camera's "
                "bias. Film more actions, or add labels or teachers"
            )
            return None
        self.result.kept = "head"
        return with_head(view, head)
