"""Checking that rows which share an event do show the same moment."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from pov_prompts._utils.errors import InputError
from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.clocks import Recording, synchronise
from pov_prompts.data.sync.takes import NOTICEABLE
from pov_prompts.data.video.opening import open_row

SHORTEST = 8.0
"""Videos of fewer seconds cannot be synchronised."""

REACH = 60.0
"""Seconds that are read on either side of the pair that is checked."""

SAMPLE = 8
"""How many are checked of the pairs of videos that share just one event."""


def check_pairs(rows: Sequence[Row], teachers: Sequence[Row]) -> None:
    """Raise if sound or motion shows that rows of one event are out of step with their teachers.

    For each two videos, the footage around their middle event is synchronised. They pass if there
    is no telling, or if they are apart by under a quarter of a row (and from 0.5 to 2 seconds).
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
        row, teacher = sorted(pairs, key=lambda pair: pair[0].start or 0)[len(pairs) // 2]
        if not ((ours := around(row)) and (theirs := around(teacher))):
            continue
        if clock := synchronise([ours, theirs])[1]:
            start, length = row.start or 0, (row.end or ours.end) - (row.start or 0)
            stated = teacher.start or 0
            gap = clock.shared(stated) - start
            if abs(gap) > np.clip(length / 4, NOTICEABLE, 2):
                raise InputError(
                    row.locate(
                        f"the rows of event {row.event!r} are {abs(gap):.1f} s apart, so they are "
                        f"no pair. By {clock.cue}, {start:g} s in {row.name} is "
                        f"{clock.own(start):.2f} s in {teacher.name}, not {stated:g} s. "
                        "Correct the times (`pov-prompts sync` gives the offsets), or give the "
                        "videos as NAME=VIDEO in place of the manifest."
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
