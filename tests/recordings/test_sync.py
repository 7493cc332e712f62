"""Offsets are found where the videos show them, and never guessed."""

import subprocess
import sys
import tracemalloc
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.clocks import Recording, synchronise
from pov_prompts.data.sync.matching import match
from pov_prompts.data.sync.traces import RATE, trace
from pov_prompts.data.video.opening import open_video
from tests.clips import write_frames, write_video
from tests.conftest import cli
from tests.recordings.scenes import film, heard, write_with_sound

BLANK = np.zeros((20, 16, 16, 3), np.uint8)


@pytest.fixture(scope="module")
def front(tmp_path_factory):
    return film(tmp_path_factory.mktemp("take") / "front.mp4", 30, start=5, fps=15)


def frames_of(path):
    with open_video(path) as video:
        return np.stack([frame.pixels for frame in video.frames_between(0, video.duration)])


def test_motion_gives_offsets_at_differing_frame_rates(front, tmp_path):
    late = film(tmp_path / "late.mp4", 25, start=12.34, fps=24, camera=1)
    early = film(tmp_path / "early.mkv", 40, start=1.5, fps=10, camera=2)
    found = cli("sync", front, late, early, "--json").json
    assert [row["video"] for row in found] == [str(front), str(late), str(early)]
    assert [row["offset"] for row in found] == pytest.approx([0, 7.34, -3.5], abs=1 / 24)
    assert [(row["cue"], row["drift"]) for row in found[1:]] == [("motion", 0)] * 2


def test_a_video_is_placed_through_another_if_it_misses_the_first(front, tmp_path):
    last = film(tmp_path / "last.mp4", 25, start=40, camera=1)
    bridge = film(tmp_path / "bridge.mp4", 50, start=15, camera=2)
    assert synchronise([front, last])[1] is None
    offsets = [clock.offset for clock in synchronise([front, last, bridge])]
    assert offsets == pytest.approx([0, 35, 10], abs=0.05)


def test_repeated_frames_and_frame_folders(front, tmp_path):
    frames = frames_of(film(tmp_path / "side.mp4", 25, start=9, camera=1))
    tripled = write_video(tmp_path / "tripled.mp4", frames.repeat(3, 0), 30, preset="ultrafast")
    folder = write_frames(tmp_path / "frames", frames)
    found = cli("sync", front, tripled, folder, "--fps", 10, "--json").json
    assert [row["offset"] for row in found] == pytest.approx([0, 4, 4], abs=0.05)
    assert "frame rate with --fps" in cli("sync", front, folder, fails=True).err


@pytest.mark.parametrize("knocks", [1, 4])
def test_sound_is_enough_and_no_picture_is_decoded(tmp_path, knocks):
    first = write_with_sound(tmp_path / "a.mp4", BLANK, 1, heard(20, start=4, knocks=knocks))
    sound = heard(22, start=5.217, rate=22_050, microphone=1, knocks=knocks)
    second = write_with_sound(tmp_path / "b.mkv", BLANK, 1, sound, picture_starts=2)
    recordings = [Recording(first), Recording(second)]
    clock = synchronise(recordings)[1]
    assert (clock.cue, clock.offset) == ("sound", pytest.approx(3.217, abs=0.015))
    assert not any("motion" in vars(recording) for recording in recordings)
    parts = [Recording(Row(first, start=3)), Recording(Row(second, start=2.5, end=18))]
    assert synchronise(parts)[1].offset == pytest.approx(3.217, abs=0.015)


@pytest.mark.parametrize("loudness", [0, 1])
def test_silent_or_unrelated_sound_leaves_it_to_motion(tmp_path, loudness):
    videos = []
    for camera, start in enumerate([0, 3]):
        samples, rate = heard(20, room=camera, rate=8000)
        options = {"start": start, "camera": camera, "sound": (loudness * samples, rate)}
        videos.append(film(tmp_path / f"{camera}.mp4", 20, **options))
    clock = synchronise(videos)[1]
    assert (clock.cue, clock.offset) == ("motion", pytest.approx(3, abs=0.05))


def test_unrelated_still_repetitive_and_tiny_videos_cannot_be_told(front, tmp_path):
    frames = frames_of(front)
    stills = [
        write_video(tmp_path / f"still{i}.mp4", frames[[i * 50] * 200], 10, g=45, crf=30)
        for i in range(2)
    ]
    loops = [
        write_video(
            tmp_path / f"loop{i}.mp4", np.tile(frames[:90], (7, 1, 1, 1))[i * 110 :][:450], 15
        )
        for i in range(2)
    ]
    unrelated = film(tmp_path / "other.mp4", 30, scene=1)
    single = write_video(tmp_path / "one.mp4", frames[:1])
    for pair in (stills, loops, (front, stills[0]), (front, single), (single, single)):
        assert synchronise(pair)[1] is None, pair
    result = cli("sync", front, unrelated, "--json", fails=True)
    assert [row["offset"] for row in result.json] == [0, None]
    assert f"cannot tell when {unrelated} starts" in result.err
    assert "cannot tell" in cli("sync", front, unrelated, fails=True).out


@pytest.mark.parametrize(
    ("minutes", "drift"), [(60, 1e-4), (10, -1e-3), (10, 0), (20, 0.01), (3, -0.04)]
)
def test_drift_is_followed_from_start_to_end(minutes, drift):
    rng, ticks = np.random.default_rng(0), np.arange(minutes * 60 * RATE)
    shared = np.convolve(rng.normal(size=len(ticks) + 3000), np.hanning(7), "same")
    levels = [
        np.interp(places, np.arange(len(shared)), shared) + 2 * rng.normal(size=len(places))
        for places in (ticks[:-100], 41.3 * RATE + (1 + drift) * ticks)
    ]
    found = match(*(trace(level[None], [0.3], 1.0) for level in levels))
    assert found.sure
    assert found.offset == pytest.approx(41.3, abs=0.01)
    assert found.drift == pytest.approx(drift, abs=0.015 / (60 * minutes))


@pytest.mark.parametrize("drift", [0.005, 0.01, -0.02, 1 / 24, 0.055, 0.2])
def test_a_wrong_frame_rate_is_measured_or_not_placed(front, tmp_path, drift):
    clock = synchronise([front, film(tmp_path / "b.mp4", 25, start=7, camera=1, drift=drift)])[1]
    if drift > 0.05:
        assert clock is None
    else:
        assert clock.shared(np.array([0, 25])) == pytest.approx([2, 27 + 25 * drift], abs=0.06)


@pytest.mark.parametrize("lost", [6, 30, 100])
def test_a_recording_that_was_paused_is_not_placed(tmp_path, lost):
    whole = film(tmp_path / "whole.mp4", 90)
    frames = np.delete(
        frames_of(film(tmp_path / "b.mp4", 80, camera=1)), np.s_[580 : 580 + lost], 0
    )
    assert synchronise([whole, write_video(tmp_path / "paused.mp4", frames, 10)])[1] is None


def test_unrelated_footage_with_episodes_of_one_length_is_not_placed():
    """Whenever the episodes line up, such footage scores well above chance."""
    rng = np.random.default_rng(0)
    episodes = np.tile(rng.normal(size=(2, 6 * RATE)), 6)
    levels = 0.5 * episodes + rng.normal(size=(40, *episodes.shape))
    traces = [trace(level, [0.07, 0.2, 0.5], 0.2) for level in levels]
    found = [match(*pair) for pair in product(traces[:8], traces[20:])]
    assert sum(one.score > one.rival + 2 for one in found) >= 3
    assert not any(one.sure for one in found)


SOUNDS = {
    "opposite phase": lambda sound, noise, other: [np.c_[sound, -sound]],
    "a silent channel": lambda sound, noise, other: [np.c_[0 * sound, sound]],
    "a noisy channel": lambda sound, noise, other: [np.c_[noise, sound / 20]],
    "one of eight": lambda sound, noise, other: [np.stack([noise] * 7 + [sound], 1)],
    "a later track": lambda sound, noise, other: [0 * sound, other, sound],
}


@pytest.mark.parametrize("layout", SOUNDS)
def test_sound_is_found_on_any_track_or_channel(tmp_path, layout):
    first = write_with_sound(tmp_path / "a.mkv", BLANK, 1, heard(20))
    sound, rate = heard(20, start=2.5, microphone=1)
    noise = np.random.default_rng(0).uniform(-0.9, 0.9, len(sound)).astype("f4")
    tracks = [(track, rate) for track in SOUNDS[layout](sound, noise, heard(20, room=1)[0])]
    clock = synchronise([first, write_with_sound(tmp_path / "b.mkv", BLANK, 1, *tracks)])[1]
    assert (clock.cue, clock.offset) == ("sound", pytest.approx(2.5, abs=0.015))


def test_tracks_that_disagree_tell_nothing(tmp_path):
    music = heard(20, room=1)
    videos = [
        write_with_sound(
            tmp_path / f"{start}.mkv", BLANK, 1, music, heard(20, start=start, microphone=start)
        )
        for start in (0, 3)
    ]
    assert synchronise(videos)[1] is None


def test_the_picture_decides_if_only_its_rate_is_wrong(tmp_path):
    first = film(tmp_path / "a.mkv", 40, sound=heard(40))
    second = film(
        tmp_path / "b.mkv",
        35,
        start=3,
        camera=1,
        drift=0.02,
        sound=heard(35.7, start=3, microphone=1),
    )
    assert synchronise([first, second])[1].shared(35) == pytest.approx(38.7, abs=0.06)


def test_h264_in_avi_starts_with_its_sound(tmp_path):
    first = write_with_sound(tmp_path / "a.mkv", BLANK, 1, heard(20))
    second = write_with_sound(
        tmp_path / "b.avi", BLANK.repeat(5, 0), 5, heard(20, start=2, microphone=1)
    )
    assert synchronise([first, second])[1].offset == pytest.approx(2, abs=0.015)


def test_memory_does_not_grow_with_the_picture(tmp_path):
    peaks = []
    for side in (64, 960):
        frames = [np.full((side, side, 3), 6 * i, np.uint8) for i in range(40)]
        recording = Recording(write_video(tmp_path / f"{side}.mp4", frames, preset="ultrafast"))
        tracemalloc.start()
        assert len(recording.motion.times) == 40
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_bad_input_is_named_and_torch_is_not_loaded(front, tmp_path):
    assert "two or more" in cli("sync", front, fails=True).err
    assert "gone.mp4 does not exist" in cli("sync", front, tmp_path / "gone.mp4", fails=True).err
    code = (
        "import sys; from pov_prompts.cli.app import app; "
        "app(sys.argv[1:], standalone_mode=False); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, "sync", front, front], check=True)


def test_a_real_wrist_camera(tmp_path):
    folder = Path(__file__).parents[3] / "shared/data/lerobot/v3"
    if not folder.is_dir():
        pytest.skip("needs the LeRobot sample")
    top, wrist = sorted(folder.rglob("*.mp4"))
    late = write_video(tmp_path / "late.mp4", frames_of(wrist)[45:, ::4, ::4], 15)
    assert synchronise([top, late])[1].offset == pytest.approx(3, abs=1 / 15)
