"""Recognising a head's own training clips, so that adapting again does not overrate it."""

import torch
from torch import Tensor

from pov_prompts.adaptation.check import Candidate
from pov_prompts.adaptation.evidence import Evidence
from pov_prompts.method.view import View


def _sketches(evidence: Evidence) -> Tensor:
    descriptors = evidence.raw.descriptors
    assert descriptors is not None
    generator = torch.Generator().manual_seed(0)
    return descriptors @ torch.randn(descriptors.shape[1], 12, generator=generator)


def as_held_out(view: View, evidence: Evidence, outputs: Tensor) -> Tensor:
    """The view's logits, changed so that its training clips get their cross-validated class."""
    if view.head is None or len(view.head.seen) < 2:
        return outputs
    seen, guesses = view.head.seen.cpu(), view.head.guesses.cpu().long()
    distances, nearest = torch.cdist(_sketches(evidence).double(), seen.double()).min(1)
    rows = (distances < 0.2 * seen.var(0).sum().sqrt()).nonzero()[:, 0]
    best, guess, swapped = outputs[rows].argmax(1), guesses[nearest[rows]], outputs.clone()
    swapped[rows, best], swapped[rows, guess] = outputs[rows, guess], outputs[rows, best]
    return swapped


def remember(candidate: Candidate, evidence: Evidence, earlier: View | None) -> None:
    """Store random projections of these clips in the head, beside those of any `earlier` head."""
    head = candidate.view.head
    assert head is not None
    seen = _sketches(evidence)[evidence.known]
    guesses = candidate.held_out.argmax(1).float()
    if earlier is not None and earlier.head is not None and len(earlier.head.seen) > 1:
        seen = torch.cat([seen, earlier.head.seen.cpu()])
        guesses = torch.cat([guesses, earlier.head.guesses.cpu()])
    head.seen, head.guesses = seen.to(head.bias), guesses.to(head.bias)
