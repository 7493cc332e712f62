"""The method's losses. Axes: `B` clips, `K` classes, `R` other views."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.method.prompts import View

CROSS_VIEW = ("sampled", "all", "partial")
PARTIAL_SHARE = 1 / 4


def logits_of(output: Any) -> Tensor:
    """The logits in float32, whether a host gives a tensor or an output object."""
    return (output if isinstance(output, Tensor) else output.logits).float()


def entropy(logits: Tensor) -> Tensor:
    """Each prediction's entropy in nats: `[B, K] -> [B]`."""
    log_p = logits.float().log_softmax(-1)
    return -(log_p.exp() * log_p).sum(-1)


def cross_view_loss(logits: Tensor, other_logits: Tensor) -> Tensor:
    """KL(own ‖ other), averaged over clips and summed over the other views.

    Args:
        logits: `[B, K]`, each clip with its own view's prompts.
        other_logits: `[B, K]` or `[R, B, K]`, the same clips with other views' prompts.
    """
    own, other = logits.float().log_softmax(-1), other_logits.float().log_softmax(-1)
    return (own.exp() * (own - other)).sum(-1).mean(-1).sum()


def information_maximization_loss(
    logits: Tensor, *, diversity: float = 1.0, prior: Tensor | None = None
) -> Tensor:
    """The mean entropy of each prediction, minus `diversity` times that of the mean prediction.

    With `prior: [K]`, the expected share of each class, the second term is instead the mean
    prediction's KL divergence from it, so that classes need not be even.
    """
    log_mean = logits.float().log_softmax(-1).logsumexp(0).log_softmax(0)
    log_prior: Tensor | float = 0.0
    if prior is not None:
        prior = torch.as_tensor(prior).to(log_mean)
        log_prior = (prior / prior.sum()).clamp_min(1e-8).log()
    return entropy(logits).mean() + diversity * (log_mean.exp() * (log_mean - log_prior)).sum()


def view_tuning_loss(
    model: nn.Module,
    clips: Tensor,
    labels: Tensor,
    view: View,
    *,
    weight: float = 1e-3,
    cross_view: str = "sampled",
    boxes: Tensor | None = None,
) -> Tensor:
    """Cross-entropy with each clip's own prompts, plus `weight` times the cross-view loss.

    Args:
        model: A wrapped model, bare or inside DDP, `torch.compile` or peft. It is called once.
        cross_view: `"all"` takes a pass for every view. `"sampled"` takes two: it draws one other
            view for each clip, and scales its term so that the mean is the same. `"partial"`
            takes 1.25: it does so for a random quarter of the clips, again with the same mean.
    """
    if cross_view not in CROSS_VIEW:
        raise InputError(f"Unknown cross_view {cross_view!r}. Choose from {listed(CROSS_VIEW)}.")
    if view is None or (isinstance(view, list | tuple) and None in view):
        raise InputError("view_tuning_loss needs the view of every clip, but got None.")
    prompts: Any = next(m.view_prompts for m in model.modules() if hasattr(m, "view_prompts"))
    batch, others = clips.shape[0], len(prompts.views) - 1
    own = prompts.ids(view, batch).expand(batch)
    if weight == 0 or others == 0:
        shifts = own.new_zeros(0, batch)
    elif cross_view == "all":
        shifts = torch.arange(1, others + 1, device=own.device)[:, None]
    else:
        shifts = torch.randint(1, others + 1, (1, batch), device=own.device)
    ids = torch.cat([own[None], (own + shifts) % (others + 1)])
    if cross_view == "partial" and len(shifts):
        chosen = torch.randperm(batch, device=own.device)[: math.ceil(PARTIAL_SHARE * batch)]
        boxes = None if boxes is None else torch.cat([boxes, boxes[chosen.to(boxes.device)]])
        view = torch.cat([own, ids[1, chosen]])
        logits = logits_of(model(torch.cat([clips, clips[chosen]]), view=view, boxes=boxes))
        logits, divergence = logits[:batch], cross_view_loss(logits[chosen], logits[batch:])
    else:
        logits = logits_of(model(clips, view=ids, boxes=boxes)).unflatten(0, ids.shape)
        logits, divergence = logits[0], cross_view_loss(logits[0], logits[1:])
    scale = 1 if cross_view == "all" else others
    return F.cross_entropy(logits, labels) + weight * scale * divergence
