"""Charades-Ego (Sigurdsson et al., 2018)."""

from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.progress import say
from pov_prompts.data.importers.common import footage_from_start
from pov_prompts.data.manifest import Row
from pov_prompts.data.table import Table, open_text

FRAME_FPS = 24
_ID_LENGTH = 5


def read_charades_ego(annotations: Path, root: Path, classes: Path | None = None) -> list[Row]:
    """Read an official list, with a row for each action. `root` holds the videos or frame folders.

    A first-person video re-enacts its third-person partner, so the two share a recording but no
    events. `classes` is a file of `c000 name` lines; without it, the labels are those codes.
    """
    table = Table(annotations, ["id", "actions", "length"])
    names = _class_names(classes) if classes else None
    empty = []

    def parse(cells: dict[str, str]) -> list[Row]:
        name = cells["id"]
        recording = name.removesuffix("EGO") if len(name) > _ID_LENGTH else name
        view = "third-person" if recording == name else "first-person"
        video = footage_from_start(root / f"{name}.mp4", root / name)
        fps = FRAME_FPS if video.is_dir() else None
        rows = []
        for action in filter(str.strip, cells["actions"].split(";")):
            if len(words := action.split()) != 3:
                raise InputError(f"{action!r} is not a class, a start and an end")
            if names is not None and words[0] not in names:
                raise InputError(f"{words[0]!r} is not a class in {classes}")
            label = names[words[0]] if names else words[0]
            start = max(0.0, table.number(words[1]))
            end = min(table.number(words[2]), table.number(cells["length"]))
            if start < end:
                rows.append(
                    Row(video, view, label, start=start, end=end, recording=recording, fps=fps)
                )
            else:
                empty.append(f"{name} {action.strip()}")
        return rows

    rows = [row for rows in table.parsed(parse) for row in rows]
    if empty:
        say(f"Left out {len(empty)} actions that cover no part of their video: {listed(empty, 3)}.")
    return rows


def _class_names(path: Path) -> dict[str, str]:
    with open_text(path) as file:
        entries = [line.split(maxsplit=1) for line in file]
    return {entry[0]: entry[1].strip() for entry in entries if len(entry) == 2}
