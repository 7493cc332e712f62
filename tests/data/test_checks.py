import hashlib
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from pov_prompts._utils.errors import InputError
from pov_prompts.data import checks
from pov_prompts.data.checks import describe_leaks, find_leaks, find_problems, footprint
from pov_prompts.data.leaks import content_hash
from pov_prompts.data.manifest import Manifest, Row, read_manifest
from pov_prompts.data.splits import split_rows
from pov_prompts.training.scores import Predictions, score
from tests.clips import numbered_frames, write_csv, write_dataset, write_frames, write_video


def test_one_check_lists_every_bad_file(tmp_path, command):
    path = write_dataset(tmp_path, views="a", labels="x", repeats=5)
    ok, output = command("check", path)
    assert ok and "No problems" in output
    rows = read_manifest(path).rows
    rows[1].video.unlink()
    rows[3].video.write_bytes(b"")
    path.write_text(path.read_text() + "other.mp4,A,x,\n")
    ok, output = command("check", path)
    assert not ok and "3 problems found" in output
    assert f"{path}, row 3: {rows[1].video} does not exist" in output
    assert f"{path}, row 5: {rows[3].video} is empty" in output
    assert f"{path}, row 7: view 'A' differs" in output


def test_each_cause_is_named_and_each_file_opened_once(tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mp4", numbered_frames(30))
    frames = write_frames(tmp_path / "frames", numbered_frames(3))
    (tmp_path / "text.mp4").write_text("not a video")
    late = tmp_path / "late.json"
    late.write_text('{"units": "normalized", "fps": 1, "frames": {"29": {}}}')
    causes = {
        Row(video, start=1, end=1.2): "outside",
        Row(video, start=0, end=30): "which lasts 1 s",
        Row(video, boxes=late): "boxes at 29 s",
        Row(video, boxes=tmp_path / "none.json"): "none.json does not exist",
        Row(video, boxes=tmp_path / "text.mp4"): "not a valid box file",
        Row(tmp_path / "text.mp4"): "cannot be decoded",
        Row(frames, start=0, end=1): "'fps' column",
        Row(frames, boxes=late): "'fps' column",
    }
    opened, open_video = [], checks.open_video
    monkeypatch.setattr(checks, "open_video", lambda *a: opened.append(a) or open_video(*a))
    problems = find_problems(Manifest(tmp_path, [Row(video, start=0.5, end=1.2), *causes]))
    assert [problem.row for problem in problems] == list(causes)
    assert all(causes[problem.row] in str(problem) for problem in problems)
    assert len(opened) == 3


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("b.mp4,side,x,1,3,e,r", None),
        ("b.mp4,side,,1,3.3,e,r", None),
        ("a.mp4,front,y,1,3,f,r", None),
        ("a.mp4,front,y,0,2,e,r", None),
        ("a.mp4,front,x,0.02,2,e,r", None),
        ("a.mp4,front,x,2,4,e,r", "event 'e' has a second clip from 'front'"),
        ("a.mp4,front,y,1.99,4,e,s", None),
        ("a.mp4,front,x,1,3,e,s", "recordings 's' and 'r' (row 2) both claim the same frames"),
        ("a.mp4,side,x,0,2,e,r", "view 'side' has the same frames of a.mp4 as 'front' in row 2"),
        ("b.mp4,side,y,0,2,e,r", "event 'e' is 'y' here, but 'x' in row 2"),
        ("b.mp4,side,x,0,4,e,r", "event 'e' lasts 4 s here, but 2 s in row 2"),
        ("b.mp4,front,x,0,2,e,r", "event 'e' has a second clip from 'front'"),
    ],
)
def test_rows_are_compared_with_each_other(tmp_path, command, second, message):
    for name in "ab":
        write_video(tmp_path / f"{name}.mp4", numbered_frames(4), 1)
    header, first = "video,view,label,start,end,event,recording", "a.mp4,front,x,0,2,e,r"
    (path := tmp_path / "all.csv").write_text(f"{header}\n{first}\n{second}\n")
    ok, output = command("check", path)
    assert ok if message is None else not ok and f"row 3: {message}" in output


def test_shared_frames_are_found_behind_a_longer_segment(tmp_path):
    video = write_video(tmp_path / "a.mp4", numbered_frames(9), 1)
    spans = [("r", 0, 8), ("s", 1, 4), ("r", 2, 3), ("t", 8, 9)]
    rows = [Row(video, start=start, end=end, recording=name) for name, start, end in spans]
    assert {problem.row for problem in find_problems(Manifest(video, rows))} == set(rows[:3])


def test_check_imports_no_torch(tmp_path):
    script = "from pov_prompts.cli.check import check; import sys, pathlib; "
    script += "check(*map(pathlib.Path, sys.argv[1:])); assert 'torch' not in sys.modules"
    manifests = [write_dataset(tmp_path, name, repeats=1) for name in ("train", "test")]
    subprocess.run([sys.executable, "-c", script, *manifests], check=True, capture_output=True)


def test_a_clip_is_known_after_its_folder_moves(tmp_path):
    def rows(folder):
        return [Row(folder / "a.mp4", start=0, end=0.5), Row(folder / "frames")]

    old, new = tmp_path / "old", tmp_path / "new"
    write_video(old / "a.mp4", numbered_frames(30))
    write_frames(old / "frames", numbered_frames(3))
    stored = json.dumps(footprint([*rows(old), Row(old / "a.mp4", event="secret")]))
    assert "secret" not in stored and "a.mp4" not in stored
    shutil.move(old, new)
    fresh = [
        Row(new / "a.mp4", start=0.5, end=1),
        Row(write_video(old / "a.mp4", numbered_frames(30, first=1)), start=0, end=0.5),
        Row(write_frames(old / "frames", numbered_frames(3, first=1))),
    ]
    leaks = find_leaks(json.loads(stored), rows(new) + fresh)
    expected = [*(("clip", row) for row in rows(new)), ("recording", fresh[0])]
    assert [(leak.kind, leak.row) for leak in leaks] == expected


def test_an_event_from_another_camera_is_a_leak(tmp_path):
    manifest = read_manifest(write_dataset(tmp_path, repeats=1))
    leaks = find_leaks(footprint(manifest.select("a").rows), manifest.select("b").rows)
    assert [(leak.kind, leak.name) for leak in leaks] == [
        ("event", "train-0-0"),
        ("event", "train-1-0"),
    ]
    (sentence,) = describe_leaks(leaks)
    assert sentence.startswith("2 clips") and "'train-1-0'" in sentence


def test_a_recording_on_both_sides_is_named(tmp_path, command):
    for number, (name, view) in enumerate((("train", "a"), ("test", "b"))):
        write_video(tmp_path / f"{view}.mp4", numbered_frames(2, first=number))
        row = {"video": f"{view}.mp4", "view": view, "recording": "take-7"}
        write_csv(tmp_path / f"{name}.csv", [row])
    ok, output = command("check", tmp_path / "train.csv", "--against", tmp_path / "test.csv")
    assert not ok and "recording that training saw part of: 'take-7'" in output


def test_splits_keep_recordings_whole():
    rows = [Row(Path(f"{r}{view}"), view, recording=r) for r in "1234" for view in "abc"]
    chosen = set()
    for seed in range(20):
        kept, held = split_rows(rows, 0.25, seed)
        assert (kept, held) == split_rows(rows, 0.25, seed)
        assert len(held) == 3 and set(kept + held) == set(rows)
        assert not {row.recording for row in kept} & {row.recording for row in held}
        chosen.add(held[0].recording)
    assert len(chosen) == 4


def test_splits_follow_links_through_events_and_recordings():
    links = [("r1", "e1"), (None, "e2"), ("r1", "e2")]
    rows = [Row(Path(f"{r}{e}"), recording=r, event=e) for r, e in links]
    with pytest.raises(InputError, match="cannot be split"):
        split_rows(rows, 0.5, 0)
    for fraction in (0.01, 0.99):
        assert sorted(map(len, split_rows([*rows, Row(Path("alone"))], fraction, 0))) == [1, 3]


def test_events_that_restart_are_scored_split_and_searched_apart():
    rows = [
        Row(Path(take + event + view), view, "x", event=event, recording=take)
        for take in "abc"
        for event in "12"
        for view in "fs"
    ]
    ones = torch.ones(len(rows), 1)
    assert score(rows, Predictions(ones, ["x"]))["fused"]["events"] == 6
    kept, held = split_rows(rows, 1 / 3)
    assert len(held) == 4 and not find_leaks(footprint(kept), held)
    named, unnamed = rows[0], replace(rows[1], recording=None)
    for seen, tested in ((named, rows[1]), (named, unnamed), (unnamed, named)):
        assert [leak.kind for leak in find_leaks(footprint([seen]), [tested])] == ["event"]


def test_episodes_packed_in_one_file_are_apart_unless_they_overlap(tmp_path):
    video = write_video(tmp_path / "all.mp4", numbered_frames(2))
    rows = [Row(video, start=2 * n, end=2 * n + 2.01, recording=str(n)) for n in range(4)]
    kept, held = split_rows(rows, 0.5)
    assert len(held) == 2 and not find_leaks(footprint(kept), held)
    for other in (Row(video, recording="all"), Row(video, start=8, end=9)):
        assert len(find_leaks(footprint([other]), rows)) == 4
        assert len(find_leaks(footprint(rows), [other])) == 1
        with pytest.raises(InputError, match="cannot be split"):
            split_rows([*rows, other], 0.5)
    across = Row(video, start=3, end=5, recording="across")
    assert [leak.row for leak in find_leaks(footprint([across]), rows)] == rows[1:3]


def test_a_footprint_from_an_earlier_release_still_finds_leaks(tmp_path):
    video = write_video(tmp_path / "a.mp4", numbered_frames(2))
    names = {"event": ["e"], "recording": ["r", content_hash(video)]}
    stored = {
        kind: [hashlib.blake2b(name.encode(), digest_size=8).hexdigest() for name in found]
        for kind, found in names.items()
    }
    other = tmp_path / "b.mp4"
    rows = [Row(other, event="e", recording="r"), Row(other, recording="r")]
    leaks = find_leaks(stored, [*rows, Row(video, start=1, recording="new"), Row(other)])
    assert [leak.kind for leak in leaks] == ["event", "recording", "recording"]


@pytest.mark.parametrize(
    ("times", "refused"),
    [
        ({"time_start": "1", "time_end": "2"}, True),
        ({"from": "00:00:01.0", "to": "00:00:02.0"}, True),
        ({"start_frame": "10", "stop_frame": "20"}, True),
        ({"time_start": "0", "time_end": "4"}, False),
        ({"time_start": "107", "time_end": "111"}, False),
    ],
)
def test_ignored_times_are_refused_unless_the_clip_is_already_cut(tmp_path, times, refused):
    row = Row(write_video(tmp_path / "a.mp4", numbered_frames(40), 10), extra=times)
    problems = find_problems(Manifest(tmp_path, [row]))
    assert ["mark a part of a.mp4" in str(problem) for problem in problems] == [True] * refused
