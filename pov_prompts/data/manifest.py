"""The manifest: a CSV file with a row per clip."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from pathlib import Path

from pov_prompts._utils.errors import InputError, listed, printable
from pov_prompts._utils.files import PathLike, new_file
from pov_prompts._utils.progress import say
from pov_prompts.data.table import Table, write_table
from pov_prompts.data.video.timing import VIDEOS

COLUMNS = (
    "video", "view", "label", "verb", "noun", "start", "end", "fps", "event", "recording", "boxes",
)  # fmt: skip
TIMES_ADVICE = "Segments need columns 'start' and 'end', in seconds."

_START = re.compile(r"start|begin|(?<![a-z])(onset|from)(?![a-z])")
_END = re.compile(r"(?<![a-z])(end|stop|finish|offset(?![a-z])|to(?![a-z]))|end$")
_NUMERIC = re.compile(r"[\d:.,]+ ?m?s?")


@dataclass(frozen=True, slots=True)
class Row:
    """One clip.

    Attributes:
        video: A video file or a folder of frames.
        start: Seconds from the first frame; `None` is the beginning.
        end: Likewise, and not part of the clip; `None` is the end of the video.
        line: The row's line in its manifest, from 1; 0 if it has none.
        extra: The other columns, by their names in lower case.
        fps: The rate of footage that has no timestamps, such as a folder of numbered frames.
        source: The manifest that the row was read from.
    """

    video: Path
    view: str = ""
    label: str | None = None
    verb: str | None = None
    noun: str | None = None
    start: float | None = None
    end: float | None = None
    event: str | None = None
    recording: str | None = None
    boxes: Path | None = None
    line: int = field(default=0, compare=False)
    extra: Mapping[str, str] = field(default_factory=dict, hash=False)
    fps: float | None = None
    source: Path | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.label is None and self.verb and self.noun:
            object.__setattr__(self, "label", f"{self.verb} {self.noun}")

    @property
    def name(self) -> str:
        """The video's path from its manifest's folder, or else its file name; safe to share."""
        folder = self.source and self.source.parent.resolve()
        if folder and self.video.is_relative_to(folder):
            return self.video.relative_to(folder).as_posix()
        return self.video.name

    @property
    def moment(self) -> tuple[str, str] | None:
        """The key that identifies the row's event: its recording and event name. None if no event.

        Group rows by this, never by `event`, whose names may start again in each recording.
        """
        return (self.recording or "", self.event) if self.event else None

    @property
    def is_whole(self) -> bool:
        """Whether the row gives no times."""
        return self.start is None and self.end is None

    def unlabelled(self) -> Row:
        return replace(self, label=None, verb=None, noun=None)

    def locate(self, message: object) -> str:
        """Start a message with the row's place in its manifest, if it has one."""
        place = f"{self.source}, " if self.source else ""
        return f"{place}row {self.line}: {message}" if self.line else str(message)


@dataclass(frozen=True)
class Manifest:
    """The rows of a manifest file."""

    path: Path
    rows: list[Row]

    @property
    def views(self) -> list[str]:
        """The cameras' names, in order of first appearance."""
        return list(dict.fromkeys(row.view for row in self.rows))

    def select(self, views: Iterable[str]) -> Manifest:
        """Keep the rows of these views."""
        wanted = {views} if isinstance(views, str) else set(views)
        if unknown := sorted(wanted.difference(self.views)):
            raise InputError(
                f"{self.path} has no view {listed(unknown)}. Its views are {listed(self.views)}."
            )
        return Manifest(self.path, [row for row in self.rows if row.view in wanted])


def read_manifest(path: PathLike, *, require_view: bool = True) -> Manifest:
    """Read a manifest, or raise with its faulty rows. The videos are not opened."""
    manifest, faults = parse_manifest(path, require_view=require_view)
    if faults:
        more = [f"{len(faults) - 10:,} more rows have faults."] if len(faults) > 10 else []
        raise InputError("\n".join(faults[:10] + more))
    return manifest


def parse_manifest(path: PathLike, *, require_view: bool = True) -> tuple[Manifest, list[str]]:
    """Read a manifest's valid rows, and give a message for each of the others."""
    path = Path(path)
    if path.suffix.lower() in VIDEOS or path.is_dir():
        raise InputError(
            f"{path} is a {'folder' if path.is_dir() else 'video'}, but a manifest is needed here: "
            "a CSV file with a row for each clip, and the columns 'video', 'view' and 'label'. "
            "`pov-prompts import` can write one."
        )
    table = Table(path, ["video", "view"] if require_view else ["video"])
    if len(missing := [name for name in ("start", "end") if name not in table.columns]) == 1:
        raise InputError(
            f"{path} has no column {listed(missing)}. Give both 'start' and 'end' or neither."
        )
    parse = _row_parser(table, require_view)
    rows, faults = [], []
    for line, cells in table:
        try:
            rows.append(parse(line, cells))
        except InputError as error:
            faults.append(f"{path}, row {line}: {error}.")
    if not rows and not faults:
        raise InputError(f"{path} has no rows below its header.")
    _check_ignored_times(table, rows)
    _note_parted_events(rows)
    return Manifest(path, rows), faults


def time_like_columns(columns: Iterable[str]) -> tuple[list[str], list[str]]:
    """Those of these column names that sound like a start, and those that sound like an end."""
    names = [name for name in columns if name not in COLUMNS]
    return list(filter(_START.search, names)), list(filter(_END.search, names))


def _check_ignored_times(table: Table, rows: list[Row]) -> None:
    """Refuse a manifest that seems to list segments of videos, but has no `start` and `end`.

    Each segment would silently become its whole video. The sign is a video that appears in several
    rows with different labels or time-like cells. A video that appears once is accepted: it may be
    a trimmed clip whose times refer to the recording that it was cut from.
    """
    starts, _ = time_like_columns(table.columns)
    by_video = defaultdict(list)
    for row in rows:
        if row.is_whole:
            by_video[row.video].append(row)
    for first, *others in by_video.values():
        label = first.label
        for row in others:
            changed = [name for name, cell in row.extra.items() if cell != first.extra[name]]
            numbers = [name for name in changed if _NUMERIC.fullmatch(row.extra[name])]
            label = label or row.label
            if row.label not in (label, None):
                what = f"label ({listed([label, row.label])})"
            elif len(numbers) > 1 or set(changed).intersection(starts):
                what = listed(changed, 4)
            else:
                continue
            raise InputError(
                row.locate(f"{row.name} has more than one {what}, but no times. {TIMES_ADVICE}")
            )
    if starts and "start" not in table.columns:
        say(
            f"{table.path}: column {starts[0]!r} is ignored, so each clip is its whole video. "
            + TIMES_ADVICE
        )


def _note_parted_events(rows: list[Row]) -> None:
    """Warn if the cameras of one event seem to have been given different recordings by mistake.

    An event name may be reused in another recording, but then some camera has that name in both. If
    no camera does, the rows were probably meant to be one event.
    """
    by_event: dict[str, Row] = {}
    by_camera: dict[tuple[str, str], str | None] = {}
    parted = None
    for row in rows:
        if row.event:
            if by_camera.setdefault((row.event, row.view), row.recording) != row.recording:
                return
            if not parted and by_event.setdefault(row.event, row).recording != row.recording:
                parted = row
    if parted:
        say(
            parted.locate(
                f"event {parted.event!r} is also in another recording, so these are two events. "
                "Give cameras that filmed together the same 'recording'."
            )
        )


def name_key(name: str) -> str:
    """A key for comparing names that ignores case, Unicode width, spaces and invisible marks."""
    folded = "".join(unicodedata.normalize("NFKC", name).casefold().split())
    return "".join(letter for letter in folded if unicodedata.category(letter) != "Cf")


class Names(dict[str, str | None]):
    """The names in one column. Refuses control codes, and a second spelling of one name."""

    def __init__(self, column: str) -> None:
        super().__init__({"": None})
        self.column = column
        self.spellings: dict[str, str] = {}

    def __missing__(self, text: str) -> str:
        name = unicodedata.normalize("NFC", text)
        if printable(words := " ".join(name.split())) != words:
            raise InputError(f"{self.column} {name!r} holds a control character. Remove it")
        if (first := self.spellings.setdefault(name_key(name), name)) != name:
            raise InputError(
                f"{self.column} {name!r} differs from the earlier {first!r} only in letter case, "
                "letter width or spaces. Spell it one way"
            )
        self[text] = name
        return name


def _row_parser(table: Table, require_view: bool) -> Callable[[int, dict[str, str]], Row]:
    folder = table.path.parent.resolve()
    others = [name for name in table.columns if name and name not in COLUMNS]
    views, labels, verbs, nouns = map(Names, ("view", "label", "verb", "noun"))

    @cache
    def locate(text: str) -> Path:
        if "\0" in text:
            raise InputError(f"{text!r} is not a path")
        path = folder / text.replace("\\", "/")
        return Path(os.path.normpath(path)) if ".." in text else path

    def parse(line: int, cells: dict[str, str]) -> Row:
        get = cells.get
        if not cells["video"]:
            raise InputError("the 'video' cell is empty")
        if require_view and not cells["view"]:
            raise InputError("the 'view' cell is empty. Name the camera")
        label, verb, noun = get("label"), verbs[get("verb", "")], nouns[get("noun", "")]
        if not label and (verb is None) != (noun is None):
            raise InputError("an action needs a 'label', or both a 'verb' and a 'noun'")
        start = table.seconds(text) if (text := get("start")) else None
        end = table.seconds(text) if (text := get("end")) else None
        fps = table.number(text) if (text := get("fps")) else None
        if start is not None and start < 0:
            raise InputError(f"the start, {start:g} s, is negative")
        if end is not None and end <= (start or 0):
            raise InputError(f"the end, {end:g} s, is not after the start, {start or 0:g} s")
        if fps is not None and fps <= 0:
            raise InputError(f"'fps' is {fps:g}, but must be above 0")
        return Row(
            locate(cells["video"]),
            views[get("view", "")] or "",
            labels[label or (f"{verb} {noun}" if verb else "")],
            verb,
            noun,
            start,
            end,
            get("event") or None,
            get("recording") or None,
            locate(text) if (text := get("boxes")) else None,
            line,
            {name: cells[name] for name in others},
            fps,
            table.path,
        )

    return parse


def write_manifest(
    path: PathLike, rows: Iterable[Row], *, columns: Iterable[str] = (), overwrite: bool = False
) -> None:
    """Write the columns that `rows` use and any other `columns`. Paths start at the new file."""
    rows, folder = list(rows), Path(path).parent.resolve()
    wanted = ["video", *columns, *dict.fromkeys(name for row in rows for name in row.extra)]
    used = {name for name in COLUMNS if any(getattr(row, name) for row in rows)}
    if any(not row.is_whole for row in rows):
        used |= {"start", "end"}
    known = [name for name in COLUMNS if name in used or name in wanted]
    others = list(dict.fromkeys(name for name in wanted if name not in COLUMNS))

    @cache
    def relative(file: Path) -> str:
        elsewhere = file.drive not in ("", folder.drive)
        return (file if elsewhere else Path(os.path.relpath(file, folder))).as_posix()

    def text(value: object) -> str:
        return relative(value) if isinstance(value, Path) else "" if value is None else str(value)

    body = (
        [text(getattr(row, name)) for name in known] + [row.extra.get(n, "") for n in others]
        for row in rows
    )
    with new_file(path, overwrite=overwrite) as staged:
        write_table(staged, chain([known + others], body))
