"""Splitting rows so that no moment lands on both sides."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence

from pov_prompts._utils.errors import InputError
from pov_prompts.data.leaks import inner_span
from pov_prompts.data.manifest import Row


def split_rows(rows: Sequence[Row], fraction: float, seed: int = 0) -> tuple[list[Row], list[Row]]:
    """Return the rows to keep and about `fraction` of them to hold out, both in their old order.

    Rows that share a recording, an event or a video stay together, but one video may hold several
    named recordings, one after another. Neither side is empty.
    """
    if not 0 < fraction < 1:
        raise InputError(f"The share to hold out must be between 0 and 1, not {fraction}.")
    groups = _groups(rows)
    if len(groups) < 2:
        raise InputError("These rows cannot be split: they all share a recording, event or video.")
    random.Random(seed).shuffle(groups)
    held = set(groups[0])
    for group in groups[1:]:
        size = len(held) + len(group)
        if size - len(group) / 2 <= fraction * len(rows) and size < len(rows):
            held.update(group)
    kept = [row for index, row in enumerate(rows) if index not in held]
    return kept, [rows[index] for index in sorted(held)]


def _groups(rows: Sequence[Row]) -> list[list[int]]:
    """The indices of rows that are linked, directly or through others."""
    parents = list(range(len(rows)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    for index, other in _links(rows):
        parents[root(index)] = root(other)
    groups = defaultdict(list)
    for index in range(len(rows)):
        groups[root(index)].append(index)
    return list(groups.values())


def _links(rows: Sequence[Row]) -> Iterator[tuple[int, int]]:
    """Pairs of rows that `find_leaks` would name if they were on different sides."""
    sharing: dict[tuple[str, Hashable], list[int]] = defaultdict(list)
    for index, row in enumerate(rows):
        for kind in ("recording", "event", "video"):
            if name := getattr(row, kind):
                sharing[kind, name].append(index)
    for (kind, _), members in sharing.items():
        if kind == "recording" or not all(rows[index].recording for index in members):
            yield from ((index, members[0]) for index in members)
        elif kind == "video":
            reach, longest = 0.0, members[0]
            for (start, end), index in sorted((inner_span(rows[i]), i) for i in members):
                if start < reach:
                    yield index, longest
                if end > reach:
                    reach, longest = end, index
