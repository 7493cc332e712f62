"""Choosing the clips that are most worth labelling."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts.adaptation.evidence import emphasis_of
from pov_prompts.model.prompted import PromptedModel
from pov_prompts.training.feed import Items
from pov_prompts.training.items import inputs_of
from pov_prompts.training.reading import Chosen, read, runtime_for
from pov_prompts.training.ridge import MOST_ROWS, Standardised, random_parts
from pov_prompts.training.runtime import Runtime
from pov_prompts.training.stages import modes_kept


def facility_location(similarities: Tensor, count: int, taken: Tensor) -> list[int]:
    """Greedily add the row that most raises every row's similarity to its nearest chosen one."""
    nearest = (similarities * taken[:, None]).amax(0).clamp_min(0)
    taken, chosen = taken.clone(), []
    gains = (similarities - nearest).clamp_min(0).sum(1)
    for _ in range(count):
        chosen.append(best := int(gains.masked_fill(taken, -1).argmax()))
        taken[best], nearer = True, similarities[best] > nearest
        columns, now = similarities[:, nearer], similarities[best, nearer]
        gains -= (columns - nearest[nearer]).clamp_min(0).sum(1) - (columns - now).clamp_min(0).sum(
            1
        )
        nearest[nearer] = now
    return chosen


def _indices(labelled: Any, count: int) -> set[int]:
    given = labelled.tolist() if hasattr(labelled, "tolist") else list(labelled)
    given = [value.item() if hasattr(value, "item") else value for value in given]
    if given and all(isinstance(value, bool) for value in given):
        if len(given) != count:
            raise InputError(f"labelled is a mask of {len(given):,} values, for {count:,} clips.")
        return {index for index, flag in enumerate(given) if flag}
    if wrong := [value for value in given if type(value) is not int or not 0 <= value < count]:
        raise InputError(f"labelled holds {wrong[0]!r}, but the clips are 0 to {count - 1}.")
    if len(given) == count > 2 and set(given) <= {0, 1}:
        raise InputError("labelled holds only 0 and 1. If it is a mask, convert it to booleans.")
    return set(given)


def suggest_labels(
    model: PromptedModel,
    clips: Items,
    count: int,
    *,
    view: str | None = None,
    labelled: Collection[int] | Tensor = (),
    runtime: Runtime | None = None,
) -> list[int]:
    """The indices of the `count` most representative clips to label, the most useful first.

    Args:
        clips: A tensor `[N, ...]` of the model's inputs, or a map-style `Dataset` of single inputs.
        view: The camera, if the model has it already.
        labelled: The indices of clips that have a label already, or a boolean mask of them. They
            and clips like them are passed over.
    """
    clips = inputs_of(model, clips)
    size, done = len(clips), _indices(labelled, len(clips))
    waiting = [index for index in range(size) if index not in done]
    if not 1 <= count <= len(waiting):
        raise InputError(f"Cannot suggest {count} of the {len(waiting):,} clips without a label.")
    done_sample = sorted(done)[:: -(-4 * len(done) // MOST_ROWS) or 1]
    parts = random_parts(len(waiting), 0)
    # Each part that is read gives at most a quarter of its clips, unless all are needed.
    needed = parts[: -(-4 * count // len(parts[-1]))]
    chosen: list[int] = []
    with modes_kept(model):
        for number, part in enumerate(needed):
            indices = sorted([waiting[row] for row in part.tolist()] + done_sample)
            reading = read(
                model, Chosen(clips, indices), view, runtime or runtime_for(model), describe=True
            )
            assert reading.descriptors is not None
            taken = torch.tensor([index in done for index in indices], device="cpu")
            emphasis = emphasis_of(model, clips, reading.descriptors.shape[1])
            similarities = Standardised(reading.descriptors, emphasis).similarities()
            share = len(range(number, count, len(needed)))
            rows = facility_location(similarities, share, taken)
            chosen += [indices[row] for row in rows]
    return chosen
