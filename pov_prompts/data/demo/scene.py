"""What happens on the table. The actor sits at negative y and faces positive y; z is up."""

from dataclasses import dataclass

import numpy as np

VERBS = ("lift", "lower", "separate", "join")
"""Two motions, each forwards and backwards, so that no single frame tells the verb."""

NOUNS = ("ball", "block", "pyramid")

_COLORS = {"ball": (225, 45, 40), "block": (45, 95, 235), "pyramid": (45, 195, 70)}
_SQUARE = np.array([(-1, -1, 0), (1, -1, 0), (1, 1, 0), (-1, 1, 0)])
_UP = np.array([0, 0, 1])
_POLYHEDRA = {  # Corners, and faces that run anticlockwise when seen from outside.
    "block": (
        0.85 * np.concatenate([_SQUARE - _UP, _SQUARE + _UP]),
        ((0, 1, 5, 4), (1, 2, 6, 5), (2, 3, 7, 6), (3, 0, 4, 7), (4, 5, 6, 7), (3, 2, 1, 0)),
    ),
    "pyramid": (
        np.concatenate([1.05 * _SQUARE - 0.85 * _UP, [1.5 * _UP]]),
        ((0, 1, 4), (1, 2, 4), (2, 3, 4), (3, 0, 4), (3, 2, 1, 0)),
    ),
}


@dataclass(frozen=True)
class Solid:
    """A convex body over time: a polyhedron if it has `faces`, or else a ball or a rounded rod.

    Attributes:
        points: `[T, P, 3]` corners, or the ball's centre, or the rod's two ends.
        role: The box that it belongs in: 0 left hand, 1 right hand, 2 object.
    """

    points: np.ndarray
    color: np.ndarray
    faces: tuple[tuple[int, ...], ...] = ()
    radius: float = 0.0
    role: int | None = None


def stage(verb: str, noun: str, num_frames: int, rng: np.random.Generator) -> list[Solid]:
    """The table, then the things above it, for one performance of an action."""
    begin, end = rng.uniform(0, 0.12), rng.uniform(0.88, 1)
    progress = np.interp(np.linspace(0, 1, num_frames), (begin, end), (0, 1))[:, None]
    if verb in ("lower", "join"):
        progress = progress[::-1]
    radius, heading = rng.uniform(0.15, 0.18), rng.uniform(-0.2, 0.2)
    right, ahead = np.array([(np.cos(a), np.sin(a), 0) for a in (heading, heading + np.pi / 2)])
    centre = np.array([*rng.uniform(-0.07, 0.07, 2), radius]) + 0 * progress
    if verb in ("lift", "lower"):
        centre, gap = centre + progress * rng.uniform(0.48, 0.58) * _UP, 0 * progress
    else:
        gap = progress * rng.uniform(0.32, 0.4)

    color = _COLORS[noun] + rng.uniform(-20, 20, 3)
    skin = np.array([245, 200, 160]) * rng.uniform(0.85, 1)
    sleeve = rng.uniform(145, 165, 3)
    table = np.broadcast_to(0.85 * _SQUARE, (num_frames, 4, 3))
    solids = [Solid(table, rng.uniform(65, 90) * np.array([1.15, 1, 0.85]), ((0, 1, 2, 3),))]
    for role, side in enumerate((-1, 1)):
        part = (centre + side * (gap + 0.3 * radius) * right)[:, None]
        if noun in _POLYHEDRA:
            corners, faces = _POLYHEDRA[noun]
            points = part + radius * corners @ np.array([right, ahead, _UP])
            solids.append(Solid(points, color, faces, role=2))
        else:
            solids.append(Solid(part, color, radius=radius, role=2))
        hand = part + side * (radius + 0.05) * right - 0.04 * ahead
        shoulder = np.broadcast_to([side * 0.45, -0.95, 0.45], hand.shape)
        solids.append(Solid(hand, skin, radius=0.095, role=role))
        wrist = hand + 0.13 * (shoulder - hand)
        solids.append(Solid(np.concatenate([wrist, shoulder], 1), sleeve, radius=0.05))
    return solids
