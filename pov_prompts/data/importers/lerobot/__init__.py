"""LeRobot data sets of formats 2 and 3, in a folder or on the Hugging Face Hub."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike
from pov_prompts._utils.progress import say
from pov_prompts.data.importers.common import inside, label_speller, laid_out_as
from pov_prompts.data.importers.lerobot.episodes import Episode, Step, list_episodes
from pov_prompts.data.importers.lerobot.files import DataSet
from pov_prompts.data.importers.lerobot.frames import has_subtasks, read_steps
from pov_prompts.data.manifest import Row, name_key
from pov_prompts.data.table import MAX_ROWS

_PREFIX = re.compile(r"observations?\.((images?|rgb)[._])?")


def read_lerobot(
    source: PathLike,
    *,
    views: Collection[str] = (),
    episodes: int | None = None,
    subtasks: bool = True,
    revision: str | None = None,
) -> list[Row]:
    """Give a row for each camera of each subtask or, in a data set with none, of each task.

    Args:
        source: The folder that holds `meta/`, or a data set on the Hub, such as `lerobot/pusht`.
            From the Hub, only the files that the rows need are downloaded, to its cache.
        views: Keep only these cameras, named without `observation.images.`.
        episodes: Keep only this many, from the first.
        subtasks: If false, rows are labelled with tasks even where there are subtasks.
        revision: A branch, tag or commit on the Hub.
    """
    data = DataSet(str(source), revision)
    with laid_out_as(data.info_path, "LeRobot's info.json"):
        cameras = _cameras(data.name, data.info["features"], views)
        chosen = list(islice(list_episodes(data, cameras), episodes or MAX_ROWS))
        splits = _splits(data.info.get("splits") or {})
    if len({episode.number for episode in chosen}) < len(chosen):
        raise InputError(f"{data.name} lists an episode's number twice, in meta/.")
    if not episodes and len(chosen) != (total := data.info.get("total_episodes", len(chosen))):
        say(f"{data.info_path} counts {total} episodes; {len(chosen):,} are listed.")

    # Every data set counts its episodes from 0, and many folders are just called `data`.
    digest = hashlib.blake2b(json.dumps(data.info).encode(), digest_size=3).hexdigest()
    prefix = f"{(data.root if data.local else Path(data.name)).name}-{digest}"
    spell, locate, rows, files = label_speller(), cache(inside), [], set()
    for episode, steps, task in _labelled(data, chosen, subtasks):
        name = f"episode_{episode.number:06d}"
        extra = {} if task is None else {"task": spell(task) or ""}
        if splits:
            extra["split"] = next((split for split, span in splits if episode.number in span), "")
        for number, step in enumerate(steps):
            for key, (file, start, end) in episode.clips.items():
                files.add(file)
                row = Row(
                    locate(data.root, file),
                    cameras[key],
                    spell(step.label),
                    start=round(start + max(step.start, 0), 6),
                    end=round(min(start + step.end, end), 6),
                    event=f"{name}:{number}" if len(steps) > 1 else name,
                    recording=f"{prefix}/{name}",
                    extra=extra,
                )
                rows.append(row)
    data.get_videos(sorted(files))
    return rows


def _labelled(
    data: DataSet, episodes: list[Episode], subtasks: bool
) -> Iterator[tuple[Episode, list[Step], str | None]]:
    """Each episode with the steps that become its rows and, if those are subtasks, its task."""
    by_frame = subtasks and has_subtasks(data)
    unsettled = [e for e in episodes if by_frame or e.tasks is None or len(e.tasks) > 1]
    found = read_steps(data, unsettled, subtasks=by_frame) if unsettled else {}
    missing = [e for e in unsettled if e.number not in found]
    if lost := [e.number for e in missing if e.tasks is None or (by_frame and not e.stages)]:
        advice = " --no-subtasks asks only for tasks." if by_frame else ""
        raise InputError(
            f"{data.name} keeps its labels in data/, which has no frames of episode "
            f"{listed(lost, 3)}. Get that folder too.{advice}"
        )
    if joined := sum(len(episode.tasks or ()) > 1 for episode in missing):
        say(f"{joined:,} episodes have several tasks but no frames in data/, so these are joined.")

    parts = {e.number: found.get(e.number, ([], []))[1] or e.stages for e in episodes}
    in_parts = subtasks and any(parts.values())
    if in_parts and (bare := sum(not steps for steps in parts.values())):
        say(f"{bare:,} episodes have no subtasks, and are left unlabelled.")
    for episode in episodes:
        tasks = _tasks(data, episode, found.get(episode.number, ([], []))[0])
        steps = [
            step
            for step in (parts[episode.number] if in_parts else tasks)
            if step.label.strip() and max(step.start, 0) + 1e-3 < min(step.end, episode.seconds)
        ]
        task = "; ".join(dict.fromkeys(step.label for step in tasks)) if in_parts else None
        yield episode, steps or [Step("")], task


def _tasks(data: DataSet, episode: Episode, by_frame: list[Step]) -> list[Step]:
    """An episode's tasks as its frames give them, or else as the list of episodes does."""
    known = set(map(name_key, episode.tasks or ()))
    if known and (odd := [step.label for step in by_frame if name_key(step.label) not in known]):
        raise InputError(
            f"{data.name} contradicts itself, as after a faulty merge: the task of episode "
            f"{episode.number} is {listed(episode.tasks or ())} in meta/, but {odd[0]!r} in data/."
        )
    return by_frame or [Step("; ".join(episode.tasks or ()))]


def _splits(splits: dict[str, str]) -> list[tuple[str, range]]:
    """Each split's episodes, if there are several. Smaller ones come first, and so win overlaps."""
    if len(splits) < 2:
        return []
    spans = {}
    for name, text in splits.items():
        if not (ends := re.fullmatch(r"(\d*):(\d*)", str(text).replace(" ", ""))):
            raise ValueError(f"the split {name!r} is {text!r}, not a range such as '0:50'")
        spans[name] = range(int(ends[1] or 0), int(ends[2] or MAX_ROWS))
    return sorted(spans.items(), key=lambda split: len(split[1]))


def _cameras(name: str, features: dict[str, Any], views: Collection[str]) -> dict[str, str]:
    """Each video key's view name: the key without its prefix, unless two would then be equal."""
    keys = [key for key, feature in features.items() if feature["dtype"] == "video"]
    images = (k for k, feature in features.items() if feature["dtype"] == "image" or "images." in k)
    stills = [key for key in images if key not in keys]
    advice = f"{listed(stills)} are not stored as video. LeRobot can convert pictures to it."
    if not keys:
        raise InputError(f"{name} has no videos. {advice if stills else ''}".strip())
    if stills:
        say(f"Left out: {advice}")
    short = [_PREFIX.sub("", key, count=1) or key for key in keys]
    cameras = dict(zip(keys, short if len(set(short)) == len(keys) else keys, strict=True))
    if unknown := sorted(set(views).difference(cameras.values())):
        raise InputError(
            f"{name} has no view {listed(unknown)}. Its views are {listed(cameras.values())}."
        )
    if views:
        return {key: view for key, view in cameras.items() if view in views}
    if depth := [cameras.pop(key) for key in keys if _is_depth(features[key])]:
        if not cameras:
            raise InputError(f"{name} has only depth maps, and no pictures: {listed(depth)}.")
        say(f"Left out: {listed(depth)} hold depth maps, and not pictures.")
    return cameras


def _is_depth(feature: dict[str, Any]) -> bool:
    details = (feature.get("info") or {}) | (feature.get("video_info") or {})
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))
