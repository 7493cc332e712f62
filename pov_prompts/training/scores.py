"""Accuracy per view, per clip and fused."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pov_prompts.data.manifest import Row

FUSION_RULE = "mean probability"
_Z = 1.96


def wilson_interval(share: float, count: int) -> list[float]:
    """The 95% confidence interval of a share of `count` independent trials."""
    centre = (share + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = (
        _Z * math.sqrt(share * (1 - share) / count + (_Z / (2 * count)) ** 2) / (1 + _Z**2 / count)
    )
    return [max(0.0, centre - half), min(1.0, centre + half)]


def indices_by(keys: Sequence[Hashable]) -> dict[Any, list[int]]:
    """Where each key occurs, in the order in which keys first appear."""
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return groups


def _events(rows: Sequence[Row]) -> list[list[int]]:
    """The rows of each event. A row with no event is one of its own."""
    return list(indices_by([(row.moment or i, row.label) for i, row in enumerate(rows)]).values())


def _accuracy(
    probabilities: Tensor, names: Sequence[str], truths: Sequence[str | None], trials: int
) -> dict[str, Any]:
    """Columns of one name are added up. A truth that no column names is always missed."""
    ids = {name: index for index, name in enumerate(dict.fromkeys(names))}
    merged = probabilities.new_zeros(len(truths), len(ids))
    merged.index_add_(1, torch.tensor([ids[name] for name in names]), probabilities)
    wanted = torch.tensor([ids.get(truth or "", -1) for truth in truths])
    hits = (merged.topk(min(5, len(ids))).indices == wanted[:, None]).double()
    per_class = [hits[members, 0].mean().item() for members in indices_by(truths).values()]
    top1 = hits[:, 0].mean().item()
    return {
        "top1": top1,
        "top5": hits.sum(1).mean().item(),
        "mean_class": sum(per_class) / len(per_class),
        "interval": wilson_interval(top1, trials),
    }


def score(
    rows: Sequence[Row],
    probabilities: Tensor,
    unprompted: Tensor,
    classes: Sequence[str],
    class_parts: Sequence[Sequence[str]] | None = None,
) -> dict[str, Any]:
    """Score labelled rows. Verbs and nouns take the summed probability of their actions."""

    def entry(groups: list[list[int]]) -> dict[str, Any]:
        """Score one prediction for each group of rows: the mean of their probabilities."""
        firsts = [rows[group[0]] for group in groups]
        ours, bare = (
            torch.stack([p[g].mean(0) for g in groups]) for p in (probabilities, unprompted)
        )
        # Several cameras' clips of one event succeed or fail together, so they count once.
        labels, trials = [row.label for row in firsts], len(_events(firsts))
        result = {"action": _accuracy(ours, classes, labels, trials)}
        if class_parts and all(row.verb and row.noun for row in firsts):
            for part, names in zip(("verb", "noun"), zip(*class_parts, strict=True), strict=True):
                result[part] = _accuracy(ours, names, [getattr(r, part) for r in firsts], trials)
        return result | {"unprompted": _accuracy(bare, classes, labels, trials)}

    def per_clip(members: Sequence[int]) -> dict[str, Any]:
        return {"clips": len(members), **entry([[index] for index in members])}

    by_view, events = indices_by([row.view for row in rows]), _events(rows)
    scores = {
        "views": {view: per_clip(members) for view, members in by_view.items()},
        "all": per_clip(range(len(rows))),
    }
    if len(events) < len(rows):
        scores["fused"] = {"rule": FUSION_RULE, "events": len(events), **entry(events)}
    return scores
