"""Folders of generated frames in the shapes of H2O and Assembly101, with their annotation files.

Each builder returns the paths of its annotation files by name; `root` is what `--root` takes. A
frame's colour tells its action, so a tiny model can learn the set.
"""

import numpy as np

from tests.clips import action_frames, write_csv, write_frames, write_video

SPAN = 6
"""Frames in an action, at 30 fps."""


def _recording(num_actions, view, seed, size):
    return np.concatenate([action_frames(a, view, SPAN, size, seed) for a in range(num_actions)])


def _write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")
    return path


def write_h2o_tree(root, size=(32, 32)):
    """Three recordings of "grab book", "place milk" and "open milk", from five cameras.

    For `import h2o`: `train` (two recordings) and `val`. For `import pov-h2o`: `pov_train` (all
    recordings, cam0 to cam3), and `pov_validation` and `pov_test`, which share out cam4.
    """
    labels, segments = (1, 13, 18), []
    for seed, recording in enumerate(("subject1/h1/0", "subject2/k1/3", "subject3/k2/0")):
        for view in range(5):
            frames = _recording(len(labels), view, seed, size)
            write_frames(root / recording / f"cam{view}" / "rgb", frames, "{:06d}.png")
        for action, label in enumerate(labels):
            first = action * SPAN
            segments.append((recording, f"{label} {first} {first + SPAN - 1} 0 {len(frames) - 1}"))
    lists = {
        "train": segments[:6],
        "val": segments[6:],
        "pov_train": [(f"{path}/cam{view}", rest) for path, rest in segments for view in range(4)],
        "pov_validation": segments[:3],
        "pov_test": segments[3:],
    }
    header = "id path action_label start_act end_act start_frame end_frame"
    return {
        name: _write_lines(
            root / "labels" / f"{name}.txt",
            [header, *(f"{number} {path} {rest}" for number, (path, rest) in enumerate(rows, 1))],
        )
        for name, rows in lists.items()
    }


def write_assembly101_tree(root, size=(32, 32), *, videos=False):
    """Three recordings of three actions from views C10095_rgb, C10404_rgb, e3 and e4.

    The footage is frames at 30 fps, or with `videos` files at 60 fps. For `import assembly101`:
    `train` (two recordings) and `validation`. For `import pov-assembly101`: `pov_train` (the fixed
    cameras), `pov_validation` (e3) and `pov_test` (e4).
    """
    actions = (
        (3, "pick up roof", "pick up", "roof"),
        (10, "screw wheel with hand", "screw", "wheel"),
        (41, "screw wheel with screwdriver", "screw", "wheel"),
    )
    heads = (("84355350", "84358933"), ("21110305", "21179183"))
    official, pov = [[], [], []], [[], [], [], []]
    for seed in range(3):
        recording = f"nusar-2021_action_both_900{seed}-a01"
        cameras = ["C10095_rgb", "C10404_rgb", *(f"HMC_{n}_mono10bit" for n in heads[seed % 2])]
        for view, camera in enumerate(cameras):
            frames = _recording(len(actions), view, seed, size)
            if videos:
                write_video(root / recording / f"{camera}.mp4", frames.repeat(2, axis=0), 60)
            else:
                write_frames(root / recording / camera, frames, camera + "_{:010d}.jpg", first=1)
            for index, (action, label, verb, noun) in enumerate(actions):
                first = index * SPAN
                pov[view].append(f"{recording}/{camera} {first + 1} {SPAN} {action} 0 0 {index}")
                official[seed].append(
                    {
                        "video": f"{recording}/{camera}.mp4",
                        "start_frame": f"{first:09d}",
                        "end_frame": f"{first + SPAN - 1:09d}",
                        "action_id": f"{action:04d}",
                        "action_cls": label,
                        "verb_cls": verb,
                        "noun_cls": noun,
                    }
                )
    labels = root / "labels"
    names = ["action_id,action_cls,verb_cls,noun_cls", *(",".join(map(str, a)) for a in actions)]
    _write_lines(labels / "assembly101_actions.csv", names)
    return {
        "train": write_csv(labels / "train.csv", official[0] + official[1]),
        "validation": write_csv(labels / "validation.csv", official[2]),
        "pov_train": _write_lines(labels / "pov" / "train.txt", pov[0] + pov[1]),
        "pov_validation": _write_lines(labels / "pov" / "validation.txt", pov[2]),
        "pov_test": _write_lines(labels / "pov" / "test.txt", pov[3]),
    }
