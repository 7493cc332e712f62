"""Tasks and subtasks from a LeRobot data set's `data/`, which has a row for each frame."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import count, groupby
from pathlib import Path
from typing import Any

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts.data.importers.common import first_present, inside, look_up
from pov_prompts.data.importers.lerobot.episodes import Episode, Step, require_length, without_mark
from pov_prompts.data.importers.lerobot.files import DataSet, open_parquet, parse_records

LANGUAGE = "language_persistent"
"""The column in which every frame repeats all of its episode's timed sentences."""

MOST_NAMED_TABLES = 200
"""If more tables than this are needed from the Hub, all are downloaded by one pattern."""

_KINDS = ("task", "subtask")


@dataclass
class _Frames:
    """An episode's length, its `[index, frames]` runs of each kind, and its timed subtasks."""

    length: int = 0
    runs: dict[str, list[list[int]]] = field(default_factory=lambda: defaultdict(list))
    spoken: list[tuple[float, str]] = field(default_factory=list)


def has_subtasks(data: DataSet) -> bool:
    """Whether the tables of frames may label subtasks."""
    declared = not {"subtask_index", LANGUAGE}.isdisjoint(data.info["features"])
    return declared or _names_file(data, "subtask").exists()


def read_steps(
    data: DataSet, episodes: Collection[Episode], *, subtasks: bool
) -> dict[int, tuple[list[Step], list[Step]]]:
    """The tasks and the subtasks of each of the `episodes` whose frames are found, by number."""
    found, fps = _find_frames(data, episodes, subtasks), float(data.info["fps"])
    names = cache(lambda kind: _names(data, kind))

    def steps(frames: _Frames, kind: str) -> Iterator[Step]:
        first = 0
        for index, length in frames.runs[kind]:
            if index >= 0:  # Frames with no label have -1.
                label = look_up(names(kind), index, f"a {kind} in {_names_file(data, kind)}")
                yield Step(label, first / fps, (first + length) / fps)
            first += length

    def spoken(frames: _Frames) -> list[Step]:
        """Subtasks from timed sentences. Each starts at the first frame at or after its time.

        The times are float32, so they may be slightly late.
        """
        starts = [math.ceil(time * fps - 0.01) / fps for time, _ in frames.spoken]
        spans = zip(frames.spoken, starts, [*starts[1:], math.inf], strict=False)
        return [Step(label, start, end) for (_, label), start, end in spans]

    result = {}
    for episode in episodes:
        if frames := found.get(episode.number):
            require_length(data, episode.number, frames.length, episode.seconds, "its video")
            tasks = [step for step in steps(frames, "task") if without_mark(step.label)]
            result[episode.number] = tasks, spoken(frames) or list(steps(frames, "subtask"))
    return result


def _find_frames(
    data: DataSet, episodes: Collection[Episode], subtasks: bool
) -> dict[int, _Frames]:
    """Read each episode from the table that `meta/` names, or else search them all."""
    found: dict[int, _Frames] = defaultdict(_Frames)
    named = sorted({episode.table for episode in episodes if episode.table})
    done: set[Path] = set()

    def read(paths: list[Path]) -> None:
        for path in paths:
            if path not in done and path.is_file():
                done.add(path)
                _read_table(path, found, subtasks)

    if 0 < len(named) <= MOST_NAMED_TABLES or data.local:
        paths = [inside(data.root, name) for name in named]
        data.get_tables(named)
        read(paths)
    if any(episode.number not in found for episode in episodes):
        data.get_tables(["data/*.parquet"])
        read(sorted(data.root.glob("data/**/*.parquet")))
    return found


def _read_table(path: Path, found: dict[int, _Frames], subtasks: bool) -> None:
    wanted = ["task_index", *(["subtask_index", LANGUAGE] if subtasks else [])]
    with open_parquet(path, "a LeRobot table of frames") as table:
        present = [name for name in wanted if name in table.schema_arrow.names]
        for batch in table.iter_batches(4096, columns=["episode_index", *present]):
            indices = {k: _numbers(batch[f"{k}_index"]) for k in _KINDS if f"{k}_index" in present}
            first = 0
            for number, length in _runs(_numbers(batch["episode_index"])):
                frames = found[number]
                if LANGUAGE in present and not frames.length:
                    rows = batch[LANGUAGE][first].as_py() or ()
                    timed = (row for row in rows if row["style"] == "subtask")
                    frames.spoken = sorted((r["timestamp"], r["content"] or "") for r in timed)
                for kind, values in indices.items():
                    runs = frames.runs[kind]
                    for index, more in _runs(values[first : first + length]):
                        if runs and runs[-1][0] == index:  # It goes on from the last batch.
                            runs[-1][1] += more
                        else:
                            runs.append([index, more])
                frames.length += length
                first += length


def _numbers(column: Any) -> list[int]:
    """A column of indices, with -1 for none. Some writers put each in a list of its own."""
    cells = np.array(column.to_pylist(), float).reshape(len(column))
    return np.nan_to_num(cells, nan=-1).astype(int).tolist()


def _runs(values: list[int]) -> Iterator[tuple[int, int]]:
    return ((value, len(list(run))) for value, run in groupby(values))


def _names_file(data: DataSet, kind: str) -> Path:
    return first_present(*(data.root / f"meta/{kind}s.{ending}" for ending in ("parquet", "jsonl")))


def _names(data: DataSet, kind: str) -> dict[int, str]:
    """The sentence for each index. pandas may have stored them in an unnamed index column."""
    if not (path := _names_file(data, kind)).exists():
        advice = " --no-subtasks asks only for tasks." * (kind == "subtask")
        raise InputError(f"{data.name} numbers its {kind}s, but lacks meta/{path.name}.{advice}")
    position = count()

    def parse(entry: dict[str, Any]) -> tuple[int, str]:
        index = entry.get(f"{kind}_index", next(position))
        return int(index), (entry[kind if kind in entry else "__index_level_0__"] or "").strip()

    return dict(parse_records(path, f"LeRobot's list of {kind}s", parse, bool))
