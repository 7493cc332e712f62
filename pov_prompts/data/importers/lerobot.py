"""LeRobot data sets of formats 2 and 3, in a folder or on the Hugging Face Hub."""

import hashlib
import json
import math
import re
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from pov_prompts._utils.errors import InputError, brief, listed
from pov_prompts._utils.extras import naming_extras
from pov_prompts._utils.files import MAX_CONFIG_BYTES, PathLike, read_json
from pov_prompts._utils.hub import Source
from pov_prompts._utils.progress import say, track
from pov_prompts.data.importers.common import inside, label_speller, laid_out_as
from pov_prompts.data.manifest import Row
from pov_prompts.data.table import MAX_ROWS, open_text

_PREFIX = re.compile(r"observations?\.((images?|rgb)[._])?")
_PLACEHOLDER = re.compile(r"\{(\w+)(?::(0?\d?d))?\}")
_PLACE = ("chunk_index", "file_index", "from_timestamp", "to_timestamp")


class _Episode(NamedTuple):
    """An episode's number and tasks, and each camera's file with the start and end in it."""

    number: int
    tasks: list[str]
    clips: dict[str, tuple[str, float, float]]


def read_lerobot(
    source: PathLike,
    *,
    views: Collection[str] = (),
    episodes: int | None = None,
    revision: str | None = None,
) -> list[Row]:
    """Give a row for each camera of each episode, labelled with the episode's task.

    Args:
        source: The folder that holds `meta/`, or a data set on the Hub, such as `lerobot/pusht`.
            From the Hub, `meta/` and the videos of the rows are downloaded to its cache.
        views: Keep only these cameras, named without `observation.images.`.
        episodes: Keep only this many, from the first.
        revision: A branch, tag or commit on the Hub.
    """
    name = str(source)
    local = Source(name).is_local
    root = Path(name).resolve() if local else _download_meta(name, revision)
    if not (path := root / "meta/info.json").is_file():
        raise InputError(f"{name} has no meta/info.json. Give a LeRobot data set's top folder.")
    info = read_json(path, MAX_CONFIG_BYTES)
    with laid_out_as(path, "LeRobot's info.json"):
        version = info["codebase_version"]
        if not (read := {"v2": _format_2, "v3": _format_3}.get(version.partition(".")[0])):
            raise InputError(f"{name} has LeRobot format {version!r}. Formats 2 and 3 are read.")
        cameras = _cameras(name, info["features"], views)
        listed_episodes = list(islice(read(root, info, cameras), episodes or MAX_ROWS))
    if len({episode.number for episode in listed_episodes}) < len(listed_episodes):
        raise InputError(f"{name} lists an episode's number twice, in meta/.")
    if not episodes and len(listed_episodes) != info.get("total_episodes", len(listed_episodes)):
        say(
            f"{path} counts {info['total_episodes']} episodes; {len(listed_episodes):,} are listed."
        )
    if several := sum(len(episode.tasks) > 1 for episode in listed_episodes):
        say(f"{several:,} episodes have several tasks, which are joined into one label.")

    # Every data set counts its episodes from 0, and many folders are just called `data`.
    digest = hashlib.blake2b(json.dumps(info).encode(), digest_size=3).hexdigest()
    prefix = f"{(root if local else Path(name)).name}-{digest}"
    spell, locate, rows, files = label_speller(), cache(inside), [], set()
    for number, tasks, clips in listed_episodes:
        label, event = spell("; ".join(tasks)), f"episode_{number:06d}"
        for key, (file, start, end) in clips.items():
            files.add(file)
            row = Row(
                locate(root, file),
                cameras[key],
                label,
                start=round(start, 6),
                end=round(end, 6),
                event=event,
                recording=f"{prefix}/{event}",
            )
            rows.append(row)
    if not local:
        _download(name, root.name, sorted(files))
    return rows


def _cameras(name: str, features: dict[str, Any], views: Collection[str]) -> dict[str, str]:
    """The view for each video's key: its last words, unless two keys end alike."""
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
    return {key: view for key, view in cameras.items() if not views or view in views}


def _format_2(root: Path, info: dict[str, Any], keys: Collection[str]) -> Iterator[_Episode]:
    """Each episode has a file for each camera."""
    path, fill = root / "meta/episodes.jsonl", _filler(info["video_path"])
    fps, per_chunk = float(info["fps"]), int(info["chunks_size"])
    if not (0 < fps < math.inf and per_chunk > 0):
        raise ValueError("'fps' and 'chunks_size' must be above 0")
    with open_text(path) as file:
        for line, text in enumerate(file, 1):
            if not text.strip():
                continue
            with laid_out_as(f"{path}, row {line},", "a LeRobot episode"):
                entry = json.loads(text)
                number = int(entry["episode_index"])
                place = dict.fromkeys(("episode_chunk", "chunk_index"), number // per_chunk)
                end = float(entry["length"]) / fps
                clips = {
                    k: (fill(video_key=k, episode_index=number, **place), 0.0, end) for k in keys
                }
                episode = _episode(number, entry["tasks"], clips)
            yield episode


def _format_3(root: Path, info: dict[str, Any], keys: Collection[str]) -> Iterator[_Episode]:
    """Episodes are packed into files, which each camera starts at times of its own."""
    with naming_extras():
        from pyarrow import ArrowException, parquet

    if not (paths := sorted(root.glob("meta/episodes/*/*.parquet"))):
        raise InputError(f"{root} has no list of episodes in meta/episodes/.")
    fill = cache(_filler(info["video_path"]))
    places = {key: [f"videos/{key}/{column}" for column in _PLACE] for key in keys}
    columns = ["episode_index", "tasks", *(name for names in places.values() for name in names)]
    for path in paths:
        with (
            laid_out_as(path, "LeRobot's list of episodes", ArrowException, OSError),
            parquet.ParquetFile(path) as table,
        ):
            for batch in table.iter_batches(4096, columns=columns):
                for entry in batch.to_pylist():
                    clips = {}
                    for key, names in places.items():
                        chunk, file, start, end = (entry[name] for name in names)
                        video = fill(video_key=key, chunk_index=int(chunk), file_index=int(file))
                        clips[key] = (video, start, end)
                    yield _episode(int(entry["episode_index"]), entry["tasks"], clips)


def _episode(number: int, tasks: Any, clips: dict[str, tuple[str, float, float]]) -> _Episode:
    for _, start, end in clips.values():
        if not 0 <= start < end < math.inf:
            raise ValueError(f"episode {number} lasts from {start} s to {end} s")
    sentences = map(str.strip, [tasks] if isinstance(tasks, str) else tasks or ())
    return _Episode(number, sorted(set(filter(None, sentences))), clips)


def _filler(template: str) -> Callable[..., str]:
    """`template.format`, if it has only plain names. Others could reach into the arguments."""
    if not isinstance(template, str) or "{" in _PLACEHOLDER.sub("", template):
        raise ValueError(f"'video_path' is {template!r}")
    return template.format


def _download_meta(repository: str, revision: str | None) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        folder = snapshot_download(
            repository, repo_type="dataset", revision=revision, allow_patterns="meta/*"
        )
    except (errors.HTTPError, errors.HFValidationError, OSError) as error:
        raise InputError(
            f"Could not find the folder {repository}, or get it from the Hub: {brief(error)}"
        ) from error
    return Path(folder)


def _download(repository: str, commit: str, files: Collection[str]) -> None:
    from huggingface_hub import errors, hf_hub_download

    def get(file: str) -> None:
        try:
            hf_hub_download(repository, file, repo_type="dataset", revision=commit)
        except (errors.HTTPError, OSError) as error:
            raise InputError(f"Could not get {file} from {repository}: {brief(error)}") from error

    say(f"Getting {len(files):,} videos from {repository}. --views and --episodes ask for fewer.")
    with ThreadPoolExecutor(8) as pool:
        for _ in track(pool.map(get, files), "downloading", len(files)):
            pass
