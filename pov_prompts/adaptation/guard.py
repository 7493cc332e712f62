"""Telling, without labels, that adapting has done harm."""

from torch import Tensor

COLLAPSED = 0.95
SURE = 0.7
MOST_OVERTURNED = 0.25


def is_sure(probabilities: Tensor) -> Tensor:
    return probabilities.amax(1) > SURE


def familiarity(probabilities: Tensor, second_opinion: Tensor | None = None) -> float:
    """0 for a camera on which up to half of the predictions are sure, rising to 1 at 70%.

    On a strange camera many sure predictions are wrong, so those that `second_opinion` contradicts
    do not count.
    """
    sure = is_sure(probabilities)
    if second_opinion is not None:
        sure &= probabilities.argmax(1) == second_opinion.argmax(1)
    return (5 * (sure.float().mean() - 0.5)).clamp(0, 1).item()


def _largest_share(probabilities: Tensor) -> float:
    return probabilities.argmax(1).bincount().max().item() / len(probabilities)


def _agreement(first: Tensor, second: Tensor) -> float:
    return (first.argmax(1) == second.argmax(1)).float().mean().item()


def reason_to_undo(
    before: Tensor, after: Tensor, familiar: float, taught: Tensor | None = None
) -> str | None:
    """Compare `[N, K]` probabilities for the target's clips, with its teachers' if it had any."""
    if taught is not None:
        worse = _agreement(after, taught) < _agreement(before, taught)
        return "it agrees less with the other cameras than before" if worse else None
    if _largest_share(after) > COLLAPSED >= _largest_share(before):
        return f"predictions collapsed, with {_largest_share(after):.0%} in one class"
    if familiar == 1:
        sure = is_sure(before)
        overturned = 1 - _agreement(before[sure], after[sure])
        if overturned > MOST_OVERTURNED:
            return f"it overturned {overturned:.0%} of the confident predictions"
    return None
