"""Adapting with no labels and no teachers, where there is nothing to check a change against."""

from dataclasses import replace

from torch import Tensor

from pov_prompts.adaptation import closed_form, published, targets
from pov_prompts.adaptation.by_name import collapse
from pov_prompts.adaptation.evidence import Footage
from pov_prompts.adaptation.result import Adaptation
from pov_prompts.adaptation.trial import Refinement, Trial
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.reading import Chosen, read
from pov_prompts.training.ridge import Standardised, best_scale
from pov_prompts.training.stages import Stages
from pov_prompts.training.tuning import Budget

SELF_TRAINING = Budget(1e-3, clips=1_400, most=20, token_dropout=0.5)

TRUSTED = 0.6
"""A camera is left alone if this share of its predictions is likely to be right."""


def trust(logits: Tensor, second_opinion: Tensor | None) -> float:
    """The share of predictions that a second opinion confirms, or else their mean confidence."""
    if second_opinion is None:
        return logits.softmax(1).amax(1).mean().item()
    return closed_form.agreement(logits, second_opinion.argmax(1)).mean().item()


def adapt_unlabelled(
    model: PromptedModel,
    footage: Footage,
    refinement: Refinement,
    stages: Stages,
    result: Adaptation,
) -> None:
    """Spread the predictions of a camera with a large domain gap over the classes."""
    view, runtime, prompts = footage.view, stages.runtime, model.view_prompts
    indices = footage.parts(stages.tuning.seed)[0].tolist()
    clips = Chosen(footage.clips, indices)
    start = now = read(model, clips, view, runtime, describe=True)
    if len(indices) < start.outputs.shape[1]:
        result.reason = "fewer unlabelled clips than classes cannot be spread over them"
        return
    refines = refinement.suits(model, stages)
    trial, kept = (
        Trial(
            model,
            view,
            refinement if refines or prompts.starter else replace(refinement, rank=0),
            stages,
        ),
        False,
    )
    try:
        warm = read(model, clips, view, runtime).outputs if trial.is_warm else None
        if trust(start.outputs, warm) >= TRUSTED and not stages.tuning.learning_rate:
            result.reason = (
                "the model already copes with this camera, where unlabelled clips can do harm"
            )
            return
        if refines:
            epochs = SELF_TRAINING.epochs(stages.tuning, len(indices))
            objective = published.InfoMax(
                model, footage, indices, runtime, epochs, refinement.diversity
            )
            stages.learn(
                f"{view}: refining", objective, Chosen(footage.augmented, indices), SELF_TRAINING
            )
            now = read(model, clips, view, runtime, describe=True)
        result.reason = collapse(start.outputs, now.outputs)
        kept = refines and not result.reason
    finally:
        if not kept:
            trial.undo()
    if result.reason:
        return
    assert now.descriptors is not None
    inputs = Standardised(now.descriptors)
    logits = targets.spread(targets.sharpened(now.outputs), inputs.similarities())
    shares = targets.evened(logits, min(refinement.diversity, 1.0))
    gain, step = best_scale(now.outputs, shares), closed_form.STEPS[0]
    head = closed_form.correction(inputs, now.outputs, shares, gain, step)
    prompts[view].head = closed_form.stacked(prompts[view].head, head)
    result.kept = "refined" if refines else "head"
