"""Self-training, with no labels and no teachers. Axes: `N` clips, `K` classes."""

import torch
from torch import Tensor

from pov_prompts.adaptation.evidence import Evidence
from pov_prompts.adaptation.similarity import resemblance, z_scores
from pov_prompts.adaptation.targets import centred, effective_classes, evened, sharpened
from pov_prompts.method.corrections import ViewHead
from pov_prompts.training.ridge import Ridge


def _peak(logits: Tensor) -> Tensor:
    """The mean cosine between each clip's centred logits and the nearest one-hot vector."""
    return (centred(logits).amax(1) / centred(logits).norm(dim=1).clamp_min(1e-9)).mean()


def _is_varied(before: Tensor, after: Tensor) -> bool:
    """Whether the mean logits, which `after` lacks, were the camera's bias and not the footage's.

    Removing a bias makes the logits more peaked. Removing a frequent class's mean makes them less
    so. The more that one class leads the predictions `before`, the clearer the rise must be.
    """
    clips, count = after.shape
    variety = effective_classes(sharpened(after).softmax(1))
    if clips < count or variety < min(max(3, count**0.5), 0.8 * count):
        return False
    lead = before.argmax(1).bincount().max() / clips - 1 / count
    return bool(_peak(after) / _peak(before) >= 0.97 + 0.2 * lead.clamp_max(0.5))


def self_trained(evidence: Evidence, aligned: Tensor) -> ViewHead | None:
    """A head that removes the mean of the `aligned` logits, and adds a fit to pseudo-labels.

    None if the clips are too few, or may be mostly of a few classes.
    """
    gram, count, bias = evidence.inputs.gram, aligned.shape[1], aligned.mean(0)
    guessed = logits = centred(aligned - bias)
    if not _is_varied(evidence.raw.outputs, logits):
        return None
    similarities, weight = resemblance(evidence.similarities, gram, evened(sharpened(logits)))
    for _ in range(6):  # Each round takes its labels from the last one's held-out predictions.
        p = evened(sharpened(guessed))
        alike = 2 * weight * logits.std() * z_scores(p @ similarities)
        targets = 4 * logits.amax(1).mean() * p + alike - 0.3 * logits
        # Pseudo-labels favour the filmed classes, so they count for less if those are few.
        ridge = Ridge(gram, (effective_classes(p) / count) ** 2 * targets, None, 0.3)
        guessed = logits + ridge.held_out()
    matrix, offset = evidence.inputs.linear(ridge.coefficients)
    return ViewHead(matrix, offset - bias, torch.ones(()))
