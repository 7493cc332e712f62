"""Predictions of a trained long-video model, for each of its tasks."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pov_prompts._utils.default_device import cpu_by_default
from pov_prompts._utils.errors import InputError
from pov_prompts.temporal.features.rows import Features
from pov_prompts.temporal.graph import Nodes, interpolate
from pov_prompts.temporal.models.model import TemporalModel
from pov_prompts.temporal.segments import Segment, runs, viterbi_decode, without
from pov_prompts.temporal.tasks.classification import WINDOW, Action, History, paired
from pov_prompts.temporal.tasks.moments import decode_moments
from pov_prompts.temporal.tasks.samples import Sample
from pov_prompts.temporal.tasks.scripts import representatives

CHANGE_PENALTY = 0.2  # What a change of label costs in decoding, in log-probability times seconds.
HISTORY_NODES = 512


@torch.no_grad()
def outputs(model: TemporalModel, task: str, samples: Sequence[Sample]) -> Tensor:
    """A task's output `[B, Q, outputs]`, on the CPU, for samples in that task's format."""
    return model.eval()(task, model.batch(samples))[0].float().cpu()


def segment(model: TemporalModel, features: Features) -> np.ndarray:
    """The action id, or 0 for background, of each row of features."""
    logits = outputs(model, "segmentation", [{"x": model.nodes(features)}])
    mask = torch.ones(logits.shape[:2], dtype=torch.bool)
    nodes = Nodes.regular(logits.log_softmax(2), mask, model.config.node_seconds)
    evidence = interpolate(nodes, torch.from_numpy(features.times).float()[None])[0]
    return viterbi_decode(evidence.numpy(), CHANGE_PENALTY / features.spacing)


def foresee(model: TemporalModel, x: Tensor, rng: np.random.Generator) -> tuple[np.ndarray, int]:
    """Sample N sequences of Z actions that may follow the nodes `x`, from the model's scripts.

    Returns them as `[N, Z]` action ids, with the last action recognised in `x` (0 if none).
    """
    config, scripts = model.config, cast(History, model.task("next")).scripts
    evidence = outputs(model, "next", [{"x": x[-HISTORY_NODES:]}])[0].log_softmax(1).numpy()
    found = without(runs(viterbi_decode(evidence, CHANGE_PENALTY / config.node_seconds)), 0)
    seen = np.zeros((len(found), evidence.shape[1]))
    for row, run in zip(seen, found, strict=True):
        row[1:] = np.exp(evidence[int(run.start) : int(run.end), 1:]).sum(0)
    belief = scripts.locate(seen / seen.sum(1, keepdims=True))
    return scripts.draw(belief, config.future, rng), found[-1].label if found else 0


@torch.no_grad()
def detect(model: TemporalModel, features: Features) -> list[Segment]:
    """Scored moments with action ids, best first."""
    output, levels = model.eval()("moments", model.batch([{"x": model.nodes(features)}]))
    return decode_moments(output[0], levels, features.end)


@cpu_by_default()
def predict(
    model: TemporalModel,
    features: Features,
    spans: Sequence[tuple[float, float]] = (),
    *,
    min_score: float = 0.3,
) -> dict[str, list[dict[str, Any]]]:
    """The answers of each of the model's tasks, as rows that are ready for JSON.

    `action` labels each of `spans`, `boundary` finds where an action starts in each, and `order`
    compares each with the next. Moments that score below `min_score` are left out.
    """
    model.check(features)
    config, x = model.config, model.nodes(features)
    asked = [Segment(start, end, None) for start, end in spans]
    for start, end in spans:
        if not 0 <= start < min(end, features.end):
            raise InputError(
                f"The span {start:g}:{end:g} is not in the video's {features.end:g} s."
            )
    answers: dict[str, list[dict[str, Any]]] = {}
    for name in config.tasks:
        task, rows = model.task(name), []
        if name == "segmentation":
            found = without(runs(segment(model, features), features.edges), 0)
            rows = [_span(s) | {"label": s.label} for s in config.named(found)]
        elif name == "moments":
            found = [moment for moment in detect(model, features) if moment.score >= min_score]
            rows = [moment._asdict() for moment in config.named(found)]
        elif name == "activity":
            rows = _best(outputs(model, name, [{"x": x}])[0], [config.activities])
        elif name == "next" and config.scripts:
            futures, _ = foresee(model, x, np.random.default_rng(0))
            (best,) = representatives(futures, 1)
            rows = [
                {"label": " ".join(config.actions[action - 1]), "score": float(share)}
                for action, share in zip(best, (futures == best).mean(0), strict=True)
            ]
        elif name == "next":
            rows = _best(outputs(model, name, [{"x": x[-WINDOW:]}])[0], config.label_sets)
        elif name == "narration" or len(asked) < (2 if name == "order" else 1):
            continue
        elif name == "action":
            best = _best(outputs(model, name, [Action.question(x, asked)])[0], config.label_sets)
            rows = [_span(span) | row for span, row in zip(asked, best, strict=True)]
        elif name == "boundary":
            for span in asked:
                window = task.between(x, span.start, span.end)
                node = window.start + int(outputs(model, name, [{"x": x[window]}]).argmax())
                rows.append(_span(span) | {"time": node * config.node_seconds})
        else:
            for one, other in pairwise(asked):
                chances = outputs(model, name, [paired(task, x, one, other)]).flatten().softmax(0)
                rows.append(_span(one) | {"before_next": chances[1].item()})
        answers[name] = rows
    return answers


def _span(segment: Segment) -> dict[str, Any]:
    return {"start": segment.start, "end": segment.end}


def _best(logits: Tensor, sets: list[list[str]]) -> list[dict[str, Any]]:
    """Each row's likeliest label, or verb and noun with the product of their probabilities."""
    rows = []
    for row in logits:
        best = [part.softmax(0).max(0) for part in row.split([len(names) for names in sets])]
        label = " ".join(names[top.indices] for names, top in zip(sets, best, strict=True))
        rows.append({"label": label, "score": float(np.prod([top.values for top in best]))})
    return rows
