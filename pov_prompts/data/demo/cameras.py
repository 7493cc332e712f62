"""Where the cameras are, and what they see."""

from dataclasses import dataclass

import numpy as np

from pov_prompts._utils.extras import naming_extras
from pov_prompts.data.demo.scene import Solid

with naming_extras():
    from PIL import Image, ImageDraw

_POSITIONS = {
    "front": (0.0, 2.3, 0.95),
    "left": (-1.45, 1.6, 1.2),
    "right": (1.45, 1.6, 1.2),
    "high": (0.3, 1.6, 2.0),
}
FIXED_VIEWS = tuple(_POSITIONS)
HEAD_VIEW = "head"

_LIGHT = np.array([0.36, 0.48, 0.8])
_ROOM = (30, 32, 38)
_OVERSAMPLING = 2


@dataclass(frozen=True)
class PinholeCamera:
    """A pinhole camera over time.

    Attributes:
        position: `[T, 1, 3]`.
        axes: `[T, 3, 3]`, whose columns point right, down and forwards.
        focal: The focal length, in picture widths.
    """

    position: np.ndarray
    axes: np.ndarray
    focal: float

    def project(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """`[T, P, 3]` points become `[T, P, 2]` shares of the picture, and `[T, P, 1]` depths."""
        local = (points - self.position) @ self.axes
        return 0.5 + self.focal * local[..., :2] / local[..., 2:], local[..., 2:]


def place_camera(view: str, num_frames: int, rng: np.random.Generator) -> PinholeCamera:
    """A fixed camera, or the head camera, which is worn askew, looks steeply down, and sways."""
    position, target, up = np.zeros((3, num_frames, 3))
    target[:, 2], up[:, 2] = 0.35, 1
    if view == HEAD_VIEW:
        phase = np.linspace(0, 1, num_frames)[:, None] * rng.uniform(2, 5, 7) + rng.uniform(0, 7, 7)
        sway = np.sin(phase)
        position += (0, -0.45, 1.4) + 0.08 * sway[:, :3]
        target += (0, 0, -0.15) + 0.1 * sway[:, 3:6]
        up[:, 0] = 0.3 + 0.1 * sway[:, 6]
    else:
        position += _POSITIONS[view]
    forwards = _unit(target - position)
    right = _unit(np.cross(forwards, up))
    axes = np.stack([right, np.cross(forwards, right), forwards], -1)
    return PinholeCamera(position[:, None], axes, 0.9 if view == HEAD_VIEW else 1.6)


def film(solids: list[Solid], camera: PinholeCamera, side: int) -> tuple[np.ndarray, np.ndarray]:
    """Draw uint8 `[T, side, side, 3]` frames, far things first, and give their `[T, 3, 4]` boxes.

    A box holds the whole outline of its role, hidden parts too, as far as the picture's border.
    """
    num_frames, pixels = len(camera.axes), side * _OVERSAMPLING
    corners = np.full((num_frames, 3, 4), np.nan)
    outlines, depths = [], []
    for solid in solids:
        points, depth = camera.project(solid.points)
        reach = camera.focal * solid.radius / depth
        if solid.role is not None:
            box = corners[:, solid.role]
            box[:, :2] = np.fmin(box[:, :2], (points - reach).min(1))
            box[:, 2:] = np.fmax(box[:, 2:], (points + reach).max(1))
        outlines.append(_polygons(solid, camera, points * pixels, reach * pixels))
        depths.append(depth.mean((1, 2)))
    depths[0] = depths[0] + np.inf  # The table is behind everything.

    frames = []
    for time, order in enumerate(np.argsort(depths, axis=0)[::-1].T.tolist()):
        image = Image.new("RGB", (pixels, pixels), _ROOM)
        draw = ImageDraw.Draw(image)
        for index in order:
            for polygon, visible, color in outlines[index]:
                if visible[time]:
                    draw.polygon(polygon[time].ravel().tolist(), color)
        frames.append(np.asarray(image.reduce(_OVERSAMPLING)))
    return np.stack(frames), corners.clip(0, 1)


def _polygons(
    solid: Solid, camera: PinholeCamera, points: np.ndarray, reach: np.ndarray
) -> list[tuple[np.ndarray, np.ndarray, tuple[int, ...]]]:
    """Each polygon's `[T, P, 2]` corners, the frames in which it shows, and its colour."""

    def shade(light: float) -> tuple[int, ...]:
        return tuple((solid.color * light).clip(0, 255).astype(int).tolist())

    polygons = []
    for face in map(list, solid.faces):
        a, b, c = solid.points[0, face[:3]]
        normal = _unit(np.cross(b - a, c - b))
        visible = (camera.position[:, 0] - solid.points[:, face[0]]) @ normal > 0
        polygons.append((points[:, face], visible, shade(0.82 + 0.22 * normal @ _LIGHT)))
    if solid.faces:
        return polygons

    # Half a circle around each end; a ball's two ends are the same point.
    along = points[:, -1] - points[:, 0]
    angles = np.arctan2(along[:, 1:], along[:, :1]) + np.linspace(0.5, 1.5, 11) * np.pi
    arc = np.stack([np.cos(angles), np.sin(angles)], -1)
    for scale, light in ((1, 0.82), (0.7, 1)):
        ends = [
            points[:, [i]] + sign * scale * reach[:, [i]] * arc for i, sign in ((0, 1), (-1, -1))
        ]
        polygons.append((np.concatenate(ends, 1), np.ones(len(points), bool), shade(light)))
    return polygons


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)
