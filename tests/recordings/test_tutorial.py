"""The tutorial runs as written, from three uncut videos to a timeline from the new camera."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from pov_prompts.data.manifest import read_manifest
from pov_prompts.runs.run import Run
from tests.clips import write_csv
from tests.conftest import cli
from tests.recordings.scenes import film

PAGE = (Path(__file__).parents[2] / "docs/recordings.md").read_text("utf-8")
TUTORIAL = PAGE.partition("## Synchronising")[0]
STARTS = {"front": 2, "side": 0, "wrist": 7}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.DOTALL | re.MULTILINE)


@pytest.fixture(scope="module")
def folder(tiny_run, tmp_path_factory):
    folder, run = tmp_path_factory.mktemp("tutorial"), Run.load(tiny_run)
    run.model.rename_view("a", "front")
    run.model.rename_view("b", "side")
    run.model.preprocessing = replace(run.preprocessing, seconds=3.0)
    run.save(folder / "run")
    script = [(13, 0), (6, 1), (4, None), (4, 0), (12, 1)]
    for camera, (view, start) in enumerate(STARTS.items()):
        film(folder / f"{view}.mp4", 28, start=start, fps=8 + camera, camera=camera, script=script)
    film(folder / "later.mp4", 11, camera=2, scene=1, script=[(5, 1), (6, 0)])
    return folder


def labels(timeline):
    return [segment["label"] for segment in timeline["segments"]]


def assert_in_step(manifest):
    times = {}
    for row in read_manifest(manifest).rows:
        assert row.end - row.start < 3.01
        times.setdefault(row.moment, []).append(row.start + STARTS[row.view])
    assert sum(len(starts) > 1 for starts in times.values()) >= 8
    assert all(max(starts) - min(starts) < 0.1 for starts in times.values())


def test_the_commands(folder, monkeypatch):
    monkeypatch.chdir(folder)
    sync, _, _, fused = (cli(*shlex.split(b.replace("\\\n", ""))[1:]) for b in blocks("sh"))
    offsets = [float(number) for number in re.findall(r"[+-]\d\.\d{3}", sync.out)]
    assert offsets == pytest.approx([0, -2, 5], abs=0.1)
    assert_in_step("windows.csv")
    assert re.findall(r"^[a-z]+$", Path("chapters.vtt").read_text(), re.M) == ["close", "open"]
    assert labels(fused.json[0]) == ["open", "close", "(idle)", "open", "close"]


# The same job through the import paths that earlier docs showed.
EARLIER = """
from pathlib import Path

from pov_prompts.data.manifest import Row
from pov_prompts.data.sync.clocks import synchronise
from pov_prompts.runs.adapt import adapt, plan_adaptation
from pov_prompts.runs.recordings import windows_of_recordings
from pov_prompts.runs.run import Run
from pov_prompts.runs.settings import AdaptSettings
from pov_prompts.runs.timeline import fused_timeline, predict_timelines
from pov_prompts.training.runtime import Runtime

videos = {"front": "front.mp4", "side": "side.mp4", "wrist": "wrist.mp4"}
run, runtime, settings = Run.load("run"), Runtime(), AdaptSettings(refine=False)
windows = windows_of_recordings(run, videos)
adapt(run, plan_adaptation(run, windows, "wrist", settings), settings, runtime)
[alone] = predict_timelines(run, [Row(Path("later.mp4"), "wrist")], runtime)
fused = fused_timeline(run, videos, runtime)
"""


@pytest.mark.parametrize("example", [blocks("py")[0], EARLIER], ids=["tutorial", "earlier"])
def test_the_python_example(folder, monkeypatch, example):
    monkeypatch.chdir(folder)
    exec(example, scope := {})
    assert (labels(scope["alone"]), scope["alone"]["views"]) == (["close", "open"], ["wrist"])
    assert labels(scope["fused"]) == ["open", "close", "(idle)", "open", "close"]


def test_adapt_cuts_long_rows_and_refuses_false_pairs(folder, tmp_path):
    whole = [{"video": folder / f"{view}.mp4", "view": view, "event": "take"} for view in STARTS]
    options = ("--view", "wrist", "--no-refine", "--save-manifest", tmp_path / "cut.csv", "--out")
    cli("adapt", folder / "run", write_csv(tmp_path / "whole.csv", whole), *options, tmp_path / "a")
    assert_in_step(tmp_path / "cut.csv")
    rows = [row | {"start": t, "end": t + 3, "event": t} for t in (1, 9, 20) for row in whole]
    false = write_csv(tmp_path / "false.csv", rows)
    result = cli(
        "adapt", folder / "run", false, *options, tmp_path / "b", "--overwrite", fails=True
    )
    assert "false.csv, row 7: the rows of event '9' are 5.0 s apart" in result.err
