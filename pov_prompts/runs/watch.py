"""Labelling cameras as they film, without falling behind them."""

import heapq
import math
import threading
from collections import deque
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from queue import Queue
from time import monotonic
from typing import NamedTuple

import torch
from torch import Tensor

from pov_prompts._utils.errors import InputError
from pov_prompts._utils.progress import say
from pov_prompts.data.video.live import Source
from pov_prompts.data.video.timing import Frame
from pov_prompts.training.appearance import CameraCheck, appearances, read_looks
from pov_prompts.training.live import Answer, Stream
from pov_prompts.training.reading import Chosen

LATE = 0.25
"""A live frame that is this many seconds late is dropped, if a newer one is waiting."""

CHECK_EVERY = 10.0
"""The seconds between checks that a source is still the camera that it is said to be."""

_WAITING = 4  # Decoded frames, for each camera.


class Seen(NamedTuple):
    """A camera's frame, and the answer if one was due."""

    camera: str | None
    frame: Frame
    answer: Answer | None


@dataclass
class _Pace:
    """Tracks how far the labelling lags behind a live camera.

    Attributes:
        offset: This machine's clock minus the camera's, when the queue was last empty.
        read: The frames that its thread has decoded; `taken` of them have left the queue.
    """

    offset: float | None = None
    read: int = 0
    taken: int = 0
    dropped: int = 0

    def is_late(self, frame: Frame) -> bool:
        self.taken, offset = self.taken + 1, monotonic() - frame.time
        if self.offset is None or self.taken == self.read:
            self.offset = offset
        return offset - self.offset > LATE


@dataclass
class _Guard:
    """Looks at a stream's window now and then, to see which camera it is from."""

    stream: Stream
    name: str
    due: float = -math.inf
    said: str = ""
    looks: deque[Tensor] = field(default_factory=lambda: deque(maxlen=3))

    def checked(self, answer: Answer) -> Answer:
        """The answer, under the view that it looks like if the stream had none."""
        stream, model = self.stream, self.stream.model
        if answer.time < self.due or not appearances(model):
            return answer
        assert model.preprocessing is not None
        self.due, clip = answer.time + CHECK_EVERY, model.preprocessing(answer.clip[None])
        self.looks.append(read_looks(model, Chosen(clip, [0]), stream.runtime))
        check = CameraCheck.of(model, torch.cat(list(self.looks)), stream.view)
        if stream.view is None and check.looks_like:
            say(f"{self.name} looks like the camera {check.looks_like!r}, so its view is used.")
            return stream.switch_to(check.looks_like, answer)
        if not check.ok and str(check) != self.said:
            say(f"{self.name}, at {answer.time:.0f} s: {check}")
        self.said = str(check)
        return answer


_Arrival = tuple[str | None, Frame, bool]
"""A camera, its frame, and whether that is late."""


def watch(
    streams: Mapping[str | None, Stream], sources: Mapping[str | None, Source]
) -> Generator[Seen]:
    """Push each camera's frames into its stream, until all the sources have ended.

    Files are read whole. A live source's late frames are stored for later windows, but are
    neither labelled nor yielded. If a source breaks, the others go on, and its error is raised at
    the end.
    """
    errors: list[Exception] = []
    is_live = any(source.is_live for source in sources.values())
    unanswered = set(sources)
    guards = {camera: _Guard(streams[camera], source.name) for camera, source in sources.items()}
    with closing((_as_they_come if is_live else _in_order)(sources, errors)) as arrivals:
        for camera, frame, late in arrivals:
            answer = streams[camera].push(frame.pixels, frame.time, answer=not late)
            if answer:
                unanswered.discard(camera)
                answer = guards[camera].checked(answer)
            if not late:
                yield Seen(camera, frame, answer)
    if errors:
        raise errors[0]
    for camera in unanswered:
        say(
            f"{sources[camera].name} got no label, since it ended within the first window of "
            f"{streams[camera].window:.3g} s. `pov-prompts predict` labels short clips."
        )


def _frames(
    camera: str | None, sources: Mapping[str | None, Source], errors: list[Exception]
) -> Generator[Frame]:
    try:
        yield from sources[camera]
    except InputError as error:
        errors.append(error)
        if len(sources) > 1:
            say(f"The camera {camera!r} has stopped: {error}")


def _in_order(sources: Mapping[str | None, Source], errors: list[Exception]) -> Generator[_Arrival]:
    def arrivals(camera: str | None) -> Iterator[_Arrival]:
        return ((camera, frame, False) for frame in _frames(camera, sources, errors))

    yield from heapq.merge(*map(arrivals, sources), key=lambda arrival: arrival[1].time)


def _as_they_come(
    sources: Mapping[str | None, Source], errors: list[Exception]
) -> Generator[_Arrival]:
    """Each source has a thread. They are daemons, since a read that waits cannot be stopped."""
    queue: Queue[tuple[str | None, Frame | None]] = Queue(_WAITING * len(sources))
    paces, stopped = {camera: _Pace() for camera in sources}, threading.Event()

    def read(camera: str | None) -> None:
        try:
            for frame in _frames(camera, sources, errors):
                paces[camera].read += 1
                queue.put((camera, frame))
                if stopped.is_set():
                    return
        except Exception as error:
            errors.append(error)
        queue.put((camera, None))

    for camera in sources:
        threading.Thread(target=read, args=(camera,), daemon=True).start()
    running = len(sources)
    try:
        while running:
            camera, frame = queue.get()
            if frame is None:
                running -= 1
                continue
            source, pace = sources[camera], paces[camera]
            late = source.is_live and pace.is_late(frame)
            pace.dropped += late
            if late and pace.dropped == 1:
                say(f"The model is slower than {source.name}, so some frames are dropped.")
            yield camera, frame, late
    finally:
        stopped.set()
        while not queue.empty():  # This frees the threads that wait for room.
            queue.get()
        for camera, pace in paces.items():
            if pace.dropped:
                say(f"Dropped {pace.dropped:,} of {pace.taken:,} frames of {sources[camera].name}.")
