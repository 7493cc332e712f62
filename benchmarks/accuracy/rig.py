"""Film Meta-World's 50 tasks from nine synchronised cameras, with exact hand and object boxes.

Usage: python benchmarks/accuracy/rig.py FOLDER [--seed 0] [--every 1] [--takes 6 4 8]

It needs the `rig` extra and, on Linux, OSMesa (Debian's libosmesa6). Meta-World is by Tianhe Yu and
others (2019; MIT licence), and its scripted policies do the tasks. Each take has its own colours,
light, speed and small camera errors, and goal markers are hidden. train.csv lists the four source
cameras, and adapt.csv and test.csv all nine: 6,600 clips in all.
"""

import argparse
import colorsys
import csv
import json
import os
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path

if sys.platform == "linux":  # MuJoCo reads these when it is imported.
    os.environ.setdefault("MUJOCO_GL", "osmesa")
    os.environ.setdefault("LP_NUM_THREADS", "0")

import av
import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP

SOURCES = {
    "east": (195, -25, 1.0),
    "northeast": (240, -35, 1.0),
    "northwest": (300, -25, 1.0),
    "west": (345, -35, 1.0),
}
OTHERS = {"moved": (270, -52, 0.8), "behind": (45, -25, 1.0), "top": (90, -88, 1.0)}
HEAD = (125, -45, 0.45)
"""Azimuth and elevation in degrees, and distance in metres. `head` and `wrist` move."""

CENTRE = np.array([0, 0.7, 0.1])
RATE = 4
SPLITS = ("train", "adapt", "test")
GRIPPER = ("hand", "rightclaw", "rightpad", "leftclaw", "leftpad")


@dataclass(frozen=True)
class Rig:
    """`takes` counts each task's takes for training, adapting and scoring. `every` skips tasks."""

    folder: Path
    seed: int = 0
    takes: tuple[int, int, int] = (6, 4, 8)
    every: int = 1
    frames: int = 8
    size: int = 112


def perform(env, task: str, rng: np.random.Generator, noise: float) -> list[tuple] | None:
    """One attempt's states, or None if it failed. `noise`, up to 1, slows and shakes the hand."""
    observation, _ = env.reset()
    policy, speed, drift = ENV_POLICY_MAP[task](), 1 - noise * rng.uniform(0, 0.4), np.zeros(4)
    states, end = [], None
    for step in range(300):
        drift[:3] = 0.9 * drift[:3] + rng.normal(0, 0.04 * noise, 3)
        action = policy.get_action(observation).clip(-1, 1) * [speed, speed, speed, 1] + drift
        observation, _, _, _, info = env.step(action.clip(-1, 1))
        states.append((env.data.qpos.copy(), observation[4:7].copy()))
        if end is None and info["success"]:
            end = step + rng.integers(2, 12)
        if step == end:
            return states[rng.integers(0, step // 4 + 1) :]
    return None


def repaint(model, rng: np.random.Generator) -> None:
    for colours in (model.mat_rgba, model.geom_rgba):
        for row in colours:
            if colours is model.mat_rgba or not np.allclose(row[:3], 0.5):
                row[:3] = colorsys.hsv_to_rgb(
                    rng.random(), rng.uniform(0, 0.7), rng.uniform(0.3, 1)
                )
    model.site_rgba[:, 3] = 0
    model.light_diffuse[:] = rng.uniform(0.1, 0.5, (model.nlight, 1))


def aim(view: str, env, target: np.ndarray, time: float, error: np.ndarray) -> mujoco.MjvCamera:
    camera = mujoco.MjvCamera()
    env.model.vis.global_.fovy = 45
    if view == "wrist":
        camera.type, camera.fixedcamid = (
            mujoco.mjtCamera.mjCAMERA_FIXED,
            env.model.camera("gripperPOV").id,
        )
        return camera
    if view == "head":  # It looks over the arm at the hand and the object, and sways.
        env.model.vis.global_.fovy = 65
        sway = np.sin(2 * np.pi * (time * np.array([1.1, 0.7, 0.9]) + error[3:])) * [10, 5, 0.04]
        pose, camera.lookat = np.add(HEAD, sway), (env.tcp_center + target) / 2
    else:
        pose, camera.lookat = (SOURCES | OTHERS)[view], CENTRE + 0.06 * error[3:]
    camera.azimuth, camera.elevation, camera.distance = pose + error[:3] * [8, 2, 0.1]
    return camera


def box(points: np.ndarray, scene, size: int) -> list[int] | None:
    """x1, y1, x2, y2 around points in the world, or None if they are out of the picture."""
    eye = scene.camera[0]
    offsets = points - (eye.pos + scene.camera[1].pos) / 2
    depth = offsets @ eye.forward
    axes = np.stack([np.cross(eye.forward, eye.up), -eye.up], 1)
    flat = (offsets @ axes / depth[:, None])[depth > 0.01] * eye.frustum_near / eye.frustum_top
    pixels = (size * (1 + flat) / 2).clip(0, size)
    if not len(pixels) or (np.ptp(pixels, axis=0) < 2).any():
        return None
    return [round(edge) for edge in (*pixels.min(0), *pixels.max(0))]


def write(path: Path, frames: list[np.ndarray]) -> None:
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=RATE, options={"crf": "20", "threads": "1"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for pixels in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        file.mux(stream.encode())


def film(task: str, number: int, rig: Rig) -> None:
    env = ALL_V3_ENVIRONMENTS[task]()
    env._partially_observable, env._freeze_rand_vec = False, False
    env._set_task_called = env.seeded_rand_vec = True
    del env.sawyer_observation_space  # The cached one hides the goal from the policy.
    env.model.vis.quality.offsamples = env.model.vis.quality.shadowsize = 0
    cube = 0.04 * (2 * np.indices((2, 2, 2)).reshape(3, -1).T - 1)
    with mujoco.Renderer(env.model, rig.size, rig.size) as renderer:
        for take in range(sum(rig.takes)):
            rng = np.random.default_rng([rig.seed, number, take])
            env.seed(int(rng.integers(2**31)))
            states = next(
                filter(None, (perform(env, task, rng, 0.5**attempt) for attempt in range(50)))
            )
            repaint(env.model, rng)
            for view in views_of(take, rig.takes):
                error, frames, boxes = rng.uniform(-1, 1, 6), [], {}
                for index, time in enumerate((np.arange(rig.frames) + 0.5) / rig.frames):
                    env.data.qpos[:], target = states[int(time * len(states))]
                    mujoco.mj_forward(env.model, env.data)
                    renderer.update_scene(env.data, aim(view, env, target, time, error))
                    renderer.scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = 0
                    frames.append(renderer.render())
                    hand = np.concatenate([env.data.body(name).xpos + cube / 2 for name in GRIPPER])
                    parts = {"right_hand": hand, "object": target + cube}
                    boxes[index] = {
                        role: box(points, renderer.scene, rig.size)
                        for role, points in parts.items()
                    }
                path = rig.folder / clip_name(task, take, view)
                write(path, frames)
                header = {"units": "pixels", "width": rig.size, "height": rig.size, "fps": RATE}
                path.with_suffix(".json").write_text(json.dumps(header | {"frames": boxes}))


def views_of(take: int, takes: tuple[int, ...]) -> list[str]:
    return [*SOURCES] if take < takes[0] else [*SOURCES, *OTHERS, "head", "wrist"]


def clip_name(task: str, take: int, view: str) -> str:
    return f"clips/{task.removesuffix('-v3')}_{take:02}_{view}.mp4"


def write_manifests(rig: Rig) -> None:
    starts = np.cumsum([0, *rig.takes])
    for split, first, stop in zip(SPLITS, starts, starts[1:], strict=False):
        with (rig.folder / f"{split}.csv").open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow(["video", "view", "label", "event", "recording", "boxes", "synthetic"])
            for task in list(ALL_V3_ENVIRONMENTS)[:: rig.every]:
                label = task.removesuffix("-v3")
                for take in range(first, stop):
                    for view in views_of(take, rig.takes):
                        video = clip_name(task, take, view)
                        event, boxes = f"{label}_{take}", video.removesuffix("mp4") + "json"
                        table.writerow([video, view, label, event, event, boxes, "yes"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--every", type=int, default=1, help="film every nth task")
    parser.add_argument("--takes", type=int, nargs=3, default=Rig.takes)
    rig = Rig(**vars(parser.parse_args()))
    warnings.simplefilter("ignore")  # The scripted policies warn whenever an action is clipped.
    (rig.folder / "clips").mkdir(parents=True, exist_ok=True)
    for number, task in list(enumerate(ALL_V3_ENVIRONMENTS))[:: rig.every]:
        film(task, number, rig)
    write_manifests(rig)
