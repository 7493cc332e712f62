"""Checking that rows which share an event do show the same moment."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.clocks import Clock, Recording, synchronise
from pov_prompts.data.sync.takes import NOTICEABLE
from pov_prompts.data.video.opening import open_row

SHORTEST = 8.0
"""Videos of fewer seconds cannot be synchronised."""

REACH = 60.0
"""Seconds that are read on either side of the pair that is checked."""

SAMPLE = 8
"""Where each event has its own video files, only this many pairs of videos are checked."""


def check_pairs(rows: Sequence[Row], teachers: Sequence[Row]) -> None:
    """Raise if sound or motion shows that rows of one event are out of step with their teachers.

    For each pair of videos, the footage around their first, middle and last events is synchronised.
    The manifest's times are accepted if that fails, or if they are off by under a quarter of the
    row's length (at least 0.5 s, at most 2 s).
    """
    by_moment, by_videos = defaultdict(list), defaultdict(list)
    for teacher in teachers:
        by_moment[teacher.moment].append(teacher)
    for row in rows:
        for teacher in by_moment[row.moment] if row.moment else ():
            if row.video != teacher.video:
                by_videos[row.video, teacher.video].append((row, teacher))
    single = [pairs for pairs in by_videos.values() if len(pairs) == 1]
    sampled = single[:: max(1, -(-len(single) // SAMPLE))]
    around = cache(_around)
    for pairs in [pairs for pairs in by_videos.values() if len(pairs) > 1] + sampled:
        pairs.sort(key=lambda pair: pair[0].start or 0)
        middle = pairs[len(pairs) // 2]
        clocks: dict[tuple[Row, Row], Clock | None] = {}
        for pair in (middle, pairs[0], pairs[-1]):
            near = abs((pair[0].start or 0) - (middle[0].start or 0)) < REACH
            if (centre := middle if near else pair) not in clocks:
                ours, theirs = map(around, centre)
                clocks[centre] = synchronise([ours, theirs])[1] if ours and theirs else None
            if clock := clocks[centre]:
                _check_pair(*pair, clock)


def _check_pair(row: Row, teacher: Row, clock: Clock) -> None:
    start, stated = row.start or 0, teacher.start or 0
    gap = abs(clock.shared(stated) - start)
    if gap > np.clip(((row.end or np.inf) - start) / 4, NOTICEABLE, 2):
        raise InputError(
            row.locate(
                f"the rows of event {row.event!r} are {gap:.1f} s apart, so they are no pair. "
                f"By {clock.cue}, {start:g} s in {row.name} is {clock.own(start):.2f} s in "
                f"{teacher.name}, not {stated:g} s. Correct the times (`pov-prompts sync` gives "
                "the offsets), or give the videos as NAME=VIDEO in place of the manifest."
            )
        )


def _around(row: Row) -> Recording | None:
    with open_row(row) as video:
        if not video.timed or video.duration < SHORTEST:
            return None
        start = row.start or 0
        return Recording(
            replace(row, start=max(0, start - REACH), end=min(video.duration, start + REACH))
        )
