"""The list of episodes in a LeRobot data set's `meta/`."""

import math
from collections.abc import Callable, Collection, Iterator
from functools import cache
from typing import Any, NamedTuple

from pov_prompts._utils.errors import InputError
from pov_prompts.data.importers.lerobot.files import DataSet, parse_records
from pov_prompts.data.video.timing import OVERRUN

VALIDITY_MARK = "valid"
"""GR00T lists this among an episode's tasks, to say that the episode was checked."""

Clips = dict[str, tuple[str, float, float]]
"""Each camera's file, with the start and the end in it."""


class Step(NamedTuple):
    """A labelled part of an episode, in seconds from the episode's start."""

    label: str
    start: float = 0.0
    end: float = math.inf


class Episode(NamedTuple):
    """An entry in the list.

    Attributes:
        tasks: Its sentences, or None if the list does not give them.
        stages: The subtasks that the list itself gives, as SARM's annotator writes them.
        table: The file in `data/` that is said to hold its frames.
    """

    number: int
    tasks: list[str] | None
    stages: list[Step]
    clips: Clips
    table: str | None

    @property
    def seconds(self) -> float:
        return min(end - start for _, start, end in self.clips.values())


def list_episodes(data: DataSet, keys: Collection[str]) -> Iterator[Episode]:
    """The episodes in order, with the clips of the cameras that have these `keys`."""
    version, fps = data.info["codebase_version"], float(data.info["fps"])
    if not 0 < fps < math.inf:
        raise ValueError("'fps' must be above 0")
    if version.partition(".")[0] == "v2":
        paths, place = [data.root / "meta/episodes.jsonl"], _format_2(data, keys, fps)
    elif version.partition(".")[0] == "v3":
        paths, place = sorted(data.root.glob("meta/episodes/*/*.parquet")), _format_3(data, keys)
    else:
        raise InputError(f"{data.name} has LeRobot format {version!r}. Formats 2 and 3 are read.")
    if not paths:
        raise InputError(f"{data.root} has no list of episodes in meta/episodes/.")

    def parse(entry: dict[str, Any]) -> Episode:
        number, (clips, table) = int(entry["episode_index"]), place(entry)
        for key, (_, start, end) in clips.items():
            if not 0 <= start < end < math.inf:
                raise ValueError(f"episode {number} lasts from {start} s to {end} s")
            if entry.get("length"):
                require_length(data, number, entry["length"], end - start, f"its video {key!r}")
        return Episode(number, _tasks(entry.get("tasks")), _stages(entry), clips, table)

    for path in paths:
        yield from parse_records(
            path, "LeRobot's list of episodes", parse, lambda name: not name.startswith("stats/")
        )


def require_length(data: DataSet, number: int, frames: int, seconds: float, video: str) -> None:
    """Raise unless an episode's count of frames agrees with how long its `video` lasts."""
    expected = frames / float(data.info["fps"])
    if abs(expected - seconds) > OVERRUN:
        raise InputError(
            f"{data.name} contradicts itself, as after a faulty merge: episode {number} has "
            f"{frames:,} frames, or {expected:g} s, but {video} lasts {seconds:g} s."
        )


_Place = Callable[[dict[str, Any]], tuple[Clips, str | None]]
"""Gives an entry's clips and its table of frames."""


def _format_2(data: DataSet, keys: Collection[str], fps: float) -> _Place:
    """Each episode has a file for each camera."""
    video, per_chunk = data.filler("video_path"), int(data.info["chunks_size"])
    table = data.filler("data_path") if data.info.get("data_path") else None
    if per_chunk < 1:
        raise ValueError("'chunks_size' must be above 0")

    def place(entry: dict[str, Any]) -> tuple[Clips, str | None]:
        number, end = int(entry["episode_index"]), float(entry["length"]) / fps
        names = dict.fromkeys(("episode_chunk", "chunk_index"), number // per_chunk)
        names["episode_index"] = number
        clips = {key: (video(video_key=key, **names), 0.0, end) for key in keys}
        return clips, table(**names) if table else None

    return place


def _format_3(data: DataSet, keys: Collection[str]) -> _Place:
    """Episodes are concatenated into shared files, at different times for each camera."""
    video = cache(data.filler("video_path"))
    table = cache(data.filler("data_path")) if data.info.get("data_path") else None

    def file(entry: dict[str, Any], folder: str) -> dict[str, int]:
        return {name: int(entry[f"{folder}/{name}"]) for name in ("chunk_index", "file_index")}

    def place(entry: dict[str, Any]) -> tuple[Clips, str | None]:
        clips = {
            key: (
                video(video_key=key, **file(entry, f"videos/{key}")),
                entry[f"videos/{key}/from_timestamp"],
                entry[f"videos/{key}/to_timestamp"],
            )
            for key in keys
        }
        return clips, table(**file(entry, "data")) if table and "data/file_index" in entry else None

    return place


def _tasks(cell: Any) -> list[str] | None:
    tasks = [cell] if isinstance(cell, str) else cell
    if tasks is None or not all(isinstance(task, str) for task in tasks):
        return None
    return sorted({text for task in tasks if (text := without_mark(task))})


def without_mark(task: str) -> str:
    """A task's sentence, or nothing for the validity mark."""
    return "" if task.strip().lower() == VALIDITY_MARK else task.strip()


def _stages(entry: dict[str, Any]) -> list[Step]:
    for prefix in ("sparse_subtask", "subtask", "dense_subtask"):
        names = entry.get(f"{prefix}_names")
        if names and names != ["task"]:  # That stands for an episode with no stages.
            times = (map(float, entry[f"{prefix}_{side}_times"]) for side in ("start", "end"))
            return [Step(*cells) for cells in zip(map(str, names), *times, strict=True)]
    return []
