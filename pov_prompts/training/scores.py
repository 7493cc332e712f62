"""The scores of a manifest's rows as JSON: for each view, for all clips, and with views fused."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pov_prompts.data.manifest import Row
from pov_prompts.data.splits import column_values
from pov_prompts.training.evaluation import Evaluation, score_outputs
from pov_prompts.training.intervals import paired_gain
from pov_prompts.training.items import group_numbers

FUSION_RULE = "mean probability"


class Predictions(NamedTuple):
    """`probabilities: [N, K]`, and the name of each column."""

    probabilities: Tensor
    classes: Sequence[str]


def indices_by(keys: Sequence[Hashable]) -> dict[Any, list[int]]:
    """Where each key occurs, in the order in which keys first appear."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


def _event_keys(rows: Sequence[Row]) -> list[Hashable]:
    """A key for each row's event. A row with no event counts as an event by itself."""
    return [(row.moment or index, row.label) for index, row in enumerate(rows)]


def _grouping(rows: Sequence[Row], column: str | None) -> tuple[str, Sequence[Hashable]]:
    """The unit that confidence intervals treat as independent, and each row's group.

    By default it is the recording, or else the event.
    """
    if column:
        return column, column_values(rows, column)
    events = _event_keys(rows)
    if len({row.recording for row in rows}) > 1:
        return "recording", [row.recording or key for row, key in zip(rows, events, strict=True)]
    return "event" if any(row.event for row in rows) else "clip", events


def _scored(predictions: Predictions, truths: Sequence[Any], groups: Tensor) -> Evaluation:
    """Score predictions, summing columns that share a name. An unknown true class is a miss."""
    probabilities, names = predictions
    ids = {name: index for index, name in enumerate(dict.fromkeys([*names, *truths]))}
    merged = probabilities.new_zeros(len(truths), len(set(names)))
    merged.index_add_(1, torch.tensor([ids[name] for name in names]), probabilities)
    return score_outputs(merged, torch.tensor([ids[truth] for truth in truths]), list(ids), groups)


def _as_json(result: Evaluation) -> dict[str, Any]:
    shares = {name: getattr(result, name) for name in ("top1", "top5", "mean_class")}
    return shares | {"interval": list(result.interval), "per_class": result.per_class}


def score(
    rows: Sequence[Row],
    predictions: Predictions,
    class_parts: Sequence[Sequence[str]] | None = None,
    *,
    baselines: Mapping[str, Predictions] | None = None,
    group_by: str | None = None,
) -> dict[str, Any]:
    """Score labelled rows. Verbs and nouns take the summed probability of their actions.

    Args:
        baselines: Other predictions for the same rows, by name. Each is scored too, with the
            `gain` of `predictions` over it.
        group_by: The column whose groups the confidence intervals treat as independent.
    """

    def entry(units: list[list[int]]) -> dict[str, Any]:
        """Score one prediction for each list of rows: the mean of their probabilities."""
        firsts = [rows[unit[0]] for unit in units]
        grouped_by, keys = _grouping(firsts, group_by)
        groups = group_numbers(keys, len(keys))

        def scored(given: Predictions, column: str = "label") -> Evaluation:
            means = torch.stack([given.probabilities[unit].mean(0) for unit in units])
            truths = [getattr(row, column) for row in firsts]
            return _scored(Predictions(means, given.classes), truths, groups)

        ours = scored(predictions)
        result = {"grouped_by": grouped_by, "groups": len(set(keys)), "action": _as_json(ours)}
        if class_parts and all(row.verb and row.noun for row in firsts):
            for part, names in zip(("verb", "noun"), zip(*class_parts, strict=True), strict=True):
                result[part] = _as_json(scored(Predictions(predictions.probabilities, names), part))
        for name, baseline in (baselines or {}).items():
            theirs = scored(baseline)
            test = paired_gain(theirs.hits, ours.hits, groups)
            gain = {"top1": test.gain, "interval": list(test.interval), "p_value": test.p_value}
            result[name] = _as_json(theirs) | {"gain": gain}
        return result

    def per_clip(members: Sequence[int]) -> dict[str, Any]:
        return {"clips": len(members), **entry([[index] for index in members])}

    by_view = indices_by([row.view for row in rows])
    events = list(indices_by(_event_keys(rows)).values())
    scores = {
        "views": {view: per_clip(members) for view, members in by_view.items()},
        "all": per_clip(range(len(rows))),
    }
    if len(events) < len(rows):
        scores["fused"] = {"rule": FUSION_RULE, "events": len(events), **entry(events)}
    return scores
