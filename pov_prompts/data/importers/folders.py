"""Clips whose paths say what they are, such as `view/label/clip`."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.progress import say
from pov_prompts.data.manifest import COLUMNS, Row
from pov_prompts.data.video.timing import VIDEOS

PATTERN = "{view}/{label}/{clip}"
MOST_FIELDS = 5
"""In one folder or file name. The ways to match a name grow with this power of its length."""

_FIELDS = ("view", "label", "verb", "noun", "event", "recording", "clip")
_BLANK = re.compile(r"(\{[a-z][a-z0-9_]*\}|\*)")

Fields = dict[str, str]


def read_folders(
    root: Path,
    pattern: str = PATTERN,
    *,
    synchronized: bool = False,
    views: Collection[str] = (),
) -> list[Row]:
    """Give a row for each video file or folder of frames whose path from `root` fits `pattern`.

    Args:
        pattern: `{view}`, `{label}`, `{verb}`, `{noun}` and `{recording}` fill those columns, and
            other names make further ones. `{clip}` and `*` match anything. With no ending such as
            `.mp4`, any video or folder fits.
        synchronized: Clips that differ only in `{view}` and `*` show the same moment. `{event}` in
            the pattern says so too.
        views: The cameras to keep. They settle names that could be split in more than one way.
    """
    pattern = pattern.replace("\\", "/").removeprefix("./").removesuffix(".*").strip("/")
    _check(pattern)
    pattern, ending = _split_ending(pattern)
    names, others = {}, []
    for name, is_folder in _walk(root, pattern.count("/") + 1):
        stem, suffix = (name, "") if is_folder else _split_ending(name)
        if suffix.lower() in ([ending.lower()] if ending else VIDEOS) or (is_folder and not ending):
            names[name] = stem
        else:
            others.append(name)
    found = _read_names(names, pattern, views)
    if not found:
        present = f" It has {listed([*names, *others], 3)}." if names or others else ""
        of_views = f" for the views {listed(views)}" if views else ""
        raise InputError(f"{root} has no clips at {pattern}{ending}{of_views}.{present}")
    if others := others + [name for name in names if name not in found and not views]:
        say(f"Left out {len(others):,} files that are not {pattern}{ending}: {listed(others, 3)}.")
    synchronized = synchronized or "{event}" in pattern
    if synchronized and "*" in pattern:
        first: dict[tuple[str, ...], str] = {}
        for name, fields in found.items():
            if (twin := first.setdefault(tuple(fields.values()), name)) != name:
                raise InputError(
                    f"{twin!r} and {name!r} would be one event from one camera. Put {{clip}} in "
                    "place of the * that tells them apart."
                )
    return [_row(root, name, fields, synchronized) for name, fields in found.items()]


def _split_ending(name: str) -> tuple[str, str]:
    stem, dot, ending = name.rpartition(".")
    return (stem, dot + ending) if dot and ending.isalnum() else (name, "")


def _check(pattern: str) -> None:
    parts = _BLANK.split(pattern)
    fields = {blank.strip("{}") for blank in parts[1::2]}
    faults = {
        "has a brace that is not part of a lower-case {name}": re.search(
            "[{}]", "".join(parts[::2])
        ),
        "needs {view}, the camera's name": "view" not in fields,
        "needs something between each field and the next": "" in parts[2:-1:2],
        "needs both {verb} and {noun}, or neither": len(fields & {"verb", "noun"}) == 1,
        "cannot fill a column of times or paths": fields.intersection(COLUMNS).difference(_FIELDS),
        f"has more than {MOST_FIELDS} fields in one name": any(
            len(_BLANK.findall(name)) > MOST_FIELDS for name in pattern.split("/")
        ),
    }
    for fault, present in faults.items():
        if present:
            example = "{label}/{event}_{view}.mp4"
            raise InputError(f"The pattern {pattern!r} {fault}. Here is one: {example}")


def _walk(folder: str | Path, depth: int, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """The names of all that is `depth` deep and of the files above, and which are folders."""
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if entry.name.startswith((".", "__MACOSX")):
            continue
        if depth > 1 and entry.is_dir():
            yield from _walk(entry.path, depth - 1, f"{prefix}{entry.name}/")
        else:
            yield prefix + entry.name, entry.is_dir()


def _expression(pattern: str, views: Collection[str], repeat: str) -> re.Pattern[str]:
    pieces, seen = [], set()
    for number, part in enumerate(_BLANK.split(pattern)):
        name = part.strip("{}")
        if number % 2 == 0:
            pieces.append(re.escape(part))
        elif part == "*":
            pieces.append(f"[^/]{repeat.replace('+', '*')}")
        elif name in seen:
            pieces.append(f"(?P={name})")
        else:
            seen.add(name)
            choices = "|".join(map(re.escape, views)) if name == "view" else ""
            pieces.append(f"(?P<{name}>{choices or '[^/]' + repeat})")
    return re.compile("".join(pieces))


def _readings(
    names: dict[str, str], pattern: str, views: Collection[str]
) -> dict[str, list[Fields]]:
    """Each name that fits, split as late and as early as it can be."""
    late, early = (_expression(pattern, views, repeat) for repeat in ("+", "+?"))
    matches = {name: (late.fullmatch(stem), early.fullmatch(stem)) for name, stem in names.items()}
    return {name: [a.groupdict(), b.groupdict()] for name, (a, b) in matches.items() if a and b}


def _read_names(names: dict[str, str], pattern: str, views: Collection[str]) -> dict[str, Fields]:
    """`take_01_front` fits `{event}_{view}` in two ways.

    The shorter views are taken if they make sense: most clips then have all of several cameras.
    """
    readings = _readings(names, pattern, views)
    unclear = next((name for name, (a, b) in readings.items() if a != b), None)
    if unclear is None:
        return {name: fields for name, (fields, _) in readings.items()}
    if not views:
        shorter = {min((a["view"], b["view"]), key=len) for a, b in readings.values()}
        found = _read_names(names, pattern, shorter)
        cameras = Counter(_moment(fields) for fields in found.values())
        if len(shorter) > 1 and 2 * sum(n == len(shorter) for n in cameras.values()) > len(cameras):
            return found
    one, other = (listed(f"{k}={v}" for k, v in fields.items()) for fields in readings[unclear])
    raise InputError(
        f"{unclear!r} could be {one}, or {other}. Name the cameras with --views, or give the "
        "pattern a field for each part of the name."
    )


def _moment(fields: Fields) -> str:
    return "/".join(value for name, value in fields.items() if name != "view")


def _row(root: Path, name: str, fields: Fields, synchronized: bool) -> Row:
    """Numbers start again in each folder, so an event is named after all its fields."""
    return Row(
        root / name,
        fields["view"],
        fields.get("label"),
        fields.get("verb"),
        fields.get("noun"),
        event=f"{root.name}/{_moment(fields)}" if synchronized else None,
        recording=fields.get("recording"),
        extra={key: value for key, value in fields.items() if key not in _FIELDS},
    )
