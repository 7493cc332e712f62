"""Finding test clips that training has seen."""

import hashlib
import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.data.manifest import Row
from pov_prompts.data.video.frame_names import picture_names

LEAK_KINDS = ("clip", "event", "recording")
SHARED_EVENTS = "shared_events"
"""The column that is `yes` where a split shares events between training and test on purpose."""

TOUCHING = 0.05
"""Seconds by which neighbours in one file may overlap, because their times are rounded."""

_SAMPLE_BYTES = 16_384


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

    A clip is identified by its video's contents and its times, so it may be moved, copied or
    renamed. The entry `spans` holds the times that named recordings cover in each video.
    """
    content = cache(content_hash)
    found: dict[str, set[str]] = {kind: set() for kind in (*LEAK_KINDS, "spans")}
    for row in rows:
        video = content(row.video)
        for kind, stored, _ in _identities(row, video):
            found[kind].update(map(_short, stored))
        if video and row.recording:
            found["spans"].add("{} {:.3f} {:.3f}".format(_short(video), *inner_span(row)))
    return {kind: sorted(entries) for kind, entries in found.items()}


def find_leaks(footprint: Mapping[str, Sequence[str]], rows: Iterable[Row]) -> list[Leak]:
    """The rows that share a clip, event or recording with `footprint`: the first that applies."""
    content = cache(content_hash)
    seen = {kind: set(footprint.get(kind, ())) for kind in LEAK_KINDS}
    spans = _Spans(footprint.get("spans", ()))
    leaks = []
    for row in rows:
        video = content(row.video)
        for kind, _, sought in _identities(row, video):
            if not seen[kind].isdisjoint(map(_short, sought)):
                name = row.name if kind == "clip" else getattr(row, kind) or row.name
                leaks.append(Leak(kind, name, row))
                break
        else:
            if video and spans.overlap(_short(video), *inner_span(row)):
                leaks.append(Leak("recording", row.name, row))
    return leaks


def inner_span(row: Row) -> tuple[float, float]:
    """A row's start and end, moved slightly inwards so that adjacent rows do not overlap."""
    start, end = row.start or 0.0, math.inf if row.end is None else row.end
    margin = min(TOUCHING / 2, (end - start) / 4)
    return start + margin, end - margin


class _Spans:
    """A footprint's spans, sorted for searching."""

    def __init__(self, entries: Iterable[str]) -> None:
        by_video = defaultdict(list)
        for entry in entries:
            with suppress(ValueError):
                video, start, end = entry.split()
                by_video[video].append((float(start), float(end)))
        self._starts, self._reach = {}, {}
        for video, spans in by_video.items():
            self._starts[video], ends = zip(*sorted(spans), strict=True)
            self._reach[video] = list(accumulate(ends, max))

    def overlap(self, video: str, start: float, end: float) -> bool:
        earlier = bisect_left(self._starts.get(video, ()), end)
        return earlier > 0 and self._reach[video][earlier - 1] > start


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


def _identities(row: Row, video: str | None) -> Iterator[tuple[str, list[str], list[str]]]:
    """Each kind of leak, what a training row stores for it, and what a test row looks for.

    Two rows with the same event name or video are a leak, unless they name different recordings. So
    a row with a recording stores two keys: one for that recording, and one that rows without a
    recording look for. A row with no recording stores the bare name, as older footprints do.
    """
    if video:
        clip = [f"{video} {row.start or 0:.3f} {row.end or 0:.3f}"]
        yield "clip", clip, clip
    for kind, name in (("event", row.event), ("recording", video)):
        in_this, in_some = f"{row.recording}\0{name}", f"\0{name}"
        if name and row.recording:
            yield kind, [in_this, in_some], [in_this, name]
        elif name:
            yield kind, [name], [in_some, name]
    if row.recording:
        yield "recording", [row.recording], [row.recording]


def _short(name: str) -> str:
    return hashlib.blake2b(name.encode(), digest_size=8).hexdigest()


def content_hash(path: Path) -> str | None:
    """Hash the size and the start, middle and end. `None` if the video cannot be read."""
    digest = hashlib.blake2b(digest_size=16)
    try:
        if path.is_dir():
            names = picture_names(path)
            samples = [path / names[index] for index in (0, len(names) // 2, -1)]
            digest.update(repr([len(names), *map(content_hash, samples)]).encode())
        else:
            size = path.stat().st_size
            digest.update(str(size).encode())
            with path.open("rb") as file:
                for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
                    file.seek(offset)
                    digest.update(file.read(_SAMPLE_BYTES))
    except OSError, InputError:
        return None
    return digest.hexdigest()
