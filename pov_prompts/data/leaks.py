"""Finding test clips that training has seen."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts.data.manifest import Row
from pov_prompts.data.video.frame_folder import picture_names

LEAK_KINDS = ("clip", "event", "recording")
SHARED_EVENTS = "shared_events"
"""The column that is `yes` where a split shares events between training and test on purpose."""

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

    A clip is known by its video's contents and its times, so it may be moved, copied or renamed.
    """
    content = cache(content_hash)
    hashes: dict[str, set[str]] = {kind: set() for kind in LEAK_KINDS}
    for row in rows:
        for kind, identity in _identities(row, content):
            hashes[kind].add(identity)
    return {kind: sorted(found) for kind, found in hashes.items()}


def find_leaks(footprint: Mapping[str, Sequence[str]], rows: Iterable[Row]) -> list[Leak]:
    """The rows that share a clip, event or recording with `footprint`, each by its closest kind."""
    content = cache(content_hash)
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
    except (OSError, InputError):
        return None
    return digest.hexdigest()
