"""Clips whose paths say what they are, such as `view/label/clip`."""

import os
import re
from collections import Counter, defaultdict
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
_WORD_BEFORE = re.compile(r"[^\W_]+(?:[^\w/]|_)+$")
_WORD_AFTER = re.compile(r"(?:[^\w/]|_)+[^\W_]+")
_LETTER = re.compile(r"[^\W\d_]")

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
            longest_first = sorted(views, key=len, reverse=True) if name == "view" else []
            choices = "|".join(map(re.escape, longest_first))
            pieces.append(f"(?P<{name}>{choices or '[^/]' + repeat})")
    return re.compile("".join(pieces))


def _readings(
    names: dict[str, str], pattern: str, views: Collection[str]
) -> dict[str, list[re.Match[str]]]:
    """The two extreme ways to match each name that fits, the one with the shorter view first."""
    late, early = (_expression(pattern, views, repeat) for repeat in ("+", "+?"))
    matches = {name: (late.fullmatch(stem), early.fullmatch(stem)) for name, stem in names.items()}
    return {
        name: sorted((a, b), key=lambda match: len(match["view"]))
        for name, (a, b) in matches.items()
        if a and b
    }


def _read_names(names: dict[str, str], pattern: str, views: Collection[str]) -> dict[str, Fields]:
    """The fields of each name that fits. `take_01_front` fits `{event}_{view}` in two ways."""
    readings = _readings(names, pattern, views)
    for name, (short, long) in readings.items():
        if views and short["view"] != long["view"]:  # Both `wrist` and `left_wrist` are listed.
            readings[name] = _readings({name: names[name]}, pattern, [long["view"]])[name]
    unclear = [pair for pair in readings.values() if pair[0].groupdict() != pair[1].groupdict()]
    if not unclear:
        matches = {name: match for name, (match, _) in readings.items()}
        if views and (strays := _other_cameras(matches, _readings(names, pattern, ()))):
            say(
                f"Left out {len(strays):,} clips whose cameras' names seem to be longer than those "
                f"in --views: {listed(strays, 3)}."
            )
            for name in strays:
                del matches[name]
        return {name: match.groupdict() for name, match in matches.items()}
    if not views and not _may_merge_cameras(readings.values()):
        shorter = {short["view"] for short, _ in readings.values()}
        found = _read_names(names, pattern, shorter)
        cameras = Counter(_moment(fields) for fields in found.values())
        complete = sum(count == len(shorter) for count in cameras.values())
        if len(found) == len(readings) and len(shorter) > 1 and 2 * complete > len(cameras):
            return found
    one, other = (listed(f"{k}={v}" for k, v in match.groupdict().items()) for match in unclear[0])
    raise InputError(
        f"{unclear[0][0].string!r} could be {one}, or {other}. Name the cameras with --views, or "
        "give the pattern a field for each part of the name."
    )


def _around(match: re.Match[str]) -> tuple[str, str]:
    """The text before and after the view."""
    return match.string[: match.start("view")], match.string[match.end("view") :]


def _may_merge_cameras(readings: Collection[list[re.Match[str]]]) -> bool:
    """Whether the shorter views could merge cameras, such as `front_left` and `back_left`.

    They could not if the longer views differ only by a number, and the rest of the file name never
    changes. Then the number is the take's, as in `take_1_left`.
    """
    rests = defaultdict(set)
    for short, long in readings:
        before, after = _around(long)
        rests[short["view"], long["view"]].add((before.split("/")[-1], after.split("/")[0]))
    sharing = Counter(short for short, _ in rests)
    return any(
        sharing[short] > 1 and (len(seen) > 1 or _LETTER.search(long.replace(short, "", 1)))
        for (short, long), seen in rests.items()
    )


def _other_cameras(
    chosen: dict[str, re.Match[str]], everything: dict[str, list[re.Match[str]]]
) -> list[str]:
    """The names in `chosen` that belong to an unlisted camera whose name contains a listed one.

    `take1_left_wrist` matches the view `wrist`. But if there is a `take1_top` and no
    `take1_left_top`, then `left` is part of the camera's name and not of the take's.
    """
    matches = {name: short for name, (short, _) in everything.items()} | chosen
    cameras, partners, shortened = defaultdict(set), defaultdict(set), []
    for name, match in matches.items():
        before, after = _around(match)
        cameras[before, after].add(match["view"])
        if word := _WORD_BEFORE.search(before):
            partners[word[0]].add(match["view"])
            shortened.append((name, word[0], (before[: word.start()], after)))
        if word := _WORD_AFTER.match(after):
            partners[word[0]].add(match["view"])
            shortened.append((name, word[0], (before, after[word.end() :])))
    strays = (
        name
        for name, text, take in shortened
        if take in cameras and (len(partners[text]) == 1 or cameras[take] - partners[text])
    )
    return [name for name in dict.fromkeys(strays) if name in chosen]


def _moment(fields: Fields) -> str:
    return "/".join(value for name, value in fields.items() if name != "view")


def _row(root: Path, name: str, fields: Fields, synchronized: bool) -> Row:
    """A clip's row. Its event is named by all fields but the view, since clip numbers repeat."""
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
