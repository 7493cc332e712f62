"""Choosing the left hand, the right hand and the handled object among a detector's boxes.

Boxes are x1, y1, x2, y2, as shares of the picture's width and height.
"""

from typing import NamedTuple

import numpy as np

from pov_prompts.data.boxes import ROLES

FAINT = 0.2
"""An arm or a held object needs only this share of the minimum score for a hand."""


class Candidates(NamedTuple):
    """One frame's `[N, 4]` boxes, with `[N]` scores for being a hand and for being an object."""

    corners: np.ndarray
    hand: np.ndarray
    thing: np.ndarray


def choose_roles(found: Candidates, min_score: float, *, facing: bool = False) -> np.ndarray:
    """The `[3, 4]` corners of `ROLES`, NaN where one is absent.

    Detectors of this kind cannot tell left from right, so a hand's side is the side that its arm
    comes from, or the other one if the camera is `facing` the actor.
    """
    chosen = np.full((len(ROLES), 4), np.nan)
    hands = _hands(found, min_score)
    if not hands:
        return chosen
    origins = [_origin(found, hand, FAINT * min_score) for hand in hands]
    on_right = [origins[0] > 0.5] if len(hands) == 1 else np.argsort(origins).astype(bool).tolist()
    for hand, right in zip(hands, on_right, strict=True):
        chosen[int(right != facing)] = hand
    grip = np.max([_grip(found, hand, FAINT * min_score) for hand in hands], axis=0)
    if grip.max() > 0:
        chosen[2] = found.corners[grip.argmax()]
    return chosen


def _area(corners: np.ndarray) -> np.ndarray:
    return (corners[..., 2:] - corners[..., :2]).clip(0).prod(-1)


def _overlap(corners: np.ndarray, box: np.ndarray) -> np.ndarray:
    """What each of `corners` has in common with `box`, as a share of the smaller of the two."""
    common = np.hstack([np.maximum(corners[:, :2], box[:2]), np.minimum(corners[:, 2:], box[2:])])
    return _area(common) / np.minimum(_area(corners), _area(box)).clip(1e-9)


def _hands(found: Candidates, min_score: float) -> list[np.ndarray]:
    """The two best-scoring hands. A box inside or around a hand counts as the same hand."""
    scores, hands = found.hand.copy(), list[np.ndarray]()
    while len(hands) < 2 and scores.max(initial=0) >= min_score:
        hands.append(found.corners[scores.argmax()])
        scores[scores.argmax()] = 0
        scores[_overlap(found.corners, hands[-1]) > 0.5] = 0
    return hands


def _origin(found: Candidates, hand: np.ndarray, floor: float) -> float:
    """The x at which the hand's arm starts, or the hand's own x if no arm is found.

    An arm is a much larger "hand" box that contains this one.
    """
    around = (_overlap(found.corners, hand) > 0.8) & (_area(found.corners) > 2 * _area(hand))
    scores = found.hand * around
    if scores.max() < floor:
        return float(hand[0] + hand[2]) / 2
    left, _, right, _ = found.corners[scores.argmax()]
    return float(left + right - (hand[0] + hand[2]) / 2)


def _grip(found: Candidates, hand: np.ndarray, floor: float) -> np.ndarray:
    """How likely each box is to be what `hand` holds: its score times their overlap, or 0."""
    overlap = _overlap(found.corners, hand)
    is_thing = found.thing >= np.maximum(found.hand, floor)
    portable = _area(found.corners) < 4 * _area(hand)  # Not the table under the hand.
    return found.thing * overlap * (is_thing & portable & (overlap > 0.25))
