"""Assembly101's fine-grained actions (Sener et al., 2022), and the POV authors' lists of them."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from pov_prompts._utils.errors import InputError
from pov_prompts.data.importers.common import companion, footage_from_start, frame_span, look_up
from pov_prompts.data.leaks import SHARED_EVENTS
from pov_prompts.data.manifest import Row
from pov_prompts.data.table import Table

LABEL_FPS = 30
"""The rate of the labels and of extracted frames. The videos have twice as many."""

_HEAD_CAMERAS = {  # Two headsets were used, so each position has two serial numbers.
    f"HMC_{serial}_mono10bit": view
    for view, serials in {
        "e1": (84346135, 21176875),
        "e2": (84347414, 21176623),
        "e3": (84355350, 21110305),
        "e4": (84358933, 21179183),
    }.items()
    for serial in serials
}
_POV_COLUMNS = ("video", "start_frame", "num_frames", "action_id", "verb_id", "noun_id", "id")

_NAMES = ("action_cls", "verb_cls", "noun_cls")
_FIXED_CAMERAS = [f"C10{n:03d}_rgb" for n in (95, 115, 118, 119, 379, 390, 395, 404)]

Action = tuple[str | None, ...]
"""Label, verb and noun. Two actions can share a verb and a noun, and differ in the tool."""


def read_assembly101(annotations: Path, root: Path) -> list[Row]:
    """Read an official list. `root` holds a folder for each recording.

    The main release names a camera in each row and counts at 30 fps. The lists for hand poses name
    none and count at 60 fps; they give a row for each camera found in the recording's folder, or
    for the eight fixed cameras if it holds none.
    """
    table = Table(annotations, ["video", "start_frame", "end_frame"])
    if "action_id" in table.columns:
        table = Table(annotations, ["video", "start_frame", "end_frame", *_NAMES])
    segment, cameras = _segments(root), cache(_cameras)

    def parse(cells: dict[str, str]) -> list[Row]:
        recording, _, camera = cells["video"].replace("\\", "/").partition("/")
        frames = table.whole(cells["start_frame"]), table.whole(cells["end_frame"])
        action = _action(cells)
        if camera:
            return [segment(recording, camera.removesuffix(".mp4"), *frames, LABEL_FPS, action)]
        names = cameras(root / recording)
        return [segment(recording, name, *frames, 2 * LABEL_FPS, action) for name in names]

    return [row for rows in table.parsed(parse) for row in rows]


def read_pov_assembly101(annotations: Path, root: Path, actions: Path | None = None) -> list[Row]:
    """Read one of the POV authors' lists, whose frames count from 1.

    Their verb and noun ids are not the official ones, so names come from the action id alone, and
    `actions` may be their `assembly101_actions.csv` (the default) or the official `actions.csv`.
    """
    actions = actions or companion(annotations, "assembly101_actions.csv")
    classes = Table(actions, ["action_id", *_NAMES])
    names = dict(classes.parsed(lambda cells: (classes.whole(cells["action_id"]), _action(cells))))
    table = Table(annotations, _POV_COLUMNS, delimiters=" \t,;", headerless=True)
    segment = _segments(root)

    def parse(cells: dict[str, str]) -> Row:
        recording, _, camera = cells["video"].replace("\\", "/").partition("/")
        if not camera:
            raise InputError(f"{recording!r} is not of the form recording/camera")
        first = table.whole(cells["start_frame"]) - 1
        last = first + table.whole(cells["num_frames"]) - 1
        action = look_up(names, table.whole(cells["action_id"]), f"an action id in {actions}")
        row = segment(recording, camera, first, last, LABEL_FPS, action)
        return replace(row, extra={SHARED_EVENTS: "yes"})

    return list(table.parsed(parse))


def _action(cells: dict[str, str]) -> Action:
    return tuple(cells.get(column) or None for column in _NAMES)


def _cameras(recording: Path) -> list[str]:
    found = {path.stem for pattern in ("C*_rgb*", "HMC_*") for path in recording.glob(pattern)}
    return sorted(found) or _FIXED_CAMERAS


def _segments(root: Path) -> Callable[[str, str, int, int, int, Action], Row]:
    @cache
    def footage(recording: str, camera: str) -> tuple[Path, float | None]:
        path = footage_from_start(root / recording / f"{camera}.mp4", root / recording / camera)
        return path, LABEL_FPS if path.is_dir() else None

    def segment(
        recording: str, camera: str, first: int, last: int, fps: int, action: Action
    ) -> Row:
        video, frame_rate = footage(recording, camera)
        start, end = frame_span(first, last, fps)
        label, verb, noun = action
        # Named at the label rate, so that every kind of list gives an event the same name.
        event = f"{recording}:{first * LABEL_FPS // fps}-{last * LABEL_FPS // fps}"
        return Row(
            video,
            _HEAD_CAMERAS.get(camera, camera),
            label=label,
            verb=verb,
            noun=noun,
            start=start,
            end=end,
            event=f"{event} {label}" if label else event,
            recording=recording,
            fps=frame_rate,
        )

    return segment
