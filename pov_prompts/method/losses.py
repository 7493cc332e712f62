"""The method's losses. Wherever they take logits, a model's output object will do.

Axes: `B` clips, `K` classes, `R` other views.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.tensors import batch_size
from pov_prompts.method.choices import Passes, ViewChoice
from pov_prompts.method.outputs import main_tensor
from pov_prompts.method.prompts import ViewPrompts

CROSS_VIEW = ("sampled", "all", "partial")
PARTIAL_SHARE = 1 / 4


def logits_of(output: Any) -> Tensor:
    """The logits in float32, whether a host gives a tensor or an output object."""
    return main_tensor(output).float()


def entropy(logits: Any) -> Tensor:
    """Each prediction's entropy in nats: `[B, K] -> [B]`."""
    log_p = logits_of(logits).log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def cross_view_loss(logits: Any, other_logits: Any) -> Tensor:
    """KL(own ‖ other), averaged over clips and summed over the other views.

    Args:
        logits: `[B, K]`, each clip with its own view's prompts.
        other_logits: `[B, K]` or `[R, B, K]`, the same clips with other views' prompts.
    """
    own, other = logits_of(logits).log_softmax(-1), logits_of(other_logits).log_softmax(-1)
    return (own.exp() * (own - other)).sum(-1).mean(-1).sum()


def information_maximization_loss(
    logits: Any, *, diversity: float = 1.0, prior: Tensor | None = None
) -> Tensor:
    """The mean entropy of each prediction, minus `diversity` times that of the mean prediction.

    With `prior: [K]`, the expected share of each class, the second term is instead the mean
    prediction's KL divergence from it, so that classes need not be even.
    """
    log_mean = logits_of(logits).log_softmax(-1).logsumexp(0).log_softmax(0)
    log_prior: Tensor | float = 0.0
    if prior is not None:
        prior = torch.as_tensor(prior).to(log_mean)
        log_prior = (prior / prior.sum()).clamp_min(1e-8).log()
    return entropy(logits).mean() + diversity * (log_mean.exp() * (log_mean - log_prior)).sum()


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy that refuses regression targets, which `F.cross_entropy` silently accepts."""
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise InputError(
            f"view_tuning_loss needs logits of two classes or more, but the model gives "
            f"{tuple(logits.shape)}. For regression or embeddings, use your own loss."
        )
    if labels.is_floating_point() and not (
        labels.shape == logits.shape
        and bool((labels >= 0).all() & ((labels.sum(1) - 1).abs() < 0.02).all())
    ):
        raise InputError(
            "view_tuning_loss takes integer classes, or probabilities [B, K] that sum to 1. For "
            "regression or several labels a clip, use your own loss on model(clips, view)."
        )
    return F.cross_entropy(logits, labels if labels.is_floating_point() else labels.long())


def _passes(prompts: ViewPrompts, own: Tensor, cross_view: str | None) -> tuple[Passes, float]:
    """Choose the views to run each clip under, its own first.

    Also gives the factor that makes a sampled cross-view loss an unbiased estimate of the full one.
    """
    tied = [prompts.index(name) for name in prompts.sources if not prompts.get(name).corrects]
    batch, others, device = own.shape[0], len(tied) - 1, own.device
    if cross_view is None or others < 1 or not prompts.num_tokens:
        return Passes(own[:, None]), 0.0
    if cross_view == "all":
        shifts, scale = torch.arange(1, others + 1, device=device), 1.0
    else:
        shifts, scale = torch.randint(1, others + 1, (batch, 1), device=device), float(others)
    ring = torch.tensor(tied, device=device)
    found = own[:, None] == ring
    places = found.long().argmax(1, keepdim=True)
    ids = torch.cat([own[:, None], ring[(places + shifts) % len(tied)]], 1)
    if cross_view != "partial" and len(tied) == len(prompts.views):
        return Passes(ids), scale
    compared = found.any(1)
    if cross_view == "partial":
        count = math.ceil(PARTIAL_SHARE * batch)
        compared[torch.randperm(batch, device=device)[count:]] = False
        scale *= batch / count
    return Passes(ids, compared[:, None] | (torch.arange(ids.shape[1], device=device) == 0)), scale


def view_tuning_loss(
    model: nn.Module,
    clips: Any,
    labels: Tensor,
    view: ViewChoice,
    *,
    weight: float = 1e-3,
    cross_view: str = "sampled",
    boxes: Tensor | None = None,
) -> Tensor:
    """Cross-entropy of each clip's output for its view, plus `weight` times the cross-view loss.

    The cross-view loss makes the source views agree on each clip, so that their joint prompt works
    on an unseen camera. An added view takes no part in it, and nor does one with an alignment or a
    head.

    Args:
        model: A wrapped model, bare or inside DDP, `nn.DataParallel`, `torch.compile` or peft. It
            is called once.
        labels: `[B]` classes, or `[B, K]` probabilities.
        cross_view: `"all"` takes a forward pass for every view. `"sampled"` takes two: it draws one
            other view for each clip. `"partial"` takes 1.25: it draws one for a random quarter of
            the clips. All three have the same expected value.
    """
    if cross_view not in CROSS_VIEW:
        raise InputError(f"Unknown cross_view {cross_view!r}. Choose from {listed(CROSS_VIEW)}.")
    if view is None or (isinstance(view, list | tuple) and None in view):
        raise InputError("view_tuning_loss needs the view of every clip, but got None.")
    wrapped: Any = next((m for m in model.modules() if hasattr(m, "gives_embeddings")), None)
    if wrapped is None:
        raise InputError("view_tuning_loss needs a model from wrap_with_view_prompts.")
    if wrapped.gives_embeddings and set(model.parameters()) <= set(wrapped.parameters()):
        raise InputError("This model gives embeddings, not logits. Wrap it with classes=.")
    batch = batch_size(clips)
    own = wrapped.view_prompts.ids(view, batch).expand(batch)
    passes, scale = _passes(wrapped.view_prompts, own, cross_view if weight else None)
    logits = logits_of(model(clips, view=passes if scale else own, boxes=boxes))
    # A skipped pass is filled with the clip's own logits, whose KL term is zero.
    if passes.taken is not None:
        logits = logits[passes.taken.flatten().cumsum(0) - 1]
    logits = logits.unflatten(0, passes.ids.shape).transpose(0, 1)
    loss = _cross_entropy(logits[0], labels.to(logits.device))
    return loss + weight * scale * cross_view_loss(logits[0], logits[1:])
