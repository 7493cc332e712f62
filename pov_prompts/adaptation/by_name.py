"""Running a published method, and noticing when it collapses."""

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.adaptation import published
from pov_prompts.adaptation.evidence import Footage
from pov_prompts.adaptation.methods import PUBLISHED
from pov_prompts.adaptation.result import Adaptation
from pov_prompts.adaptation.trial import Refinement
from pov_prompts.method.bottlenecks import Bottleneck
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.stages import Stages

COLLAPSED = 0.95


def collapse(before: Tensor, after: Tensor) -> str | None:
    """Say so if logits `[N, K]` have ended nearly all in one class, and did not start so."""
    first, last = (
        logits.argmax(1).bincount().max().item() / len(logits) for logits in (before, after)
    )
    return (
        f"predictions collapsed, with {last:.0%} in one class"
        if last > COLLAPSED >= first
        else None
    )


def adapt_published(
    model: PromptedModel,
    footage: Footage,
    name: str,
    refinement: Refinement,
    stages: Stages,
    result: Adaptation,
    guarded: bool,
) -> None:
    """Run a published method as it is. If `guarded`, undo one that collapses with no labels."""
    method, runtime = PUBLISHED[name], stages.runtime
    indices = sorted(footage.labels) if method.needs_labels else list(range(len(footage.clips)))
    guarded = guarded and not method.needs_labels
    sample = Chosen(footage.clips, footage.parts(stages.tuning.seed)[0].tolist())
    before = read(model, sample, footage.view, runtime).outputs if guarded else None
    if refinement.rank and model.view_prompts[footage.view].bottleneck is None:
        with runtime.seeded(stages.tuning.seed):
            model.view_prompts[footage.view].bottleneck = Bottleneck(
                model.host.widths, refinement.rank
            )
    epochs = method.budget.epochs(stages.tuning, len(indices))
    objective = getattr(published, method.objective)(
        model, footage, indices, runtime, epochs, refinement.diversity
    )
    if not any(parameter.requires_grad for parameter in objective.parameters()):
        raise InputError(f"This model has none of the parameters that {name!r} trains.")
    saved = {p: p.detach().clone() for p in model.parameters() if guarded and p.requires_grad}
    stages.learn(
        f"{footage.view}: {name}", objective, Chosen(footage.augmented, indices), method.budget
    )
    if before is not None:
        result.reason = collapse(before, read(model, sample, footage.view, runtime).outputs)
    if result.reason:
        with torch.no_grad():
            for parameter, values in saved.items():
                parameter.copy_(values)
    else:
        result.kept = name
