"""Ego-Exo4D's keysteps (Grauman et al., 2024)."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import MAX_JSON_BYTES, check_size, read_json
from pov_prompts._utils.progress import say
from pov_prompts.data.importers.common import (
    companion,
    inside,
    label_speller,
    laid_out_as,
)
from pov_prompts.data.manifest import Row, name_key
from pov_prompts.data.pointers import refuse_pointer
from pov_prompts.data.table import Table, open_text

HEAD = "head"
HEAD_GOPRO = "head-gopro"

_PREVIEWS = ("collage", "best_exo")


def read_egoexo4d(annotations: Path, root: Path, *, benchmark: bool = False) -> list[Row]:
    """Read `keystep_train.json` or the like, with a row for each keystep and colour camera.

    `root` holds `takes/` and `takes.json`. The glasses are the view `head`, whatever their number.
    `benchmark` keeps only the keysteps that the recognition benchmark has as classes.
    """
    refuse_pointer(annotations)
    document, takes_file = read_json(annotations), root / "takes.json"
    takes = _takes(takes_file if takes_file.exists() else companion(annotations, "takes.json"))
    wanted = _benchmark_steps(annotations) if benchmark else None
    spell, rows, unlisted, empty = label_speller(), [], [], 0
    with laid_out_as(annotations, "Ego-Exo4D's keystep_train.json"):
        names = _step_names(document["vocabulary"])
        for uid, entry in document["annotations"].items():
            take = entry["take_name"]
            with laid_out_as(f"The take {take!r} in takes.json", "Ego-Exo4D's takes"):
                videos = _videos(takes[uid], root) if uid in takes else []
            if not videos:
                unlisted.append(take)
            for number, segment in enumerate(entry["segments"]):
                step = int(segment["step_unique_id"])
                start, end = max(0.0, float(segment["start_time"])), float(segment["end_time"])
                if not start < end < math.inf:
                    empty += 1
                elif wanted is None or step in wanted:
                    label = spell(names.get(step) or segment["step_name"])
                    shared: dict[str, Any] = {"event": f"{take}:{number}", "recording": take}
                    rows += [
                        Row(video, view, label, start=start, end=end, extra=extra, **shared)
                        for video, view, extra in videos
                    ]
    if unlisted:
        message = f"takes.json lists no videos for {len(unlisted):,} takes: {listed(unlisted, 3)}."
        if not rows:
            raise InputError(f"{annotations}: {message}")
        say(f"{message} They are left out.")
    if empty:
        say(f"Left out {empty:,} keysteps that do not end after they start.")
    return rows


def _takes(path: Path) -> dict[str, Any]:
    check_size(path, MAX_JSON_BYTES)
    with open_text(path) as file, laid_out_as(path, "Ego-Exo4D's takes.json"):
        return {take["take_uid"]: take for take in json.load(file)}


def _benchmark_steps(annotations: Path) -> set[int]:
    table = Table(companion(annotations, "keystep_benchmark/label_mapping.csv"), ["step_unique_id"])
    return set(table.parsed(lambda cells: table.whole(cells["step_unique_id"])))


def _step_names(vocabulary: dict[str, str]) -> dict[int, str]:
    """Keysteps of different scenarios can share a name, and are then told apart by their ids."""
    uses = Counter(map(name_key, vocabulary.values()))
    return {
        int(step): name if uses[name_key(name)] == 1 else f"{name} ({step})"
        for step, name in vocabulary.items()
    }


def _videos(take: dict[str, Any], root: Path) -> list[tuple[Path, str, dict[str, str]]]:
    """Each colour camera's file, view and further columns. Small copies are taken where present."""
    worn = {camera["cam_id"] for camera in take["capture"]["cameras"] if camera["is_ego"]}
    folder, videos = inside(root, take["root_dir"]), []
    for camera, streams in take["frame_aligned_videos"].items():
        stream = streams.get("rgb") or streams.get("0")
        if camera in _PREVIEWS or not stream or not stream["relative_path"]:
            continue
        full = inside(folder, stream["relative_path"])
        small = folder / "frame_aligned_videos/downscaled/448" / full.name
        view = (HEAD if "rgb" in streams else HEAD_GOPRO) if camera in worn else camera
        extra = {"camera": camera, "is_ego": "yes" if camera in worn else "no"}
        videos.append((small if small.exists() else full, view, extra))
    return videos
