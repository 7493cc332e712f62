"""Uncut videos and long rows become windows that show the same moment from each camera."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import pytest

from pov_prompts._utils.errors import InputError
from pov_prompts.data.manifest import Manifest, Row
from pov_prompts.data.sync import windows
from pov_prompts.runs.recordings import check_pairs, windows_of_long_rows, windows_of_recordings
from pov_prompts.runs.run import Run
from tests.recordings.scenes import film

SCRIPT = [(14, 0), (9, 1), (8, None), (9, 1), (10, 0)]
STARTS = {"a": 0, "c": 7}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("take")
    return {
        view: film(folder / f"{view}.mp4", 42, start=start, camera=camera, script=SCRIPT)
        for camera, (view, start) in enumerate(STARTS.items())
    }


def lasting(run, seconds):
    run = Run.load(run)
    run.model.preprocessing = replace(run.preprocessing, seconds=seconds)
    return run


def assert_good_windows(rows):
    events = defaultdict(list)
    for row in rows:
        start, end = (time + STARTS[row.view] for time in (row.start, row.end))
        events[row.moment].append(start)
        assert not any(start + 0.11 < cut < end - 0.11 for cut in (14, 40)), row
        assert end < 23.5 or start > 30.5, row
        assert 0.6 < end - start < 2.002
    pairs = [starts for starts in events.values() if len(starts) == 2]
    assert len(pairs) >= 20
    assert all(first == pytest.approx(second, abs=0.05) for first, second in pairs)


def test_recordings_become_pairs_that_avoid_cuts_and_pauses(tiny_run, videos):
    manifest = windows_of_recordings(lasting(tiny_run, 2), videos)
    assert_good_windows(manifest.rows)
    check_pairs(manifest.select("c").rows, manifest.select("a").rows)


def test_known_offsets_and_thinning(tiny_run, videos, monkeypatch):
    run = lasting(tiny_run, None)
    assert_good_windows(windows_of_recordings(run, videos, window=2, offsets=[1, 8]).rows)
    monkeypatch.setattr(windows, "MOST_MOMENTS", 5)
    rows = windows_of_recordings(run, {"c": videos["c"]}, window=2).rows
    assert (len(rows), rows[0].start, rows[-1].end) == (5, 0, 42)


def test_bad_recordings_are_refused(tiny_run, videos, tmp_path):
    run, other = lasting(tiny_run, 2), film(tmp_path / "other.mp4", 20, scene=1)
    for changes, options, message in [
        ({"b": other}, {}, "cannot tell when .*other.mp4 starts"),
        ({}, {"offsets": [0]}, "one offset"),
        ({}, {"offsets": [0, float("nan")]}, "one offset"),
        ({}, {"window": 0}, "window must last"),
        ({"A": other}, {}, "only in letter case"),
    ]:
        with pytest.raises(InputError, match=message):
            windows_of_recordings(run, videos | changes, **options)


def test_long_rows_are_synchronised_and_cut_and_others_kept(tiny_run, videos):
    long = [Row(video, view, "stir", event="take") for view, video in videos.items()]
    others = [Row(videos["c"], "c", start=1, end=8), Row(Path("gone.mp4"), "c")]
    manifest = Manifest(Path("rows.csv"), long + others)
    *cut, short, gone = windows_of_long_rows(lasting(tiny_run, 2), manifest).rows
    assert_good_windows(cut)
    assert {row.label for row in cut} == {"stir"}
    assert [short, gone] == others
    assert windows_of_long_rows(lasting(tiny_run, 20), manifest) is manifest
    assert len(windows_of_long_rows(lasting(tiny_run, None), manifest).rows) > 20


def test_windows_that_are_seconds_apart_are_no_pairs(videos):
    def rows(view, shift):
        times = range(1, 30, 3)
        return [
            Row(videos[view], view, start=t + shift, end=t + shift + 2, event=str(t)) for t in times
        ]

    check_pairs(rows("c", 0), rows("a", 7))
    with pytest.raises(InputError, match=r"7\.0 s apart.* 16 s in c.mp4 is 2(2\.9|3\.0)"):
        check_pairs(rows("c", 0), rows("a", 0))


def test_rows_that_drift_apart_are_no_pairs_though_the_middle_ones_agree(tmp_path):
    videos = {
        "a": film(tmp_path / "a.mp4", 150, start=3, fps=5),
        "c": film(tmp_path / "c.mp4", 150, start=1.5, fps=5, camera=1, drift=0.02),
    }
    rows, teachers = (
        [Row(video, view, start=t, end=t + 2, event=str(t)) for t in (5, 75, 145)]
        for view, video in videos.items()
    )
    check_pairs(rows[1:2], teachers)
    with pytest.raises(InputError, match=r"event '5' are 1\.4 s apart"):
        check_pairs(rows, teachers)
