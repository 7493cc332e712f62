"""How often `sync` is right. The target is within a frame on 98% of recordings of a minute."""

import copy
import time
from collections import Counter
from itertools import combinations, product
from pathlib import Path

import av
import numpy as np
from filming import Scene, events_of, frames_of, write

from pov_prompts.data.manifest import Manifest
from pov_prompts.data.sync.clocks import Recording, synchronise
from pov_prompts.data.sync.matching import Match, match

SECONDS, LATEST_START = 70, 10


def plain_correlation(first: Recording, second: Recording) -> float:
    """The rival: the peak of the correlation of the two videos' frame differences."""
    curves = [
        np.interp(np.arange(0, one.end, 0.01), one.motion.times, one.motion.changes[0])
        for one in (first, second)
    ]
    a, b = (curve - curve.mean() for curve in curves)
    return (np.correlate(a, b, "full").argmax() - len(b) + 1) / 100


def without_cuts(recording: Recording, clips: np.ndarray) -> None:
    """Smooth over the jumps between clips, which real recordings do not have to go by."""
    inside = np.r_[True, np.diff(clips) == 0]
    for row in recording.motion.changes:
        row[:] = np.interp(np.arange(len(row)), np.flatnonzero(inside), row[inside])


def slowed(first: Recording, second: Recording, drift: float = 0.01) -> Match:
    """The match if the second camera ran slower than its file says."""
    motion = copy.copy(second.motion)
    motion.times = motion.times / (1 + drift)
    found = match(first.motion.trace(0), motion.trace(0))
    return found._replace(drift=(1 + found.drift) / (1 + drift) - 1)


def minutes(manifest: Manifest, count: int, folder: Path) -> None:
    rng, events = np.random.default_rng(0), events_of(manifest)
    halves, traces = np.array_split(rng.permutation(events), 2), ([], [])
    tallies: dict[str, Counter] = {}
    for case in range(count):
        scene = Scene(manifest, rng.permutation(halves[case % 2]))
        rates = rng.choice([15, 24, 25, 30] if scene.fps > 15 else [8, 10, 15], 2, replace=False)
        views, starts = rng.permutation(manifest.views)[:2], rng.uniform(0, LATEST_START, 2)
        paths = [folder / "first.mp4", folder / "second.mp4"]
        clips = [
            scene.film(path, view, start, SECONDS, int(rate))
            for path, view, start, rate in zip(paths, views, starts, rates, strict=True)
        ]
        pair = [Recording(path) for path in paths]
        clock = synchronise(pair)[1]
        found = {"sync": clock and clock.offset, "plain correlation": plain_correlation(*pair)}
        slow, truth = slowed(*pair), starts[1] - starts[0]
        # It is judged at the worse end of the time that the videos share.
        ends = slow.offset + slow.drift * np.clip([0, SECONDS], -truth, SECONDS - truth)
        found["sync, one camera 1% slow"] = ends[abs(ends - truth).argmax()] if slow.sure else None
        traces[case % 2].append(pair[0].motion.trace(0))
        for recording, numbers in zip(pair, clips, strict=True):
            without_cuts(recording, numbers)
        blind = match(*(recording.motion.trace(0) for recording in pair))
        found["sync, cuts hidden"] = blind.offset if blind.sure else None
        found["plain correlation, cuts hidden"] = plain_correlation(*pair)
        for method, offset in found.items():
            frame = 1 / min(*rates, scene.fps)
            right = offset is not None and abs(offset - truth) <= frame
            outcome = "right" if right else "untold" if offset is None else "wrong"
            tallies.setdefault(method, Counter())[outcome] += 1
    print("| Method | Within a frame | Cannot tell | Wrong |\n|---|---|---|---|")
    for method, tally in tallies.items():
        print(f"| {method} | {tally['right']} | {tally['untold']} | {tally['wrong']} |")
    told = [match(a, b).sure for a, b in product(*traces)]
    print(f"\nUnrelated pairs that were given an offset: {sum(told)} of {len(told)}")


def still(manifest: Manifest, folder: Path) -> None:
    rng, recordings = np.random.default_rng(0), []
    for number, noise in enumerate([0, 0, 1, 1, 3, 3, 8, 8]):
        picture = frames_of(manifest.rows[number].video)[0][0]
        grain = noise * rng.standard_normal((900, *picture.shape[:2], 1), np.float32)
        write(folder / f"still{number}.mp4", (picture + grain).clip(0, 255).astype(np.uint8), 15)
        recordings.append(Recording(folder / f"still{number}.mp4"))
    told = [synchronise(pair)[1] is not None for pair in combinations(recordings, 2)]
    print(f"Still pairs that were given an offset: {sum(told)} of {len(told)}")


def hour(manifest: Manifest, folder: Path, offset: float = 41.3, drift: float = 2e-4) -> None:
    rng, events = np.random.default_rng(0), events_of(manifest)
    passes = int(3700 / Scene(manifest, events).duration) + 1
    scene = Scene(manifest, np.concatenate([rng.permutation(events) for _ in range(passes)]))
    paths = [folder / "hour0.mp4", folder / "hour1.mp4"]
    scene.film(paths[0], manifest.views[0], 0, 3600, 15)
    scene.film(paths[1], manifest.views[-1], offset, 3600, 12, drift)
    began = time.process_time()
    clock = synchronise(paths)[1]
    synced = time.process_time()
    for path in paths:
        with av.open(str(path)) as container:
            container.streams.video[0].codec_context.thread_count = 1
            sum(1 for _ in container.decode(video=0))
    decoding, ends = time.process_time() - synced, np.array([0, 3600])
    errors = clock and (1000 * (clock.shared(ends) - offset - (1 + drift) * ends)).round()
    print(
        f"An hour that drifts by {3600 * drift:.2f} s: off by {errors} ms at its start and end, in "
        f"{synced - began:.1f} CPU seconds. Decoding alone takes {decoding:.1f}."
    )
