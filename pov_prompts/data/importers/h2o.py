"""H2O's actions (Kwon et al., 2021), and the POV authors' lists of them."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

from pov_prompts.data.importers.common import footage_from_start, frame_span, look_up
from pov_prompts.data.leaks import SHARED_EVENTS
from pov_prompts.data.manifest import Row
from pov_prompts.data.table import Table

FPS = 30
"""Labels and frames count at the same rate, so its value does not change which frames are read."""

CAMERAS = ("cam0", "cam1", "cam2", "cam3", "cam4")
HEAD_CAMERA = "cam4"

# The data set has no file of class names. Its ids count from 1 through these verbs and their nouns.
_EVERYTHING = "book espresso lotion spray milk cocoa chips cappuccino"
_NOUNS_BY_VERB = {
    "grab": _EVERYTHING,
    "place": _EVERYTHING,
    "open": "lotion milk chips",
    "close": "lotion milk chips",
    "pour": "milk",
    "take out": "espresso cocoa chips cappuccino",
    "put in": "espresso cocoa cappuccino",
    "apply": "lotion spray",
    "read": "book espresso",
    "spray": "spray",
    "squeeze": "lotion",
}
ACTIONS = dict(
    enumerate(((verb, noun) for verb, nouns in _NOUNS_BY_VERB.items() for noun in nouns.split()), 1)
)


def read_h2o(annotations: Path, root: Path) -> list[Row]:
    """Read an official list, with a row for each of the five cameras. `root` holds `subject1`."""
    return _read(annotations, root, CAMERAS, {})


def read_pov_h2o(annotations: Path, root: Path) -> list[Row]:
    """Read one of the POV authors' lists. A row that names no camera is from the head camera."""
    return _read(annotations, root, [HEAD_CAMERA], {SHARED_EVENTS: "yes"})


def _read(
    annotations: Path, root: Path, cameras: Sequence[str], extra: Mapping[str, str]
) -> list[Row]:
    table = Table(annotations, ["path", "start_act", "end_act"], delimiters=" \t,;")

    @cache
    def frames(recording: str, camera: str) -> Path:
        return footage_from_start(*(root / recording / camera / name for name in ("rgb", "rgb256")))

    def parse(cells: dict[str, str]) -> list[Row]:
        recording, views = cells["path"].replace("\\", "/").strip("/"), cameras
        if (parts := recording.rpartition("/"))[2] in CAMERAS:
            recording, views = parts[0], [parts[2]]
        first, last = table.whole(cells["start_act"]), table.whole(cells["end_act"])
        start, end = frame_span(first, last, FPS)
        verb = noun = None
        if label := cells.get("action_label"):
            verb, noun = look_up(ACTIONS, table.whole(label), "an action of H2O, from 1 to 36")
        event = f"{recording}:{first}-{last}"
        return [
            Row(frames(recording, view), view, None, verb, noun, start, end, event, recording,
                extra=extra, fps=FPS)
            for view in views
        ]  # fmt: skip

    return [row for rows in table.parsed(parse) for row in rows]
