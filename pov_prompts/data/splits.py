"""Splitting rows so that no moment lands on both sides."""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from pov_prompts._utils.errors import InputError, listed
from pov_prompts._utils.files import PathLike, new_files
from pov_prompts.data.leaks import inner_span
from pov_prompts.data.manifest import COLUMNS, Row, name_key, write_manifest

SPLIT = "split"
"""The column in which a data set names each row's side."""

TEST_SHARE = 0.2


def column_values(rows: Sequence[Row], column: str) -> list[Hashable]:
    """Each row's cell in a column that every row must fill.

    Events are told apart by recording. In the user's own columns, case and spaces do not count.
    """
    name = column.strip().lower()
    attribute = "moment" if name == "event" else name
    values = [
        getattr(row, attribute) if name in COLUMNS else name_key(row.extra.get(name, ""))
        for row in rows
    ]
    empty = [row for row, value in zip(rows, values, strict=True) if value in (None, "")]
    if empty and len(empty) == len(rows):
        filled = [n for n in COLUMNS if getattr(rows[0], n)] + list(rows[0].extra)
        raise InputError(
            f"{rows[0].source or 'The manifest'} has nothing in a column {column!r}. It has "
            f"{listed(filled, 30)}."
        )
    if empty:
        raise InputError(empty[0].locate(f"the {column!r} cell is empty, so it is in no group."))
    return values


def split_rows(
    rows: Sequence[Row], fraction: float, seed: int = 0, *, by: str | None = None
) -> tuple[list[Row], list[Row]]:
    """Return the rows to keep and about `fraction` of them to hold out, both in their old order.

    Rows that share a recording, an event or a video stay together, but one video may hold several
    named recordings, one after another. Neither side is empty. Classes are held out in proportion.
    Where it can, each class is on both sides, even if that takes up to twice `fraction`.

    Args:
        by: A column whose groups stay together in place of recordings, such as `person`. Events
            and overlapping clips still do.
    """
    if not 0 < fraction < 1:
        raise InputError(f"The share to hold out must be between 0 and 1, not {fraction}.")
    groups = _groups(rows, by)
    if len(groups) < 2:
        raise InputError(
            f"{rows[0].source if rows and rows[0].source else 'These rows'} cannot be split: all "
            f"rows are linked by their {by or 'recording'}, event or video. Choose another column."
        )
    groups = _stratified(rows, groups, random.Random(seed))
    held = _held_out(rows, groups, max(fraction * len(rows), min(map(len, groups))))
    kept = [row for index, row in enumerate(rows) if index not in held]
    return kept, [rows[index] for index in sorted(held)]


def _stratified(
    rows: Sequence[Row], groups: list[list[int]], draw: random.Random
) -> list[list[int]]:
    """Shuffle the groups so that each class is spread evenly through the order.

    A group counts as its commonest class.
    """
    draw.shuffle(groups)
    by_class = defaultdict(list)
    for group in groups:
        by_class[Counter(rows[index].label for index in group).most_common(1)[0][0]].append(group)
    places = [
        ((rank + draw.random()) / len(members), group)
        for members in by_class.values()
        for rank, group in enumerate(members)
    ]
    return [group for _, group in sorted(places)]


def _held_out(rows: Sequence[Row], groups: list[list[int]], wanted: float) -> set[int]:
    """The rows of whole groups, about `wanted` of them, taken in the order given."""
    classes = [{rows[index].label for index in group} - {None} for group in groups]
    total = Counter(label for labels in classes for label in labels)
    left, held = total.copy(), set[int]()

    def take(limit: float, *, new_classes: bool = False, last_of_class: bool = False) -> None:
        for group, labels in zip(groups, classes, strict=True):
            size = len(held) + len(group)
            fits = (size if new_classes else size - len(group) / 2) <= limit
            if group[0] in held or not fits or size == len(rows):
                continue
            is_needed = not new_classes or any(left[label] == total[label] for label in labels)
            if is_needed and (last_of_class or all(left[label] > 1 for label in labels)):
                held.update(group)
                left.subtract(labels)

    take(2 * wanted, new_classes=True)
    take(wanted)
    if not held:  # Every group has a class that no other has.
        take(wanted, last_of_class=True)
    return held


def _named_splits(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows by their `split` cell. Those whose cell is empty are on no side."""
    sides, events = defaultdict(list), dict[Hashable, str]()
    for row in rows:
        if not (name := row.extra.get(SPLIT, "").lower()):
            continue
        if not re.fullmatch(r"\w[\w .-]{0,99}", name):
            raise InputError(row.locate(f"the split {name!r} cannot name a file. Rename it."))
        if row.moment and (first := events.setdefault(row.moment, name)) != name:
            raise InputError(row.locate(f"event {row.event!r} is in both {first!r} and {name!r}."))
        sides[name].append(row)
    return dict(sides)


def split_manifest(
    rows: Sequence[Row],
    *,
    test: float | None = None,
    val: float | None = None,
    by: str | None = None,
    seed: int = 0,
) -> dict[str, list[Row]]:
    """The rows of `train`, `test` and perhaps `val`, as `split_rows` draws them.

    If a `split` column names several sides, those are given instead, unless `test`, `val` or `by`
    asks for a new draw.

    Args:
        test: The share of all rows to test on. By default, a fifth.
        val: The share to validate on. By default, none.
    """
    draws = not (test is None and val is None and (by or SPLIT).lower() == SPLIT)
    if not draws and len(sides := _named_splits(rows)) > 1:
        return sides
    test = TEST_SHARE if test is None else test
    if val and not 0 < val < 1 - test:
        raise InputError(
            f"The shares {test} and {val} must be above 0, and leave some to train on."
        )
    train, held = split_rows(rows, test, seed, by=by)
    sides = {"train": train, "test": held}
    if val:
        sides["train"], sides["val"] = split_rows(train, val / (1 - test), seed, by=by)
    return {
        name: [replace(r, extra={**r.extra, SPLIT: name}) if SPLIT in r.extra else r for r in side]
        for name, side in sides.items()
    }


def write_splits(
    folder: PathLike, sides: Mapping[str, Sequence[Row]], *, overwrite: bool = False
) -> None:
    """Write each side as `NAME.csv`, all of them or none. Paths start at `folder`."""
    with new_files(folder, [f"{name}.csv" for name in sides], overwrite=overwrite) as staging:
        for name, rows in sides.items():
            # Paths in a manifest are relative to its folder, so write it in the final folder and
            # then move it to staging.
            written = Path(folder, f".{staging.name}.csv")
            write_manifest(written, rows)
            written.replace(staging / f"{name}.csv")


def _groups(rows: Sequence[Row], by: str | None) -> list[list[int]]:
    """The indices of rows that are linked, directly or through others."""
    parents = list(range(len(rows)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, other in _links(rows, by):
        parents[root(index)] = root(other)
    groups = defaultdict(list)
    for index in range(len(rows)):
        groups[root(index)].append(index)
    return list(groups.values())


def _links(rows: Sequence[Row], by: str | None) -> Iterator[tuple[int, int]]:
    """Pairs of rows that stay together. Without `by`, those that `find_leaks` would name."""
    takes = column_values(rows, by) if by else [row.recording for row in rows]
    sharing: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
    for index, (row, take) in enumerate(zip(rows, takes, strict=True)):
        for key in (
            ("take", take),
            ("event", row.moment if by else row.event),
            ("video", row.video),
        ):
            if key[1] is not None:
                sharing[key].append(index)
    for (kind, _), members in sharing.items():
        if kind == "take" or (by and kind == "event") or any(takes[i] is None for i in members):
            yield from ((index, members[0]) for index in members)
        elif kind == "video":
            reach, longest = 0.0, members[0]
            for (start, end), index in sorted((inner_span(rows[i]), i) for i in members):
                if start < reach:
                    yield index, longest
                if end > reach:
                    reach, longest = end, index
