"""`watch` on files and pipes."""

import json
import os
import signal
import subprocess
import sys
import threading
import time

import av
import numpy as np
import pytest

from pov_prompts import Stream
from pov_prompts.data.video.live import Source
from tests.clips import action_frames, write_csv, write_video
from tests.conftest import TINY, cli

posix = pytest.mark.skipif(os.name != "posix", reason="It needs named pipes and signals.")


def acted(path, size=(32, 32), **options):
    """At 8 frames a second: 3 s of 'open', 3 s of 'close', and 3 s of black."""
    frames = np.concatenate([action_frames(action, count=24, size=size) for action in (0, 1)])
    for n, frame in enumerate(frames):
        frame[-8:, n % 24 : n % 24 + 4] = 0
    return write_video(path, [*frames, *[0 * frames[-1]] * 24], 8, qp=8, **options)


def lines(text):
    return [json.loads(line) for line in text.splitlines()]


def frames_of(path):
    with av.open(str(path)) as container:
        return [(f.time, f.to_ndarray(format="rgb24")) for f in container.decode(video=0)]


def piped(path, data):
    os.mkfifo(path)
    threading.Thread(target=path.write_bytes, args=(data,), daemon=True).start()
    return path


def test_a_file_is_labelled_whole_and_written_with_captions(tiny_run, tmp_path):
    video, out = acted(tmp_path / "x=y.mp4", (48, 64)), tmp_path / "out.mp4"
    found = lines(cli("watch", tiny_run, video, "--view", "a", "--json", "--rate", 4).out)
    assert [line["time"] for line in found] == [n / 4 for n in range(3, 36)]
    assert [found[n]["label"] for n in (4, 16, 32)] == ["open", "close", None]
    assert found[4].keys() == {"time", "label", "probability", "view"}
    shown = cli("watch", tiny_run, video, "--view", "a", "--out", out).out.splitlines()
    assert [line.split()[2] for line in shown] == ["open", "close", "(none"]
    written, filmed = frames_of(out), frames_of(video)
    assert [time for time, _ in written] == [time for time, _ in filmed]
    change = np.abs(written[20][1].astype(int) - filmed[20][1])
    assert change[:8, :30].mean() > 3 * change[16:].mean()
    before = out.read_bytes()
    assert "already exists" in cli("watch", tiny_run, video, "--out", out, fails=True).err
    (broken := tmp_path / "broken.mp4").write_text("no video")
    cli("watch", tiny_run, broken, "--out", out, "--overwrite", fails=True)
    assert out.read_bytes() == before
    assert "none" not in cli("watch", tiny_run, video, "--no-idle").out


@posix
@pytest.mark.parametrize("suffix", ["ts", "mkv", "h264"])
def test_a_pipe_gives_the_frames_of_the_file(tmp_path, suffix):
    video = acted(tmp_path / f"v.{suffix}")
    times, pixels = zip(
        *Source(str(piped(tmp_path / "pipe", video.read_bytes())), fps=8), strict=True
    )
    assert times == pytest.approx(np.arange(72) / 8)
    assert np.array_equal(pixels, [pixels for _, pixels in frames_of(video)])


@posix
def test_a_clock_that_starts_again_runs_on(tmp_path):
    pipe = piped(tmp_path / "pipe", 2 * acted(tmp_path / "v.ts").read_bytes())
    assert [frame.time for frame in Source(str(pipe))] == pytest.approx(np.arange(144) / 8)


@posix
def test_only_a_live_source_drops_frames(tiny_run, tmp_path, monkeypatch):
    def slow(*arguments):
        clock[0] += 0.6
        return real(*arguments)

    real, clock = Stream._answer, [0.0]
    monkeypatch.setattr("pov_prompts.runs.watch.monotonic", lambda: clock[0])
    monkeypatch.setattr(Stream, "_answer", slow)
    video = acted(tmp_path / "v.ts")
    whole = cli("watch", tiny_run, video, "--json")
    assert len(lines(whole.out)) == 41 and "ropped" not in whole.err
    live = cli("watch", tiny_run, piped(tmp_path / "pipe", video.read_bytes()), "--json")
    times = [line["time"] for line in lines(live.out)]
    assert 12 < len(times) < 35 and times[-1] > 8
    assert "of 72 frames" in live.err


@pytest.mark.parametrize("live", [False, pytest.param(True, marks=posix)])
def test_cameras_go_on_when_one_breaks(tiny_run, tmp_path, live):
    video, broken = acted(tmp_path / "v.ts"), tmp_path / "broken"
    other = write_video(tmp_path / "b.mp4", [f for _, f in frames_of(video)[24:48]], 8)
    found = lines(cli("watch", tiny_run, f"a={video}", f"b={other}", "--json").out)
    assert {line["label"] for line in found if line["view"] == "b"} == {"close"}
    piped(broken, b"no video") if live else broken.write_text("no video")
    sources = f"a={video}", f"b={broken}"
    result = cli("watch", tiny_run, *sources, "--json", "--out", tmp_path / "o.mkv", fails=True)
    assert lines(result.out) == [line for line in found if line["view"] == "a"]
    assert f"Error: {broken}" in result.err
    assert len(frames_of(tmp_path / "o-a.mkv")) == 72 and not (tmp_path / "o-b.mkv").exists()


@posix
def test_ctrl_c_keeps_the_output_while_standard_input_is_silent(tiny_run, tmp_path):
    command = [sys.executable, "-m", "pov_prompts", "watch", tiny_run, "-", "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A test run in a shell's background ignores SIGINT, and its children would inherit that.
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen([*command, "--out", tmp_path / "out.mp4"], **pipes) as process:
        process.stdin.write(acted(tmp_path / "v.ts").read_bytes())
        process.stdin.flush()
        while json.loads(process.stdout.readline())["time"] < 4:
            pass
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0
        assert b"Traceback" not in process.stderr.read()
    assert len(frames_of(tmp_path / "out.mp4")) > 32


def test_an_address_is_named_without_its_secrets():
    assert Source("rtsp://me:p@ss@camera.invalid/a?key=1").name == "rtsp://camera.invalid/a"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing.mp4"], "nothing.mp4 does not exist"),
        (["v.mp4", "v.mp4"], "NAME=SOURCE"),
        (["a=v.mp4", "a=v.mp4"], "a different name"),
        (["a=v.mp4", "--view", "a"], "--view is for one source"),
        (["a=-", "b=-"], "Only one camera"),
        (["z=v.mp4"], "'a', 'b'"),
        (["v.mp4", "--rate", "0"], "above 0"),
        (["v.mp4", "--out", "o.txt"], "must end in"),
    ],
)
def test_bad_arguments(tiny_run, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "v.mp4", action_frames(0), 8)
    assert message in cli("watch", tiny_run, *arguments, fails=True).err


def test_a_clip_shorter_than_a_window_says_so(tiny_run, tmp_path):
    result = cli("watch", tiny_run, write_video(tmp_path / "v.mp4", action_frames(0, count=2), 8))
    assert not result.out and "within the first window" in result.err


def test_a_still_picture_may_only_get_a_class_that_was_still_in_training(tmp_path):
    rows, run = [], tmp_path / "run"
    for n in range(12):
        frames = action_frames(n % 2, count=1, seed=n).repeat(8, 0)
        write_video(tmp_path / f"frozen{n}.mp4", frames, 8)
        for step, frame in enumerate(frames if n % 2 else ()):
            frame[-8:, 3 * step : 3 * step + 4] = 0
        video = write_video(tmp_path / f"{n}.mp4", frames, 8)
        rows.append({"video": video, "view": "a", "label": ("rest", "move")[n % 2]})
    cli("train", write_csv(tmp_path / "t.csv", rows), *TINY, "--stage", "views", "--out", run)
    for name, label in (("frozen0", "rest"), ("frozen1", None), ("1", "move")):
        found = lines(cli("watch", run, tmp_path / f"{name}.mp4", "--json").out)
        assert {line["label"] for line in found} == {label}
