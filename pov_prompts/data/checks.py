"""Finding unreadable rows before they stop a run, and test clips that training has seen."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pov_prompts.data.boxes import check_boxes
from pov_prompts.data.frame_folder import picture_names
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.video import open_video
from pov_prompts.errors import InputError, listed
from pov_prompts.progress import track

LEAK_KINDS = ("clip", "event", "recording")
SHARED_EVENTS = "shared_events"
"""The column that is `yes` where a split shares events between training and test on purpose."""

_SAMPLE_BYTES = 16_384


@dataclass(frozen=True)
class Problem:
    """Why a row cannot be used."""

    row: Row
    cause: str

    def __str__(self) -> str:
        return self.row.locate(self.cause)


def find_problems(manifest: Manifest) -> list[Problem]:
    """The first problem of each row that has one, in row order.

    Each video is opened once and its first frame decoded; damage further in shows when it is read.
    """
    by_video = defaultdict(list)
    for row in manifest.rows:
        by_video[row.video, row.fps].append(row)
    problems = [p for rows in track(by_video.values(), "checking") for p in _video_problems(rows)]
    return sorted(problems, key=lambda problem: problem.row.line)


def _video_problems(rows: list[Row]) -> Iterator[Problem]:
    try:
        video = open_video(rows[0].video, rows[0].fps)
    except InputError as error:
        yield from (Problem(row, str(error)) for row in rows)
        return
    video.close()
    box_faults: dict[Path | None, str] = {}
    for path in filter(None, {row.boxes for row in rows}):
        try:
            check_boxes(path, video)
        except InputError as error:
            box_faults[path] = str(error)
    for row in rows:
        try:
            video.span(row.start, row.end)
        except InputError as error:
            yield Problem(row, str(error))
        else:
            if row.boxes in box_faults:
                yield Problem(row, box_faults[row.boxes])


@dataclass(frozen=True)
class Leak:
    """A row whose clip, event or recording (its `kind`), called `name`, training has seen."""

    kind: str
    name: str
    row: Row

    @property
    def by_design(self) -> bool:
        """Whether the row's benchmark means training to see its event through other cameras."""
        return self.kind != "clip" and self.row.extra.get(SHARED_EVENTS, "").lower() == "yes"


def footprint(rows: Iterable[Row]) -> dict[str, list[str]]:
    """Short hashes of the rows' clips, events and recordings, by kind, for `find_leaks`.

    A clip is known by its video's contents and its times, so it may be moved, copied or renamed.
    """
    content = cache(_content_hash)
    hashes: dict[str, set[str]] = {kind: set() for kind in LEAK_KINDS}
    for row in rows:
        for kind, identity in _identities(row, content):
            hashes[kind].add(identity)
    return {kind: sorted(found) for kind, found in hashes.items()}


def find_leaks(footprint: Mapping[str, Sequence[str]], rows: Iterable[Row]) -> list[Leak]:
    """The rows that share a clip, event or recording with `footprint`, each by its closest kind."""
    content = cache(_content_hash)
    seen = {kind: set(footprint.get(kind, ())) for kind in LEAK_KINDS}
    leaks = []
    for row in rows:
        for kind, identity in _identities(row, content):
            if identity in seen[kind]:
                name = row.name if kind == "clip" else getattr(row, kind) or row.name
                leaks.append(Leak(kind, name, row))
                break
    return leaks


def describe_leaks(leaks: Sequence[Leak]) -> list[str]:
    """One sentence for each kind of leak, with examples."""
    phrases = {
        "clip": "the same footage as a training clip",
        "event": "from an event that training saw, through another camera or cut",
        "recording": "from a recording that training saw part of",
    }
    sentences = []
    for kind, phrase in phrases.items():
        if names := [leak.name for leak in leaks if leak.kind == kind]:
            subject = "1 clip is" if len(names) == 1 else f"{len(names):,} clips are"
            meant = all(leak.by_design for leak in leaks if leak.kind == kind)
            note = ", as this benchmark's split intends" if meant else ""
            sentences.append(f"{subject} {phrase}{note}: {listed(dict.fromkeys(names), 3)}.")
    return sentences


def _identities(row: Row, content: Callable[[Path], str | None]) -> Iterator[tuple[str, str]]:
    video = content(row.video)
    clip = video and f"{video} {row.start or 0:.3f} {row.end or 0:.3f}"
    # Any other cut of the same video is from the same recording, whatever the manifest says.
    for kind, name in zip(
        (*LEAK_KINDS, "recording"), (clip, row.event, row.recording, video), strict=True
    ):
        if name:
            yield kind, hashlib.blake2b(name.encode(), digest_size=8).hexdigest()


def _content_hash(path: Path) -> str | None:
    """Hash the size and the start, middle and end. `None` if the video cannot be read."""
    digest = hashlib.blake2b(digest_size=16)
    try:
        if path.is_dir():
            names = picture_names(path)
            samples = [path / names[index] for index in (0, len(names) // 2, -1)]
            digest.update(repr([len(names), *map(_content_hash, samples)]).encode())
        else:
            size = path.stat().st_size
            digest.update(str(size).encode())
            with path.open("rb") as file:
                for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    except (OSError, InputError):
        return None
    return digest.hexdigest()
