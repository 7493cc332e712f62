"""Long videos are labelled over time, and judged on all of their length."""

import json

import numpy as np
import pytest
import torch

from pov_prompts.data.dataset import ClipDataset
from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.overlapping import OverlappingClips
from pov_prompts.data.video.file import VideoFile
from pov_prompts.runs import timeline
from tests.clips import action_frames, numbered_frames, write_csv, write_video
from tests.conftest import cli
from tests.recordings.scenes import film

SCRIPT = [(8, 0), (6, 1), (7, None), (5, 0), (9, 1)]


@pytest.fixture(scope="module")
def take(tmp_path_factory):
    folder = tmp_path_factory.mktemp("take")
    film(folder / "a.mp4", 32, script=SCRIPT)
    film(folder / "b.mp4", 31, start=3, camera=1, fps=12, script=SCRIPT)
    return folder


def predict(run, *arguments, **options):
    return cli("predict", run, *arguments, "--timeline", "--window", 3, **options)


def assert_segments(result, labels, edges):
    segments = result["segments"]
    assert [segment["label"] for segment in segments] == labels
    assert [s["start"] for s in segments[1:]] == [s["end"] for s in segments[:-1]]
    found = [segments[0]["start"], *(segment["end"] for segment in segments)]
    assert found == pytest.approx(edges, abs=0.5)


def test_a_timeline_in_each_form(tiny_run, take, tmp_path):
    files = [tmp_path / f"timeline.{suffix}" for suffix in ("vtt", "json", "png")]
    outs = [word for file in files for word in ("--out", file)]
    [result] = predict(tiny_run, take / "a.mp4", "--view", "a", "--json", *outs).json
    assert (result["video"], result["views"]) == (str(take / "a.mp4"), ["a"])
    assert_segments(result, ["open", "close", "(idle)", "open", "close"], [0, 8, 14, 21, 26, 32])
    assert files[0].read_text().startswith("WEBVTT\n\n1\n00:00:00.000 --> 00:00:08.000\nopen\n")
    assert json.loads(files[1].read_text()) == result["segments"]
    assert files[2].read_bytes().startswith(b"\x89PNG")
    assert "already exists" in predict(tiny_run, take / "a.mp4", *outs, fails=True).err
    table = predict(tiny_run, take / "a.mp4", "--no-idle").out
    assert "00:00:08.000 | 00:00:21.000 | close" in table


def test_cameras_are_synchronised_and_fused(tiny_run, take, tmp_path, monkeypatch):
    def sure_only_in_turn(run, camera, view, spans, times, runtime):
        """Each camera is faintly wrong for half of the time."""
        votes, known = real(run, camera, view, spans, times, runtime)
        blind = (times < 11) == (view == "a")
        votes[blind] = 0.1 * votes[blind, ::-1]
        return votes, known

    real = timeline._votes
    monkeypatch.setattr(timeline, "_votes", sure_only_in_turn)
    named = [f"b={take / 'b.mp4'}", f"A={take / 'a.mp4'}"]
    rows = [{"video": take / f"{view}.mp4", "view": view, "event": "take"} for view in "ba"]
    manifest = write_csv(tmp_path / "take.csv", rows)
    for arguments in (named, [*named, "--offsets", "3,0"], [manifest]):
        [result] = predict(tiny_run, *arguments, "--json").json
        assert (result["video"], result["views"]) == (str(take / "b.mp4"), ["b", "a"])
        assert_segments(
            {"segments": result["segments"][:-1]},
            ["open", "close", "(idle)", "open", "close"],
            [0, 5, 11, 18, 23, 29],
        )  # After that, only the camera that is wrong still films.


def test_rows_keep_their_times_and_a_short_clip_is_one_segment(tiny_run, take, tmp_path):
    short = write_video(tmp_path / "x=y.mp4", action_frames(1, count=1), 8)
    rows = write_csv(tmp_path / "rows.csv", [{"video": take / "a.mp4", "start": 4, "end": 12}])
    part, clip = predict(tiny_run, rows, short, "--json").json
    assert_segments(part, ["open", "close"], [4, 8, 12])
    assert_segments(clip, ["close"], [0, 0.125])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a=a.mp4", "b=b.mp4"], "Add --timeline"),
        (["a.mp4", "--out", "x.vtt"], "Add --timeline"),
        (["a=a.mp4", "b.mp4", "--timeline"], "b.mp4 has no camera's name"),
        (["a=a.mp4", "a=b.mp4", "--timeline"], "given twice"),
        (["a=a.mp4", "A=b.mp4", "--timeline"], "letter case"),
        (["z=a.mp4", "--timeline"], "no view 'z'"),
        (["a=a.mp4", "--timeline", "--view", "a"], "Leave out --view"),
        (["a=a.mp4", "--timeline", "--offsets", "soon"], "must be seconds"),
        (["a.mp4", "--timeline", "--offsets", "0"], "NAME=VIDEO"),
        (["a.mp4", "b.mp4", "--timeline", "--out", "x.vtt"], "one timeline"),
        (["a.mp4", "--window", "-1"], "window must last"),
    ],
)
def test_bad_arguments(tiny_run, take, monkeypatch, arguments, message):
    monkeypatch.chdir(take)
    assert message in cli("predict", tiny_run, *arguments, fails=True).err


def test_all_of_a_long_video_counts(tiny_run, tmp_path):
    """It shows 'open' only at the four times that one clip would sample."""
    frames = [action_frames(int(i % 20 not in (9, 10)), count=1, seed=i)[0] for i in range(80)]
    video = write_video(tmp_path / "long.mp4", frames, 2)
    rows = write_csv(tmp_path / "long.csv", [{"video": video, "view": "a", "label": "close"}])
    for options, label in ((["--window", 40], "open"), ([], "close")):
        [result] = cli("predict", tiny_run, video, "--json", *options).json
        assert result["predictions"][0]["label"] == label
        assert sum(one["probability"] for one in result["predictions"]) == pytest.approx(1)
        scores = cli("evaluate", tiny_run, rows, "--json", *options).json["views"]["a"]
        assert (scores["clips"], scores["action"]["top1"]) == (1, label == "close")


@pytest.mark.parametrize("crop", [False, True])
def test_overlapping_clips_are_the_plain_ones_decoded_once(tmp_path, monkeypatch, crop):
    video = write_video(tmp_path / "v.mp4", numbered_frames(120), 10, g=200, sc_threshold=0)
    rows = [Row(video, start=i / 3, end=i / 3 + length) for length in (4, 1.3) for i in range(24)]
    plain = [item["clip"] for item in ClipDataset(rows, 4, (16, 16), crop=crop)]
    clips, seeks, seek = OverlappingClips(rows, 4, (16, 16), crop=crop), [], VideoFile._seek
    monkeypatch.setattr(VideoFile, "_seek", lambda *both: seeks.append(both) or seek(*both))
    assert all(torch.equal(clips[i]["clip"], plain[i]) for i in clips.decoding_order())
    assert not seeks
    assert all(torch.equal(clips[i]["clip"], plain[i]) for i in (40, 3, 20, 0))


@pytest.mark.parametrize("grain", [0, 4])
def test_a_video_in_which_nothing_moves_is_idle(tiny_run, tmp_path, grain):
    frames = action_frames(1, count=1) + np.random.default_rng(0).uniform(
        0, grain, (100, 32, 32, 3)
    )
    video = write_video(tmp_path / "still.mp4", frames.astype(np.uint8), 10, g=25)
    assert_segments(predict(tiny_run, video, "--json").json[0], ["(idle)"], [0, 10])
    assert_segments(predict(tiny_run, video, "--json", "--no-idle").json[0], ["close"], [0, 10])
