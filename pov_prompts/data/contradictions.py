"""Finding rows of a manifest that contradict each other, as after a faulty merge of data sets."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from pov_prompts.data.leaks import inner_span
from pov_prompts.data.manifest import Row
from pov_prompts.data.video.timing import OVERRUN

LENGTH_SLACK = 0.2
"""The share by which an event's clips may differ in length, as when each is cut by eye."""


def shared_frames(rows: Iterable[Row]) -> list[tuple[Row, str]]:
    """The segments whose frames another recording claims too, each with the cause.

    Both rows of each overlap are returned, since either could be the wrong one.
    """
    segments = (row for row in rows if row.recording and not row.is_whole)
    found = {}
    for pair in _overlapping(segments, lambda row: row.recording):
        for row, other in (pair, pair[::-1]):
            cause = (
                f"recordings {row.recording!r} and {other.recording!r} (row {other.line}) both "
                f"claim the same frames of {row.name}. Their times or their files are wrong."
            )
            found[id(row)] = row, cause
    return list(found.values())


def find_contradictions(rows: Sequence[Row]) -> list[str]:
    """A message for each row that disagrees with another about its camera or its event."""
    found = []
    for other, row in _overlapping(rows, lambda row: row.view):
        cause = f"has the same frames of {row.name} as {other.view!r} in row {other.line}"
        found.append((row, f"view {row.view!r} {cause}."))
    events = defaultdict(list)
    for row in rows:
        if row.moment:
            events[row.moment].append(row)
    for event in events.values():
        found += _event_faults(event)
    return [row.locate(cause) for row, cause in sorted(found, key=lambda pair: pair[0].line)]


def _overlapping(rows: Iterable[Row], key: Callable[[Row], object]) -> Iterator[tuple[Row, Row]]:
    """Pairs of rows with different keys, of which the second begins inside the first."""
    by_video = defaultdict(list)
    for row in rows:
        by_video[row.video].append(row)
    for segments in by_video.values():
        latest: list[Row] = []  # The two rows that end last, with different keys.
        for row in sorted(segments, key=inner_span):
            other = next((other for other in latest if key(other) != key(row)), None)
            if other and inner_span(row)[0] < inner_span(other)[1]:
                yield other, row
            last, *rest = sorted([*latest, row], key=lambda row: -inner_span(row)[1])
            latest = [last, *[other for other in rest if key(other) != key(last)][:1]]


def _event_faults(rows: list[Row]) -> Iterator[tuple[Row, str]]:
    """Check that an event has one clip for each camera, with matching labels and lengths."""
    clips: dict[str, Row] = {}
    labels = defaultdict(set)
    for row in rows:
        if row.label:
            labels[row.view].add(row.label)
    labelled = next((row for row in rows if row.label), None)
    timed = next((row for row in rows if row.end), None)
    for row in rows:
        first = clips.setdefault(row.view, row)
        starts, ends = zip(inner_span(first), inner_span(row), strict=True)
        if first.video != row.video or max(starts) >= min(ends):
            other, fault = first, f"has a second clip from {row.view!r}; the first is"
        elif row.label and labelled and labels[row.view].isdisjoint(labels[labelled.view]):
            other, fault = labelled, f"is {row.label!r} here, but {labelled.label!r}"
        elif timed and row.end and _differ(here := _length(row), there := _length(timed)):
            other, fault = timed, f"lasts {here:g} s here, but {there:g} s"
        else:
            continue
        yield row, f"event {row.event!r} {fault} in row {other.line}."


def _length(row: Row) -> float:
    return (row.end or 0) - (row.start or 0)


def _differ(one: float, other: float) -> bool:
    return abs(one - other) > max(OVERRUN, LENGTH_SLACK * max(one, other))
