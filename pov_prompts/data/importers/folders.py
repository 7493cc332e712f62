"""Clips sorted into `view/label/clip` folders."""

from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.progress import say
from pov_prompts.data.manifest import Row
from pov_prompts.data.video.timing import VIDEOS


def read_folders(root: Path, *, synchronized: bool = False) -> list[Row]:
    """Give a row for each video file or folder of frames at `root/view/label/clip`.

    `synchronized` says that clips with the same label and name show the same moment.
    """
    rows, others = [], []
    for path in sorted(p for depth in ("*", "*/*", "*/*/*") for p in root.glob(depth)):
        parts = path.relative_to(root).parts
        if any(part.startswith((".", "__MACOSX")) for part in parts):
            continue
        if len(parts) == 3 and (path.is_dir() or path.suffix.lower() in VIDEOS):
            view, label, name = parts
            event = f"{root.name}/{label}/{name if path.is_dir() else path.stem}"
            rows.append(Row(path, view, label, event=event if synchronized else None))
        elif not path.is_dir():
            others.append("/".join(parts))
    if not rows:
        raise InputError(f"{root} has no clips at view/label/clip, such as front/wave/001.mp4.")
    if others:
        say(f"Left out {len(others):,} files that are not view/label/clip: {listed(others, 3)}.")
    return rows
